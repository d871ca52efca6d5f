"""`kvscope report` on torch.profiler's form of an NCCL job's traces, where a host runs ahead of its GPU."""

import itertools
import json

import pytest

from support.command import blamed, report

pytestmark = pytest.mark.quick

STEPS, ALL_REDUCE_MS = 8, 2


def write_traces(folder, backward_ms, data_ms=0):
    """Each host launches a step in 3 ms, and then waits for its GPU. `backward_ms` is each rank's kernel."""
    step_ms = data_ms + 1 + 10 + max(backward_ms) + ALL_REDUCE_MS + 1
    for rank, backward in enumerate(backward_ms):
        events, correlations = [], itertools.count()

        def span(category, name, start, length, events=events, **arguments):
            place = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 900, "tid": 900}
            times = {"ts": 1000 * start, "dur": 1000 * length}
            events.append({"ph": "X", "cat": category, "name": name, **place, **times, "args": arguments})

        def launch(name, at, start, end, correlations=correlations, span=span):
            correlation = next(correlations)
            span("cuda_runtime", "cudaLaunchKernel", at, 0.01, correlation=correlation)
            span("kernel", name, start, end - start, correlation=correlation)

        for step in range(STEPS):
            begin, end = step * step_ms, (step + 1) * step_ms
            now = begin + data_ms
            span("user_annotation", f"ProfilerStep#{step}", begin, step_ms)
            span(
                "user_annotation",
                "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
                begin,
                data_ms,
            )
            span("user_annotation", "DistributedDataParallel.forward", now, 1)
            launch("forward_gemm", now + 0.5, now + 1, now + 11)
            span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", now + 1, 1)
            launch("backward_gemm", now + 1.5, now + 11, now + 11 + backward)
            span("user_annotation", "nccl:all_reduce", now + 1.8, 0.1)
            launch("ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)", now + 1.8, now + 11 + backward, end - 1)
            span("user_annotation", "Optimizer.step#SGD.step", now + 2, 1)
            launch("update", now + 2.5, end - 1, end)
        info = {"backend": "nccl", "rank": rank, "world_size": len(backward_ms)}
        trace = {"distributedInfo": info, "baseTimeNanoseconds": 1_700_000_000 * 10**9, "traceEvents": events}
        (folder / f"{rank}.pt.trace.json").write_text(json.dumps(trace))
    return folder


def test_a_slow_gpu_is_named_with_the_phase_that_it_was_in(tmp_path):
    found = report(write_traces(tmp_path, [20, 20, 35, 20]))
    [finding] = found["findings"]
    assert (finding["kind"], finding["node"], finding["phase"]) == ("slow_worker", "worker2", "backward")
    assert (found["step_ms"], finding["fixed_step_ms"]) == pytest.approx((49, 34), rel=0.01)
    assert found["split"]["transfer_ms"] == pytest.approx(ALL_REDUCE_MS, rel=0.01)


def test_gpus_that_idle_for_their_data_are_input_bound(tmp_path):
    assert blamed(report(write_traces(tmp_path, [20, 20], data_ms=30))) == [("input_bound", None)]


def test_a_trace_without_its_kernels_gives_no_all_clear(tmp_path):
    for path in write_traces(tmp_path, [20, 35]).iterdir():
        trace = json.loads(path.read_text())
        trace["traceEvents"] = [event for event in trace["traceEvents"] if event["cat"] != "kernel"]
        path.write_text(json.dumps(trace))
    found = report(tmp_path)
    assert (found["verdict"], found["findings"]) == ("inconclusive", [])
    assert "torch.profiler with CUDA activity" in found["notes"][0]


@pytest.mark.parametrize("spell", [float, str])
def test_whole_numbers_may_have_been_rewritten_as_floats_or_text(tmp_path, spell):
    expected = report(write_traces(tmp_path, [20, 20, 35, 20]))
    for path in tmp_path.iterdir():
        path.write_text(json.dumps(json.loads(path.read_text(), parse_int=spell)))
    assert report(tmp_path) == expected
