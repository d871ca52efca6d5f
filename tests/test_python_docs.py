"""Runs the snippets of docs/python.md."""

import pytest

from support import build
from support.manual import python_scripts, save_script, snippets
from support.package import run

PAGE = build.ROOT / "docs/python.md"


@pytest.mark.parametrize("script", python_scripts(PAGE), ids=lambda script: script.splitlines()[0])
def test_a_script_runs(script, tmp_path):
    assert "Traceback" not in run(save_script(script, tmp_path), tmp_path).stderr


def test_the_only_other_snippet_is_the_one_that_the_packaging_test_runs():
    assert [each.text for each in snippets(PAGE) if each.kind not in ("python", "inline")] == [
        "pip install .\n"
    ]
