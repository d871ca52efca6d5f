"""Runs the scripts of docs/pytorch.md under torchrun, and fine-tunes a real model through the backend."""

import re

import pytest

from support import build
from support.manual import python_scripts, save_script, snippets

PAGE = build.ROOT / "docs/pytorch.md"


@pytest.fixture(scope="module", autouse=True)
def _frameworks(forks):
    forks.preload("frameworks")


@pytest.mark.parametrize(
    "script", python_scripts(PAGE), ids=lambda script: script.splitlines()[0].split()[-1]
)
def test_a_script_runs_and_its_gradients_reach_a_server(forks, script, tmp_path):
    launcher, *arguments = save_script(script, tmp_path)
    assert launcher == "torchrun"
    assert "Traceback" not in forks.torchrun(tmp_path, arguments, KVSCOPE_CAPTURE=tmp_path / "out")
    key = "weight" if "ServerOptimizer" in script else '[^"]*bucket0'
    assert re.search(f'"key":"{key}"', (tmp_path / "out/server0.json").read_text())


def test_the_page_has_no_other_block():
    assert {snippet.kind for snippet in snippets(PAGE)} == {"python", "inline"}


def test_distilgpt2_has_gloos_losses(forks, tmp_path):
    first, second = forks.run("frameworks:fine_tune", tmp_path)
    for losses in (first, second):
        assert losses["kvscope"] == pytest.approx(losses["gloo"], rel=1e-4)
        assert losses["gloo"][-1] < losses["gloo"][0] - 0.5
    assert first["gloo"] != second["gloo"]
