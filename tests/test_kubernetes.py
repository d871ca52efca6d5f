"""`kvscope launch --launcher kubernetes` against a real control plane, with a stand-in for the kubelet."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import build, reader
from support.cluster import DEADLINE_SECONDS, environment, wait_until
from support.kubelet import IMAGE, Kubelet
from support.kubernetes import ControlPlane
from support.manual import snippets

LAUNCH = [str(build.COMMAND), "launch", "--launcher", "kubernetes"]
AWKWARD = ["$(DMLC_ROLE)", "$$(DMLC_ROLE) $$ $", "a: b\n- \"c\" 'd' \\ é", "", "null"]
INHERITED = {"KVSCOPE_TOKEN": "the user's $(own) token", "MXNET_A": "b", "LD_LIBRARY_PATH": "/only/here"}
# The key counts the pushes. Each worker prints every step, and checks it against the count of workers.
COUNTER = """
import os, sys, time, numpy, kvscope
store, counts = kvscope.kv.create("dist_sync"), numpy.zeros(2, "f")
store.init(0, counts)
store.set_optimizer(kvscope.optimizer.SGD(learning_rate=1))
store.barrier()
while not counts[1]:
    now = store.next_step()
    store.pushpull(0, -numpy.array([now.place == 0, os.path.exists(sys.argv[1])], "f"), out=counts)
    print(f"step {now.step} with {now.workers}: {counts[0]:.0f}", flush=True)
    time.sleep(0.2)
store.close()
"""
FAILER = """
import json, os, sys, kvscope
print(json.dumps([sys.argv[1:], dict(os.environ)]), flush=True)
store = kvscope.kv.create("dist_sync")
store.barrier()
os._exit(7 + int(os.environ["KVSCOPE_RESTART"])) if store.rank else store.barrier()
"""
SAVER = """
import signal, time, numpy, kvscope
stopped = []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
store = kvscope.kv.create("dist_sync")
store.init(0, numpy.ones(2))
print("training", flush=True)
while not stopped:
    time.sleep(0.02)
