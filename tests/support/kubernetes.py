"""A real Kubernetes control plane on loopback: etcd, the API server, its controllers and its scheduler.

It has a kubeconfig of its own, and `kubelet` stands in for its one machine.
"""

import contextlib
import http.client
import json
import os
import secrets
import ssl
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import build
from .cluster import DEADLINE_SECONDS, LOOPBACK, environment, reserved_ports, wait_until

PROGRAMS = build.RELEASE.parent / "kubernetes/bin"
CONTROLLERS = "endpointslice,garbagecollector,job,serviceaccount"
Object = dict[str, Any]


class ControlPlane(contextlib.ExitStack):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        assert (PROGRAMS / "kube-apiserver").exists(), f"{PROGRAMS} is missing; scripts/test installs it"
        self.directory = directory
        self.certificate, self.key = directory / "certificate.pem", directory / "key.pem"
        self.kubeconfig = directory / "kubeconfig"
        self._token = secrets.token_hex()
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        # Nothing here may lead to a cluster or a proxy of the user's.
        inherited = {
            name: value
            for name, value in environment().items()
            if not name.startswith("KUBE") and not name.lower().endswith("_proxy")
        }
        path = f"{PROGRAMS}:{build.RELEASE}:{os.environ['PATH']}"
        self.env = inherited | {"HOME": str(directory), "KUBECONFIG": str(self.kubeconfig), "PATH": path}
        # Go's programs otherwise spend much of their short lives collecting garbage.
        self.env["GOGC"] = "400"
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.port, *etcd_ports = self.enter_context(reserved_ports(3))
            self._configure()
            self._start_daemons(*(f"http://{LOOPBACK}:{port}" for port in etcd_ports))
            undo.pop_all()

    def _configure(self) -> None:
        request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        names = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{LOOPBACK}"]
        files = ["-keyout", str(self.key), "-out", str(self.certificate)]
        subprocess.run(["openssl", *request, *names, *files], check=True, capture_output=True)
        self._tls = ssl.create_default_context(cafile=self.certificate)
        (self.directory / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        server = {"server": f"https://{LOOPBACK}:{self.port}", "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))

    def _start(self, program: str, **options: object) -> None:
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with (self.directory / f"{program}.log").open("wb") as log:
            daemon = subprocess.Popen(
                [str(PROGRAMS / program), *arguments], env=self.env, stdout=log, stderr=log
            )
        self._daemons[program] = self.enter_context(daemon)
        self.callback(daemon.kill)

    def _start_daemons(self, etcd: str, etcd_peer: str) -> None:
        self._start(
            "etcd",
            data_dir=self.directory / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=etcd_peer,
            initial_advertise_peer_urls=etcd_peer,
            initial_cluster=f"default={etcd_peer}",
            heartbeat_interval=10,
            election_timeout=100,
            unsafe_no_fsync="true",
        )
        self._start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address=LOOPBACK,
            advertise_address=LOOPBACK,
            secure_port=self.port,
            endpoint_reconciler_type="none",
            tls_cert_file=self.certificate,
            tls_private_key_file=self.key,
            token_auth_file=self.directory / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="test",
            service_account_key_file=self.certificate,
            service_account_signing_key_file=self.key,
            service_cluster_ip_range="10.78.0.0/24",
            kubelet_preferred_address_types="InternalIP",
            # The cache needs progress reports that this etcd does not give.
            watch_cache="false",
            # No controller would take its taint off our machine.
            disable_admission_plugins="TaintNodesByCondition",
        )
        wait_until(lambda: self._has("/readyz"))
        client = {
            "kubeconfig": self.kubeconfig,
            "leader_elect": "false",
            "secure_port": 0,
            "kube_api_qps": 500,
        }
        self._start("kube-controller-manager", controllers=CONTROLLERS, **client)
        self._start("kube-scheduler", **client)
        wait_until(lambda: self._has("/api/v1/namespaces/default/serviceaccounts/default"))

    def _has(self, path: str) -> bool:
        for program, daemon in self._daemons.items():
            assert daemon.poll() is None, (self.directory / f"{program}.log").read_text()[-3000:]
        # Each request costs a TLS handshake.
        time.sleep(0.1)
        with contextlib.suppress(OSError), self._open("GET", path) as response:
            return response.status == http.HTTPStatus.OK
        return False

    @contextlib.contextmanager
    def _open(self, method: str, path: str, body: Object | None = None) -> Iterator[http.client.HTTPResponse]:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        with contextlib.closing(
            http.client.HTTPSConnection(LOOPBACK, self.port, context=self._tls)
        ) as connection:
            connection.request(method, path, json.dumps(body) if body else None, headers)
            yield connection.getresponse()

    def request(self, method: str, path: str, body: Object | None = None) -> Object:
        """The answer to a request of the API, which is empty if the object has gone."""
        with self._open(method, path, body) as response:
            answer: Object = json.load(response)
        assert response.status < 300 or response.status == http.HTTPStatus.NOT_FOUND, answer
        return answer if response.status < 300 else {}

    def watch(self, path: str) -> Iterator[Object]:
        """Each object whenever it changes, until the API server ends."""
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            self._open("GET", f"{path}?watch=1") as lines,
        ):
            for event in map(json.loads, lines):
                assert event["type"] != "ERROR", event
                yield event["object"]

    def kubectl(self, *arguments: str) -> str:
        """Runs it, and returns its output. It must succeed without a warning."""
        options: dict[str, Any] = {"capture_output": True, "text": True, "timeout": DEADLINE_SECONDS}
        done = subprocess.run(["kubectl", *arguments], env=self.env, input="", **options)
        assert (done.returncode, done.stderr) == (0, "")
        return str(done.stdout)

    def objects(self, job: str, kinds: str = "jobs pods secrets services") -> list[Object]:
        """What the API server has of a job, in any namespace."""
        groups = {kind: "apis/batch/v1" if kind == "jobs" else "api/v1" for kind in kinds.split()}
        paths = (f"/{group}/{kind}?labelSelector=kvscope/job%3D{job}" for kind, group in groups.items())
        return [found for path in paths for found in self.request("GET", path)["items"]]
