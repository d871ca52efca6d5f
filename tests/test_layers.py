"""The crate keeps to the layers that docs/architecture.md lists."""

import graphlib
import re
from pathlib import Path

import pytest

from support.build import ROOT

pytestmark = pytest.mark.quick

SOURCE = ROOT / "src"
STATE_MACHINES = ["cluster", "server", "worker", "routing", "wire", "protocol"]
# An array knows its engine and an engine its arrays; the same goes for a profiler or optimizer and its parts.
ENTWINED = ["engine", "optimizer", "profiler", "trace"]


def code(path):
    """A file without its comments and its tests."""
    return re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\nmod tests \{", path.read_text())[0])


def files(directory):
    return [path for path in (SOURCE / directory).rglob("*.rs") if path.name != "tests.rs"]


def layers():
    """Each module's row in the table."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    rows = [
        re.findall(r"`(\w+)`", row.split("|")[1]) for row in section.splitlines() if row.startswith("| `")
    ]
    return {module: at for at, modules in enumerate(rows) for module in modules}


def test_a_module_imports_only_from_the_layers_below_it():
    layer = layers()
    assert set(layer) == {path.name for path in SOURCE.iterdir() if path.is_dir()}
    imports = {
        (module, other)
        for module in layer.keys() - {"bin"}
        for path in files(module)
        for other in re.findall(r"crate::(\w+)", code(path))
    }
    assert ("server", "transfer") in imports
    assert [
        (module, other)
        for module, other in imports
        if other != module and layer.get(other, 99) >= layer[module]
    ] == []


@pytest.mark.parametrize("module", STATE_MACHINES)
def test_the_state_machines_and_their_routing_make_no_system_calls(module):
    forbidden = r"std::(?:fs|net|thread|process|env)"
    forbidden += r"|\b(?:Instant|SystemTime|monotonic_ns|unix_time|recorder|rustix|libc|mio)\b"
    if module in ("cluster", "server", "worker"):
        forbidden += r"|crate::(?:shm|wire|net|routing)"
    assert {str(path): found for path in files(module) if (found := re.findall(forbidden, code(path)))} == {}


def file_of(directory: Path, names: list[str]) -> Path:
    """The file that a path leads to, from the module in `directory`."""
    for name in names:
        if name == "super":
            directory = directory.parent
        elif name != "self" and (directory / name).is_dir():
            directory /= name
        elif name != "self":
            return directory / f"{name}.rs" if (directory / f"{name}.rs").exists() else directory / "mod.rs"
    return directory / "mod.rs"


def uses(path):
    crate = SOURCE / "bin/kvscope" if "bin" in path.parts else SOURCE
    module = path.parent if path.name in ("mod.rs", "main.rs") else path.with_suffix("")
    for found, group in re.findall(r"\b((?:crate|super|self)(?:::\w+)*)(?:::\{([^;]*)\})?", code(path)):
        for item in re.findall(r"[\w:]+", group) or [""]:
            first, *rest = [*found.split("::"), *filter(None, item.split("::"))]
            if rest:
                yield file_of({"crate": crate, "super": module.parent, "self": module}[first], rest)


def test_no_files_import_each_other_in_a_circle():
    paths = [path for path in files("") if path.relative_to(SOURCE).parts[0] not in ENTWINED]
    graph = {path: set(uses(path)) - {path} for path in paths}
    assert SOURCE / "ffi/process.rs" in graph[SOURCE / "ffi/guard.rs"]
    graphlib.TopologicalSorter(graph).prepare()