store.save("saved")
"""


class Launch:
    """A launcher that runs in the background."""

    def __init__(self, kubelet, name, *arguments, image=IMAGE, env=None):
        self.kubelet, self.name = kubelet, name
        self.log = kubelet.plane.directory / f"{name}-{id(self)}.log"
        with self.log.open("wb") as log:
            command = [*LAUNCH, "--image", image, "--name", name, *arguments]
            env = kubelet.plane.env | (env or {})
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        kubelet.callback(self.process.wait)
        kubelet.callback(self.process.kill)

    @property
    def output(self):
        return self.log.read_text()

    def await_output(self, pattern, times=1):
        def is_there():
            time.sleep(0.05)
            return len(re.findall(pattern, self.output)) >= times

        with contextlib.suppress(TimeoutError):
            wait_until(lambda: is_there() or self.process.poll() is not None)
        assert is_there(), self.output[-5000:]

    def children(self):
        """The command line of each, by its id."""
        pid, found = self.process.pid, {}
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                found[int(child)] = Path(f"/proc/{child}/cmdline").read_text()
        return found

    def finish(self, status):
        """Waits for this status, checks that nothing of the job is left, and returns the output."""
        try:
            self.process.wait(DEADLINE_SECONDS)
        finally:
            assert self.process.returncode == status, self.output[-5000:]
        assert "may be left" not in self.output, self.output[-5000:]
        assert self.kubelet.plane.objects(self.name, "jobs secrets services") == []
        # The Job controller may have made one more pod as its Job went.
        wait_until(lambda: not self.kubelet.plane.objects(self.name, "pods"))
        return self.output


@pytest.fixture(scope="module")
def kubelet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image")
    (directory / "train").write_text(f'#!/bin/sh\nexec {reader.TRAINER} "$@"\n')
    (directory / "train").chmod(0o755)
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane, Kubelet(plane, directory) as kubelet:
        yield kubelet


def counting_job(kubelet, name, *flags):
    job = Launch(kubelet, name, "-n2", *flags, sys.executable, "-c", COUNTER, f"enough-{name}")
    job.await_output(r"\[worker\d\] step 1 with 2", 2)
    return job


def finish_counting(job):
    (job.kubelet.directory / f"enough-{job.name}").touch()
    return job.finish(0)


def lose_a_server_and_the_scheduler(kubelet):
    job = counting_job(kubelet, "copies", "--replicas=2", "--replace=1", "--env=KVSCOPE_LOG=info")
    kubelet.running("copies-server-0").signal(signal.SIGKILL)
    kubelet.running("copies-scheduler-0").signal(signal.SIGKILL)
    job.await_output("kvscope: lost", 2)
    for child in job.children():
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    server, scheduler = (kubelet.running(f"copies-{role}-0", 1) for role in ("server", "scheduler"))
    assert server.variables["KVSCOPE_REPLACEMENT"] == "1"

    def has_every_copy():
        status = kubelet.inside(scheduler, str(build.COMMAND), "status", "--scheduler=127.0.0.1:9091")
        env = environment() | {"KVSCOPE_TOKEN": scheduler.variables["KVSCOPE_TOKEN"]}
        done = subprocess.run(
            [*status, "--json", "--interval=100ms"], env=env, capture_output=True, text=True
        )
        shards = done.returncode == 0 and (json.loads(done.stdout).get("resilience") or {}).get("shards")
        return shards and all(len(shard["copies"]) == 2 and not shard["building"] for shard in shards)

    job.await_output("the scheduler rebuilt its state")
    wait_until(has_every_copy)
    # Only the replacement's copies are left after this.
    kubelet.running("copies-server-1").signal(signal.SIGKILL)
    job.await_output("kvscope: lost server1")
    return finish_counting(job)


def delete_an_elastic_workers_pod(kubelet):
    job = counting_job(kubelet, "elastic", "-s1", "--min-workers=1", "--replace=1", "--tls")
    assert kubelet.running("elastic-server-0").variables["KVSCOPE_TLS"] == "1"
    kubelet.plane.kubectl("delete", "pod", kubelet.running("elastic-worker-1").name, "--wait=false")
    job.await_output(r"\[worker0\] step \d+ with 1")
    job.await_output(
        r"\[worker0\] step \d+ with 2", len(re.findall(r"\[worker0\] step \d+ with 2", job.output)) + 1
    )
    return finish_counting(job)


def finish_while_a_replacement_is_pending(kubelet):
    job = counting_job(kubelet, "pending", "-s1", "--min-workers=1", "--replace=1")
    kubelet.kept_pending.add("pending-worker-1")
    kubelet.running("pending-worker-1").signal(signal.SIGKILL)
    wait_until(lambda: len(kubelet.pods_of("pending-worker-1")) == 2)
    return finish_counting(job)


def finish_while_a_deleted_pod_still_runs(kubelet):
    wrapper = ["sh", "-c", 'trap "" TERM; "$@" && test "$DMLC_WORKER_ID" = 0 || sleep 600', "sh"]
    job = counting_job(kubelet, "evicted", "-s1", "--min-workers=1", "--grace-period=600", *wrapper)
    kubelet.plane.kubectl("delete", "pod", kubelet.running("evicted-worker-1").name, "--wait=false")
    return finish_counting(job)


def lose_a_scheduler_whose_replacement_stays_pending(kubelet):
    flags = ["-n1", "-s1", "--min-workers=1", "--env=KVSCOPE_CONNECT_TIMEOUT=20"]
    job = Launch(kubelet, "unreplaced", *flags, "sleep", "600")
    scheduler = kubelet.running("unreplaced-scheduler-0")
    kubelet.kept_pending.add("unreplaced-scheduler-0")
    scheduler.signal(signal.SIGKILL)
    return job.finish(1)


@pytest.fixture(scope="module")
def recoveries(kubelet):
    """Kubernetes pauses for 10 s before it replaces a pod, so these jobs run beside the other tests."""
    with ThreadPoolExecutor() as pool:
        stories = (
            lose_a_server_and_the_scheduler,
            delete_an_elastic_workers_pod,
            finish_while_a_replacement_is_pending,
            finish_while_a_deleted_pod_still_runs,
            lose_a_scheduler_whose_replacement_stays_pending,
        )
        yield {story: pool.submit(story, kubelet) for story in stories}


@pytest.mark.usefixtures("recoveries")
def test_the_demo_trains_in_pods_whose_names_resolve_late(kubelet):
    resources = ["--gpus=1", "--worker-resources=cpu=2,memory=1Gi", "--server-resources=memory=2Gi"]
    kubelet.unpublished.add("digits")
    job = Launch(kubelet, "digits", "-n2", *resources, "./train")
    job.await_output('cannot resolve the host "digits-scheduler-0.digits"', 4)
    kubelet.unpublished.clear()
    output = job.finish(0)
    assert float(re.findall(r"\[worker0\] held-out accuracy: ([\d.]+)%", output)[0]) >= 95
    assert re.findall(r"\[worker0\] epoch +(\d+)", output) == [str(epoch) for epoch in range(1, 21)]
    pods = {
        pod.stored["spec"]["hostname"]: pod for pod in kubelet.pods.values() if pod.name.startswith("digits")
    }
    [token] = {pod.variables["KVSCOPE_TOKEN"] for pod in pods.values()}
    assert len(token) >= 32
    assert token != kubelet.running("copies-server-0").variables["KVSCOPE_TOKEN"]
    assert token not in json.dumps([pod.stored for pod in pods.values()]) + output
    assert {
        name: pod.stored["spec"]["containers"][0]["resources"].get("limits") for name, pod in pods.items()
    } == {
        "digits-scheduler-0": None,
        **{f"digits-server-{rank}": {"memory": "2Gi"} for rank in range(2)},
        **{f"digits-worker-{rank}": {"memory": "1Gi", "nvidia.com/gpu": "1"} for rank in range(2)},
    }


@pytest.fixture(scope="module")
def failed_twice(kubelet):
    """The output of a job whose workers show what they were given, and then fail."""
    variables = [f"--env=V{at}={text}" for at, text in enumerate(AWKWARD)]
    variables += ["--env=WHO=all", "--env-worker=WHO=workers", "--env=MASTER_PORT=7"]
    flags = ["-n2", "-s1", "--restarts=1", "--grace-period=4.5", *variables]
    return Launch(kubelet, "text", *flags, sys.executable, "-c", FAILER, *AWKWARD, env=INHERITED).finish(8)


def test_a_failure_gives_its_status_and_may_be_restarted(failed_twice):
    assert "worker1 failed on machine1 (exit status: 7)\nkvscope: restarting the job (1 of 1)" in failed_twice
    assert failed_twice.count("[scheduler] kvscope: the job lost worker1") == 2


def test_text_stays_text_and_workers_get_pytorchs_variables(kubelet, failed_twice):
    arguments, seen = json.loads(re.findall(r"\[worker1\] (\[\[.*)", failed_twice)[0])
    assert arguments == [seen[f"V{at}"] for at in range(len(AWKWARD))] == AWKWARD
    torch = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": "7"}
    own = {"MASTER_ADDR": "text-worker-0.text", "WHO": "workers", "LD_LIBRARY_PATH": None}
    expected = INHERITED | torch | own
    assert {name: seen.get(name) for name in expected} == expected
    server = kubelet.running("text-server-0")
    assert (server.variables["WHO"], server.variables["KVSCOPE_GRACE_PERIOD"]) == ("all", "4.5")
    assert server.stored["spec"]["terminationGracePeriodSeconds"] == 5
    assert "(own)" not in json.dumps(server.stored)


@pytest.fixture(scope="module")
def stuck(kubelet, tmp_path_factory):
    """Jobs that cannot start, each for a reason of its own, side by side."""
    patch = tmp_path_factory.mktemp("patch") / "patch.yaml"
    patch.write_text("spec:\n  serviceAccountName: nobody\n")
    jobs = (
        Launch(kubelet, "resource", "-n1", "--worker-resources=cores=2", "./train"),
        Launch(kubelet, "invalid", "-n1", "./train", image="Not An Image"),
        Launch(kubelet, "late", "-n1", "--env=KVSCOPE_CONNECT_TIMEOUT=0.5", "./train", image="absent"),
        Launch(kubelet, "program", "-n1", "--min-workers=1", "--replace=5", "./absent"),
        Launch(kubelet, "pull", "-n1", "./train", image="absent"),
        Launch(kubelet, "gpus", "-n2", "-s1", "--gpus=9", "./train"),
        Launch(kubelet, "account", "-n1", f"--worker-patch={patch}", "./train"),
    )
    return {job.name: job for job in jobs}


def test_what_holds_pods_up_is_said_at_once_and_again_at_the_end(kubelet, stuck):
    pull, gpus, account = (stuck[name] for name in ("pull", "gpus", "account"))
    pull.await_output("scheduler cannot start yet: ErrImagePull: no image absent")
    pull.process.terminate()
    gpus.await_output("worker0 cannot start yet: Unschedulable: .* Insufficient nvidia.com/gpu")
    account.await_output('worker0 cannot start yet: FailedCreate: .*serviceaccount "nobody" not found')
    kubelet.running("gpus-scheduler-0").signal(signal.SIGKILL)
    kubelet.plane.kubectl("delete", "job", "account-worker", "--wait=false")
    pull.finish(128 + signal.SIGTERM)
    assert re.search(r"worker0 (and 1 more )?never started: Unschedulable", gpus.finish(137))
    assert "kvscope: the Job account-worker has been deleted" in account.finish(1)


@pytest.mark.parametrize(
    ("name", "status", "said"),
    [
        ("resource", 1, "kvscope: cannot create the job: "),
        ("invalid", 1, "failed on machine1 (InvalidImageName: no image Not An Image)"),
        ("late", 1, "did not start within 500ms (KVSCOPE_CONNECT_TIMEOUT)"),
        ("program", 128, "worker0 failed on machine1 (exit status: 128, StartError: ./absent: executable"),
    ],
)
def test_a_job_that_cannot_start_is_explained_and_cleaned_up(stuck, name, status, said):
    assert said in stuck[name].finish(status)


def test_ctrl_c_lets_the_workers_save_and_a_namesake_does_no_harm(kubelet):
    job = Launch(kubelet, "saver", "-n1", "--grace-period=600", sys.executable, "-c", SAVER)
    job.await_output("training")
    commands = job.children().values()
    assert any("logs" in command for command in commands)
    assert kubelet.running("saver-worker-0").variables["KVSCOPE_TOKEN"] not in "".join(commands)
    namesake = Launch(kubelet, "saver", "-n1", "./train")
    assert namesake.process.wait(DEADLINE_SECONDS) == 1
    assert '"saver" already exists' in namesake.output
    assert len(kubelet.plane.objects("saver")) == 8
    os.killpg(job.process.pid, signal.SIGINT)
    job.finish(128 + signal.SIGINT)
    assert (kubelet.directory / "saved").exists()


def test_the_page_works_as_written(kubelet):
    (kubelet.directory / "train").write_text(f"#!/bin/sh\n{reader.BRIEFLY}\n")
    for snippet in snippets(build.ROOT / "docs/kubernetes.md"):
        if snippet.kind == "sh":
            options = {"cwd": kubelet.directory, "env": kubelet.plane.env, "timeout": DEADLINE_SECONDS}
            subprocess.run(["bash", "-euo", "pipefail", "-c", snippet.text], check=True, **options)
        else:
            assert snippet.kind == "text" or snippet.text.startswith("kvscope ")
    [spec] = (pod.stored["spec"] for pod in kubelet.pods.values() if pod.name.startswith("patched-worker"))
    [container] = spec["containers"]
    assert "/dev/shm" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert (container["image"], spec["subdomain"]) == (IMAGE, "patched")


def test_a_replaced_server_and_scheduler_take_over_at_new_addresses(recoveries):
    output = recoveries[lose_a_server_and_the_scheduler].result()
    assert "kvscope: lost server0 on machine1 (exit status: 137); Kubernetes replaces it" in output
    assert "kvscope: the job finished, but lost 3 nodes:" in output
    # No update was lost, and no line either, though every kubectl was killed.
    for worker in range(2):
        steps = re.findall(rf"\[worker{worker}\] (step .*)", output)
        assert steps == [f"step {step} with 2: {step + 1}" for step in range(max(len(steps), 3))]


def test_an_elastic_worker_whose_pod_is_deleted_comes_back(recoveries):
    output = recoveries[delete_an_elastic_workers_pod].result()
    assert "kvscope: lost worker1 on machine1 (exit status: 143); Kubernetes replaces it" in output
    assert "kvscope: the job finished, but lost 1 node:" in output


def test_a_finished_job_does_not_wait_for_a_pending_worker(recoveries):
    output = recoveries[finish_while_a_replacement_is_pending].result()
    assert "kvscope: lost worker1 on machine1 (exit status: 137); Kubernetes replaces it" in output
    assert "kvscope: the job finished, but lost 1 node:" in output


def test_a_finished_job_does_not_wait_for_a_deleted_worker(recoveries):
    assert "kvscope: lost" not in recoveries[finish_while_a_deleted_pod_still_runs].result()


def test_the_wait_for_a_schedulers_replacement_has_a_limit(recoveries):
    output = recoveries[lose_a_scheduler_whose_replacement_stays_pending].result()
    assert "kvscope: lost scheduler on machine1 (exit status: 137); Kubernetes replaces it" in output
    assert "within 20s (KVSCOPE_CONNECT_TIMEOUT)\nkvscope: scheduler never started" in output


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--image=i", "-H", "hosts"], "--hostfile does not work with --launcher kubernetes"),
        (["--image=i", "--sync-dst-dir=d"], "--sync-dst-dir does not work"),
        (["--image=i", "--profile=d"], "--profile does not work"),
        (["--image=i", "--restarts=1", "--dry-run"], "--restarts does not work"),
        (["--image=i", "--p3"], "--p3 is for stock MXNet"),
        (["--image=i", "--name=Train"], "expected up to 48 of a-z"),
        (["--image=i", "--worker-resources=cpu"], "expected a list such as"),
        (["--image=i", "--worker-resources=memory=16GB", "--dry-run"], "expected a Kubernetes quantity"),
        (["--image=i", "--gpus=1", "--worker-resources=nvidia.com/gpu=2"], "both set nvidia.com/gpu"),
        (["--image=i", "--env-worker=KVSCOPE_TOKEN=t"], "KVSCOPE_TOKEN must be the same on every node"),
        (["--image=i", "--env=A/B=c"], 'the variable "A/B" cannot go to a pod'),
        (["--image=i", b"--env=A=\xff"], "A cannot go to a pod, because it is not UTF-8"),
        (["--image=i"], "cannot run kubectl"),
        ([], "needs an image"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, flags, said):
    env = {"PATH": str(tmp_path)}
    done = subprocess.run([*LAUNCH, "-n1", *flags, "true"], env=env, capture_output=True, text=True)
    assert done.returncode in (1, 2)
    assert said in done.stderr


@pytest.mark.quick
def test_servers_with_replicas_prefer_different_machines_and_tls_is_demanded_of_the_image():
    command = [*LAUNCH, "-n1", "-s2", "--replicas=2", "--tls", "--image=i", "--name=job", "--dry-run", "true"]
    jobs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["items"][2:]
    scheduler, server, _ = (job["spec"]["template"] for job in jobs)
    [apart] = server["spec"]["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert apart["podAffinityTerm"]["labelSelector"]["matchLabels"] == server["metadata"]["labels"]
    _, *arguments = scheduler["spec"]["containers"][0]["command"]
    done = subprocess.run([build.COMMAND, *arguments], env={}, capture_output=True, text=True)
    assert (done.returncode, "launched with TLS" in done.stderr) == (1, True)


@pytest.mark.quick
def test_a_dry_run_needs_no_kubectl_and_its_flag_needs_kubernetes(tmp_path):
    options = {"env": {"PATH": str(tmp_path)}, "capture_output": True, "text": True}
    done = subprocess.run([*LAUNCH, "-n3", "-s2", "--image=i", "--dry-run", "true"], check=True, **options)
    objects = json.loads(done.stdout)["items"]
    assert [made["kind"] for made in objects] == ["Service", "Secret", "Job", "Job", "Job"]
    assert [made["spec"]["completions"] for made in objects[2:]] == [1, 2, 3]
    done = subprocess.run([*LAUNCH[:2], "-n1", "--dry-run", "true"], **options)
    assert (done.returncode, done.stderr) == (1, "kvscope: --dry-run works only with --launcher kubernetes\n")
