"""`kvscope report` on a store's job whose hosts run ahead of their GPUs, and then wait in the store."""

import json

import pytest

from support.command import blamed, kvscope, report

pytestmark = pytest.mark.quick

STEPS, BUCKETS = 12, 4
HOST_MS, COPY_MS, TRANSFER_MS = 2, 0.25, 1.5


def step_ms(gpu_ms):
    return max(gpu_ms) + COPY_MS + TRANSFER_MS


def worker_events(rank, gpu_ms, is_called_early):
    """A library thread waits for each bucket and copies it. The push is called before that, or after."""
    events = []

    def span(category, name, track, start, end, **arguments):
        times = {"ts": round(1000 * start, 3), "dur": round(1000 * (end - start), 3)}
        place = {"pid": 100 + rank, "tid": track}
        events.append({"ph": "X", "cat": category, "name": name, **place, **times, "args": arguments})

    for step in range(1, STEPS + 1):
        begin, end = step * step_ms(gpu_ms), (step + 1) * step_ms(gpu_ms)
        span("kvscope.step", f"step {step}", 1, begin, end)
        span("kvscope.phase", "forward", 2, begin, begin + HOST_MS / 2)
        span("kvscope.phase", "backward", 2, begin + HOST_MS / 2, end)
        span("kvscope.blocked", "wait", 3, begin + HOST_MS, end)
        idle_since = begin + HOST_MS / 2
        for bucket in range(BUCKETS):
            share = (bucket + 1) / BUCKETS
            computed = begin + share * gpu_ms[rank]
            span("kvscope.gpu_wait", "wait for the GPU", 4, idle_since, computed)
            sent = idle_since = computed + COPY_MS
            span("kvscope.copy", "copy from the GPU", 4, computed, sent)
            called = begin + (1 + share) * HOST_MS / 2 if is_called_early else sent
            summed = begin + share * max(gpu_ms) + COPY_MS + TRANSFER_MS
            request = {"op": "pushpull", "key": f"bucket{bucket}", "round": step, "bytes": 1_000_000}
            request |= {"peer": "server0", "id": step * BUCKETS + bucket}
            span("request", "pushpull", 5 + bucket, called, summed, **request)
            span("phase", "in flight", 5 + bucket, sent, summed)
    return events


@pytest.fixture(params=[False, True], ids=["pushed after the copy", "queued behind the copy"])
def write_traces(request, tmp_path):
    def write(gpu_ms):
        for rank in range(len(gpu_ms)):
            description = {"version": 1, "node": f"worker{rank}", "role": "worker", "rank": rank, "job": "1"}
            description |= {"workers": len(gpu_ms), "servers": 1}
            description["clock"] = [{"monotonic_us": 0, "unix_us": 1_700_000_000_000_000}]
            trace = {"traceEvents": worker_events(rank, gpu_ms, request.param), "kvscope": description}
            (tmp_path / f"worker{rank}.json").write_text(json.dumps(trace))
        return tmp_path

    return write


def test_a_slow_gpu_is_a_slow_worker(write_traces):
    traces = write_traces([40, 40, 60, 40])
    kvscope("merge", traces, cwd=traces)
    for found in (report(traces), report(traces / "timeline.json")):
        assert blamed(found) == [("slow_worker", "worker2")]
        [finding] = found["findings"]
        assert finding["fixed_step_ms"] == pytest.approx(step_ms([40]), rel=0.03)
        assert "its span" not in finding["message"]
        assert "goes to its GPU" in finding["message"]
        own = [row["compute_ms"] for row in found["workers"]]
        assert own == pytest.approx([40, 40, 60, 40], abs=BUCKETS * COPY_MS)
        assert found["workers"][0]["wait_ms"] == pytest.approx(20, abs=BUCKETS * COPY_MS)


def test_equal_gpus_are_not_taken_for_a_slow_network(write_traces):
    assert report(write_traces([40, 40, 40]))["verdict"] == "clear"
