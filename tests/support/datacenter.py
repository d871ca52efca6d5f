"""A small cluster with real sshd and Slurm: a `head` that users log in to, and three nodes.

Each host has its own network, name and processes. `home` is the user's home directory and holds `TMPDIR`;
every node has a private one in its place. `shared` is the same everywhere. The user is not root, and no
daemon can be reached from outside.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import build
from .cluster import DEADLINE_SECONDS, environment, wait_until
from .hosts import ENTER, Hosts

NODES = ["node1", "node2", "node3"]
# Each sshd also listens here, which is for a host file to ask for.
OTHER_PORT = 2222
AS_USER = ["unshare", "--map-user=1000", "--map-group=1000"]

# The shell stays as the first process, to reap orphans. All the others end when its input does.
BOOT = """
set -e
hostname "$1"
for file in passwd group hosts ssh/ssh_config; do mount --bind "etc/${file#*/}" "/etc/$file"; done
mount -t tmpfs tmpfs /dev/shm
echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
if [ "$1" != head ]; then mount -t tmpfs tmpfs home; fi
mkdir home/tmp home/slurm
echo ready
cat
exit
"""
SSH_CONFIG = """
IdentityFile {etc}/key
UserKnownHostsFile {etc}/known_hosts
HostKeyAlias site
KexAlgorithms curve25519-sha256
Host alias
  HostName node3
"""
SSHD_CONFIG = """
Port 22
Port {other_port}
HostKey {etc}/key
AuthorizedKeysFile {etc}/key.pub
PasswordAuthentication no
StrictModes no
PidFile none
SetEnv TMPDIR={home}/tmp
"""
SLURM_CONFIG = """
ClusterName=site
SlurmctldHost=head
SlurmUser=user
SlurmdUser=user
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={home}/slurm
SlurmdSpoolDir={home}/slurm
SlurmctldPidFile={home}/slurm/slurmctld.pid
SlurmdPidFile={home}/slurm/slurmd.pid
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=node[1-3] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def daemon(name: str) -> str:
    """The absolute path of a program that may be in an sbin directory."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    assert path, f"{name} is not installed; scripts/test installs it"
    return path


class Datacenter(Hosts):
    def __init__(self, directory: Path) -> None:
        super().__init__(["head", *NODES])
        self.home, self.shared, self._etc = (directory / name for name in ("home", "shared", "etc"))
        for folder in (self.home, self.shared, self._etc):
            folder.mkdir()
        self.env = {
            **environment(),
            "HOME": str(self.home),
            "TMPDIR": str(self.home / "tmp"),
            "PATH": f"{build.RELEASE}:{os.environ['PATH']}",
            "SLURM_CONF": str(self._etc / "slurm.conf"),
        }
        self._first: dict[str, int] = {}
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._configure()
            for name in self.addresses:
                self._boot(name, directory)
            self._start_daemons()
            undo.pop_all()

    def _configure(self) -> None:
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._etc / "key"], check=True)
        addresses = {"localhost": "127.0.0.1", **self.addresses}
        files = {
            "passwd": "root:x:0:0::/:/bin/sh\nuser:x:1000:1000::{home}:/bin/bash\n",
            "group": "root:x:0:\nuser:x:1000:\n",
            "hosts": "".join(f"{address} {name}\n" for name, address in addresses.items()),
            "known_hosts": "site " + (self._etc / "key.pub").read_text(),
            "ssh_config": SSH_CONFIG,
            "sshd_config": SSHD_CONFIG,
            "slurm.conf": SLURM_CONFIG,
        }
        for name, text in files.items():
            (self._etc / name).write_text(text.format(etc=self._etc, home=self.home, other_port=OTHER_PORT))

    def _boot(self, name: str, directory: Path) -> None:
        namespaces = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
        command = [*self._enter(name), *namespaces, "sh", "-c", BOOT, "init", name]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        host = self.enter_context(subprocess.Popen(command, cwd=directory, **pipes))
        assert host.stdout
        assert host.stdout.readline() == b"ready\n"
        self._first[name] = child_of(host.pid)

    def _start_daemons(self) -> None:
        with (self._etc / "daemons.log").open("wb") as log:

            def start(host: str, name: str, *arguments: object) -> None:
                command = ["setsid", "--fork", daemon(name), "-D", *arguments]
                self.start(*command, host=host, cwd=self.home, stdout=log, stderr=log).wait()

            start("head", "slurmctld")
            for node in NODES:
                start(node, "sshd", "-e", "-f", self._etc / "sshd_config")
            wait_until(lambda: self.listeners("head") and all(self.listeners(node) for node in NODES))
            for node in NODES:
                start(node, "slurmd")

    def wait_for_slurm(self) -> None:
        """Returns once every node is ready for a job."""
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%T").stdout == "idle\n")

    def start(
        self,
        *command: object,
        host: str = "head",
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> subprocess.Popen[str]:
        """Starts a command as the user, in the shared directory. It is the child of what this returns."""
        enter = [*ENTER, "--mount", "--uts", "--pid", f"--target={self._first[host]}"]
        words = [str(word) for word in (*enter, *AS_USER, f"--wd={cwd or self.shared}", *command)]
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            **options,
        }
        return subprocess.Popen(words, env={**self.env, **(env or {})}, text=True, **options)

    @contextlib.contextmanager
    def running(self, *command: object, **options: Any) -> Iterator[subprocess.Popen[str]]:
        """Starts a command as `start` does, and kills it if it outlasts the block."""
        with self.start(*command, **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.kill(child_of(process.pid), signal.SIGKILL)

    def run(self, *command: object, status: int = 0, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end, which must have this status. The options are those of `start`."""
        process = self.start(*command, **options)
        out, err = process.communicate(timeout=DEADLINE_SECONDS)
        assert process.returncode == status, f"status {process.returncode}\n{out}{err}"
        return subprocess.CompletedProcess(process.args, status, out, err)

    def path(self, host: str, path: Path | str) -> Path:
        """Where a host's file can be reached from here."""
        return Path(f"/proc/{self._first[host]}/root{path}")

    def commands(self, host: str) -> dict[int, str]:
        """The command line of each of a host's processes, by its id there."""
        found = {}
        for pid in filter(str.isdigit, os.listdir(self.path(host, "/proc"))):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                words = self.path(host, f"/proc/{pid}/cmdline").read_text(errors="replace")
                found[int(pid)] = words.replace("\0", " ")
        return found

    def listeners(self, host: str, program: str = "") -> set[str]:
        """The addresses at which a host listens, or those of its processes whose names begin so."""
        listing = subprocess.check_output([*self._enter(host), "ss", "-Hltnp"], text=True).splitlines()
        # salloc's own socket is inherited by the command that it runs.
        own = [line for line in listing if f'("{program}' in line and '"salloc"' not in line]
        return {line.split()[3].rpartition(":")[0] for line in own}


def child_of(pid: int) -> int:
    """A process's only child."""
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
