"""A stand-in for the kubelet and the cluster's DNS, which runs the pods that the API server has stored.

Each pod gets a network namespace with a new address, which swallows packets once the pod has ended. Names
come from the Services' EndpointSlices, late. The one image is this machine. Volumes and limits are ignored.
"""

import base64
import contextlib
import datetime
import http.server
import itertools
import os
import re
import shutil
import signal
import ssl
import subprocess
import threading
import time
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path

from . import build
from .cluster import LOOPBACK, wait_until
from .hosts import Hosts, with_names
from .kubernetes import ControlPlane, Object

MACHINE = "machine1"
IMAGE = "registry.example.com/train:1"
CAPACITY = {"cpu": "64", "memory": "512Gi", "nvidia.com/gpu": "8", "pods": "100"}
NAME_DELAY_SECONDS = 0.3
POLL_SECONDS = 0.1
SERVICE_LABEL = "kubernetes.io/service-name"


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replaces `$(NAME)` and `$$`, as Kubernetes does in commands and values."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda use: "$" if use[0] == "$$" else variables.get(use[1], use[0]), text
    )


def timestamp() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


class Pod:
    """One pod's container, from its first sight until its deletion."""

    def __init__(self, stored: Object) -> None:
        self.stored = stored
        self.name: str = stored["metadata"]["name"]
        self.namespace = f"/api/v1/namespaces/{stored['metadata']['namespace']}"
        self.host = ""
        self.variables: dict[str, str] = {}
        self.process: subprocess.Popen[bytes] | None = None
        self.log: list[tuple[str, bytes]] = []
        self.has_ended = False
        # When it is to be killed, once it has been deleted.
        self.deadline: float | None = None

    def signal(self, number: int) -> None:
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def note_deletion(self, grace_seconds: int) -> None:
        is_first = self.deadline is None
        self.deadline = min(self.deadline or float("inf"), time.monotonic() + grace_seconds)
        if is_first:
            self.signal(signal.SIGTERM)


