"""The modules of the Python package do not import each other in a circle."""

import ast
import graphlib
from importlib.util import resolve_name

import pytest

from support import build


def import_graph(package):
    """The modules that each module imports, anywhere in its text.

    `from package import name` counts as an import of the package's `__init__`, even if the name is a module.
    """
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        parent = ".".join(path.parent.relative_to(package.parent).parts)
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), parent)
                imported.update([source], (f"{source}.{alias.name}" for alias in node.names))
        graph[module] = (imported & paths.keys()) - {module}
    return graph


def test_the_package_has_no_import_circle():
    graph = import_graph(build.ROOT / "python/kvscope")
    assert "kvscope.kv._store" in graph["kvscope.kv"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "source",
    [
        "from .a import x",
        "def f():\n    import package.a",
        "if TYPE_CHECKING:\n    from package.a import x",
        "from . import c",
    ],
)
def test_a_hidden_circle_is_found(tmp_path, source):
    package = tmp_path / "package"
    package.mkdir()
    for name, text in {"__init__": "from . import a", "a": "from .b import y", "b": source, "c": ""}.items():
        (package / f"{name}.py").write_text(text)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()
