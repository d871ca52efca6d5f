"""Has cargo build the library and the command, and puts both in the wheel.

With KVSCOPE_WHEEL_GLIBC, as scripts/wheel sets it, cargo-zigbuild links them for that version of glibc.
"""

import json
import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Cargo(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        cargo = shutil.which("cargo") or shutil.which("cargo", path=Path.home() / ".cargo" / "bin")
        if not cargo:
            raise RuntimeError("building kvscope needs cargo; install Rust with rustup")
        if glibc := os.environ.get("KVSCOPE_WHEEL_GLIBC"):
            build = ["zigbuild", f"--target={platform.machine()}-unknown-linux-gnu.{glibc}"]
            system = f"manylinux_{glibc}_{platform.machine()}"
        else:
            build = ["build"]
            system = sysconfig.get_platform()
        command = [cargo, *build, "--release", "--locked", "--message-format=json-render-diagnostics"]
        messages = subprocess.run(command, cwd=self.root, stdout=subprocess.PIPE, check=True).stdout
        files = (file for line in messages.splitlines() for file in json.loads(line).get("filenames", []))
        built = {Path(file).name: file for file in files}
        library = built["libkvscope.so"]
        if version == "editable":
            link = Path(self.root, "python", "kvscope", "libkvscope.so")
            link.unlink(missing_ok=True)
            link.symlink_to(library)
        else:
            build_data["force_include"][library] = "kvscope/libkvscope.so"
        build_data["shared_scripts"][built["kvscope"]] = "kvscope"
        # The library does not link Python, so one wheel suits every version.
        build_data["tag"] = "py3-none-" + system.replace("-", "_").replace(".", "_")
        build_data["pure_python"] = False