class Kubelet(Hosts):
    def __init__(self, plane: ControlPlane, directory: Path) -> None:
        super().__init__([])
        self.plane, self.directory = plane, directory
        self.pods: dict[str, Pod] = {}
        # The Services whose names are held back.
        self.unpublished: set[str] = set()
        # The host names whose new pods stay pending.
        self.kept_pending: set[str] = set()
        self._names = plane.directory / "hosts"
        self._with_names = with_names(self._names)
        self._lock = threading.Lock()
        self._is_closed = False
        self.callback(self._kill_pods)
        address = {"addresses": [{"type": "InternalIP", "address": LOOPBACK}]}
        endpoint = {"daemonEndpoints": {"kubeletEndpoint": {"Port": self._serve_logs()}}}
        status = {"capacity": CAPACITY, "allocatable": CAPACITY, **address, **endpoint}
        plane.request("POST", "/api/v1/nodes", {"metadata": {"name": MACHINE}, "status": status})
        self._in_background(self._follow_pods)
        self._in_background(self._publish_names)

    def pods_of(self, hostname: str) -> list[Pod]:
        """Every pod that has had this host name, oldest first."""
        return [pod for pod in list(self.pods.values()) if pod.stored["spec"]["hostname"] == hostname]

    def running(self, hostname: str, predecessors: int = 0) -> Pod:
        """Waits for a pod such as `train-server-0` to run, after so many others in its place."""

        def find() -> list[Pod]:
            return [pod for pod in self.pods_of(hostname)[predecessors:] if pod.process]

        wait_until(find)
        return find()[0]

    def inside(self, pod: Pod, *command: str) -> list[str]:
        """The command that runs this one with a pod's network and names."""
        return [*self._enter(pod.host), *self._with_names, *command]

    def _in_background(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except OSError:
                if not self._is_closed:
                    raise

        threading.Thread(target=run, daemon=True).start()

    def _kill_pods(self) -> None:
        with self._lock:
            self._is_closed = True
        for pod in list(self.pods.values()):
            pod.signal(signal.SIGKILL)

    def _follow_pods(self) -> None:
        for stored in self.plane.watch("/api/v1/pods"):
            if stored["spec"].get("nodeName") == MACHINE:
                self._note(stored)

    def _note(self, stored: Object) -> None:
        metadata = stored["metadata"]
        is_new = metadata["uid"] not in self.pods
        pod = self.pods.setdefault(metadata["uid"], Pod(stored))
        if "deletionTimestamp" in metadata:
            with self._lock:
                pod.note_deletion(metadata["deletionGracePeriodSeconds"])
        if is_new:
            self._in_background(lambda: self._run(pod))

    def _report(self, pod: Pod, phase: str, state: Object) -> None:
        [container] = pod.stored["spec"]["containers"]
        own = {"name": container["name"], "image": container["image"], "imageID": "", "state": state}
        status: Object = {"phase": phase, "containerStatuses": [{**own, "ready": False, "restartCount": 0}]}
        if address := self.addresses.get(pod.host):
            status |= {"podIP": address, "podIPs": [{"ip": address}]}
        self.plane.request("PATCH", f"{pod.namespace}/pods/{pod.name}/status", {"status": status})

    def _run(self, pod: Pod) -> None:
        image = pod.stored["spec"]["containers"][0]["image"]
        if pod.stored["spec"]["hostname"] in self.kept_pending:
            self._report(pod, "Pending", {"waiting": {"reason": "ContainerCreating"}})
        elif image == IMAGE:
            self._report(pod, "Pending", {"waiting": {"reason": "ContainerCreating"}})
            ending = {**self._run_container(pod), "finishedAt": timestamp()}
            pod.has_ended = True
            self._report(pod, "Failed" if ending["exitCode"] else "Succeeded", {"terminated": ending})
        else:
            reason = "ErrImagePull" if image.islower() else "InvalidImageName"
            self._report(pod, "Pending", {"waiting": {"reason": reason, "message": f"no image {image}"}})
        while pod.deadline is None and not self._is_closed:
            time.sleep(POLL_SECONDS)
        self.plane.request("DELETE", f"{pod.namespace}/pods/{pod.name}?gracePeriodSeconds=0")

    def _read_variables(self, pod: Pod) -> None:
        secrets: dict[str, Object] = {}
        for entry in pod.stored["spec"]["containers"][0]["env"]:
            match entry.get("valueFrom"):
                case {"secretKeyRef": {"name": name, "key": key}}:
                    secrets[name] = secrets.get(name) or self.plane.request(
                        "GET", f"{pod.namespace}/secrets/{name}"
                    )
                    value = base64.b64decode(secrets[name]["data"][key]).decode()
                case {"fieldRef": {"fieldPath": path}}:
                    [(field, key)] = re.findall(r"^metadata\.(\w+)\['(.*)'\]$", path)
                    value = pod.stored["metadata"][field][key]
                case _:
                    value = expand(entry.get("value", ""), pod.variables)
            pod.variables[entry["name"]] = value

    def _run_container(self, pod: Pod) -> Object:
        """Returns how it ended."""
        try:
            self._read_variables(pod)
        except KeyError as missing:
            return {"exitCode": 128, "reason": "StartError", "message": f"there is no {missing}"}
        words = [expand(word, pod.variables) for word in pod.stored["spec"]["containers"][0]["command"]]
        env = {
            "PATH": f"{build.RELEASE}:{os.environ['PATH']}",
            "PYTHONPATH": f"{build.ROOT}/python:{build.ROOT}/tests",
            "KVSCOPE_LIBRARY": str(build.LIBRARY),
            "OPENBLAS_NUM_THREADS": "1",
            **pod.variables,
        }
        if not shutil.which(self.directory / words[0] if "/" in words[0] else words[0], path=env["PATH"]):
            return {
                "exitCode": 128,
                "reason": "StartError",
                "message": f"{words[0]}: executable file not found",
            }
        with self._lock:
            if self._is_closed or pod.deadline:
                return {"exitCode": 137, "reason": "ContainerStatusUnknown"}
            pod.host = f"pod{len(self.addresses)}"
            self.add(pod.host)
            pod.process = process = subprocess.Popen(
                self.inside(pod, *words),
                cwd=self.directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._report(pod, "Running", {"running": {"startedAt": timestamp()}})
        self._in_background(lambda: self._kill_when_due(pod))
        with process:
            for line in process.stdout or ():
                pod.log.append((timestamp(), line))
        with self._lock:
            if not self._is_closed:
                self.swallow(pod.host)
        code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        return {"exitCode": code, "reason": "Error" if code else "Completed"}

    def _kill_when_due(self, pod: Pod) -> None:
        while not pod.has_ended and time.monotonic() < (pod.deadline or float("inf")):
            time.sleep(POLL_SECONDS)
        pod.signal(signal.SIGKILL)

    def _publish_names(self) -> None:
        while not self._is_closed:
            slices = self.plane.request("GET", "/apis/discovery.k8s.io/v1/endpointslices")["items"]
            text = "".join(
                f"{end['addresses'][0]} {end['hostname']}.{service}\n"
                for found in slices
                if (service := found["metadata"]["labels"][SERVICE_LABEL]) not in self.unpublished
                for end in found["endpoints"] or ()
                if end["conditions"]["ready"] and "hostname" in end
            )
            time.sleep(NAME_DELAY_SECONDS)
            if text != self._names.read_text():
                self._names.write_text(text)

    def _serve_logs(self) -> int:
        """Answers the API server's requests for logs, and returns the port."""
        pods = self.pods

        class Logs(http.server.BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                url = urllib.parse.urlsplit(self.path)
                query = dict(urllib.parse.parse_qsl(url.query))
                [pod] = (pod for pod in list(pods.values()) if pod.name == url.path.split("/")[-2])
                self.send_response(http.HTTPStatus.OK)
                self.end_headers()
                since = query.get("sinceTime", "").removesuffix("Z")
                for at in itertools.count():
                    while at == len(pod.log) and "follow" in query and not pod.has_ended:
                        time.sleep(POLL_SECONDS)
                    if at == len(pod.log):
                        return
                    written, line = pod.log[at]
                    if written >= since:
                        with contextlib.suppress(OSError):
                            self.wfile.write(f"{written} ".encode() + line if "timestamps" in query else line)

            def log_message(self, *_: object, **__: object) -> None:
                """Requests are not worth a line each."""

        server = http.server.ThreadingHTTPServer((LOOPBACK, 0), Logs)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.plane.certificate, self.plane.key)
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        self.callback(server.server_close)
        self.callback(server.shutdown)
        self._in_background(server.serve_forever)
        return server.server_port
