"""Where the release build is, and the libraries that tests preload."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
COMMAND = RELEASE / "kvscope"
LIBRARY = RELEASE / "libkvscope.so"
C_FLAGS = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]


def preload(name: str, directory: Path) -> Path:
    """Builds the C file of this name, from beside this one, into a library for LD_PRELOAD."""
    library, source = directory / f"{name}.so", Path(__file__).with_name(f"{name}.c")
    subprocess.run(["cc", *C_FLAGS, "-o", library, source, "-ldl"], check=True)
    return library
