"""CUDA tensors and the GPU's clock, as far as a machine with no GPU can show them."""

import pytest

from support import build, stand_in
from support.command import blamed, report


def test_cuda_tensors_are_summed_after_their_streams_work(forks, tmp_path):
    stand_in.build(tmp_path)
    forks.run("posing_cuda:sums", tmp_path, str(tmp_path))


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_slow_gpu_is_named_in_the_phase_that_launched_its_work(forks, tmp_path, is_captured):
    forks.run("posing_cuda:slow_gpu", tmp_path, is_captured)
    found = report(tmp_path / "traces")
    assert blamed(found) == [("slow_worker", "worker1")]
    assert found["findings"][0]["phase"] == "forward"
    assert found["findings"][0]["ms_per_step"] == pytest.approx(50, rel=0.3)


def test_the_checks_for_a_real_gpu_pass_on_the_cpu(forks, tmp_path):
    output = forks.torchrun(
        tmp_path, ["--nproc-per-node=2", build.ROOT / "tests/support/gpu_checks.py", "cpu"]
    )
    assert "growing_tables: right" in output
