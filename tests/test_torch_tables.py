"""Tables in PyTorch. The checks are in `support/torch_jobs`, and many share each job."""

import pytest

from support import build
from support.manual import python_scripts, save_script, snippets
from support.package import torch_python

PAGE = build.ROOT / "docs/pytorch-tables.md"


def assert_all_pass(ranks, least):
    for failures in ranks:
        assert len(failures) >= least
        assert set(failures.values()) == {None}, "\n".join(
            f"{name}: {each}" for name, each in failures.items() if each
        )


@pytest.mark.quick
def test_in_a_local_store_tables_give_pytorchs_results_and_keep_a_modules_habits(forks, tmp_path):
    assert_all_pass(forks.run("tables:alone", tmp_path, ranks=1), least=70)


@pytest.mark.parametrize("servers", [1, 2, pytest.param(3, marks=pytest.mark.both_transports)])
def test_on_servers_tables_give_pytorchs_results(forks, tmp_path, servers):
    assert_all_pass(forks.run("tables:on_servers", tmp_path, KVSCOPE_SERVERS_PER_HOST=servers), least=10)


def test_tables_keep_a_modules_habits_beside_the_hook_and_the_backend_and_under_join(forks, tmp_path):
    assert_all_pass(forks.run("tables:in_data_parallel", tmp_path, KVSCOPE_SERVERS_PER_HOST=2), least=26)


def test_torchrecs_own_jagged_tensor_is_taken(forks, tmp_path):
    folder = torch_python().parents[1] / "torchrec"
    assert folder.exists(), "TorchRec is not installed; scripts/test installs it"
    forks.run("tables:with_torchrec", tmp_path, str(folder), ranks=1)


def test_the_page_runs_and_its_steps_are_recorded(forks, tmp_path):
    assert {snippet.kind for snippet in snippets(PAGE)} == {"python"}
    [script] = python_scripts(PAGE)
    _, *arguments = save_script(script, tmp_path)
    assert "Traceback" not in forks.torchrun(tmp_path, arguments, KVSCOPE_CAPTURE=tmp_path / "out")
    assert '"kvscope.optimizer_step"' in (tmp_path / "out/worker1.json").read_text()
