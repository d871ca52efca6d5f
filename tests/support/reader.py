"""The directory of someone who follows the manual: a built checkout, with the files that the pages assume."""

import gzip
import os
import shlex
import shutil
import sys
from pathlib import Path

from . import build

SAMPLES = build.ROOT / "tests/samples"
TRAINER = shlex.quote(str(build.RELEASE.parent / "cmake/examples_c/train_digits"))
BRIEFLY = f'exec {TRAINER} "$@" --epochs 1 --min-accuracy 0'
ROOT = shlex.quote(str(build.ROOT))

PROGRAMS = {
    "train": BRIEFLY,
    "bin/train_digits": BRIEFLY,
    # tests/test_record.py runs the real one. This leaves what such a job recorded.
    "bin/torchrun": f'cp {shlex.quote(str(SAMPLES))}/recorded_v1/* "$KVSCOPE_RECORD_DIR"',
    # Cargo would build everything again for a checkout at another path.
    "bin/cargo": f"""
        cd {ROOT}
        [ "$3" != --target-dir ] || set -- "$1" "$2"
        CARGO_TARGET_DIR={shlex.quote(str(build.RELEASE.parent))} exec {shutil.which("cargo")} "$@"
    """,
    # The real one has run before any test, and other tests are using what it built.
    "scripts/prepare.sh": f"set -euo pipefail; cd {ROOT}; need() {{ :; }}",
}
TRACES = {
    "traces/server0.json": "v1/server0.json",
    "traces/worker1.json": "v1/worker1.json",
    "profile_ps_0.json": "v1/server0.json",
    "a.json": "v1/worker1.json",
    "b.json": "v1/server0.json",
    "timeline.json": "v1/timeline.json",
    "host0/worker0.json": "recorded_v1/worker0.json",
    "host1/worker1.json": "recorded_v1/worker1.json",
}


def furnish(directory: Path) -> None:
    """Takes away what an earlier page left, except for its builds, and puts everything in place."""
    for entry in directory.iterdir():
        if entry.name != "target":
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    for name in ("bin", "traces", "host0", "host1", "evaluated/job", "target/release"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    shutil.copytree(build.ROOT / "scripts", directory / "scripts")
    for source in build.ROOT.glob("[!.]*"):
        if source.name != "build" and not (link := directory / source.name).exists():
            link.symlink_to(source)
    for name in ("kvscope", "libkvscope.a", "libkvscope.so"):
        if not (link := directory / "target/release" / name).exists():
            link.symlink_to(build.RELEASE / name)

    for name, text in PROGRAMS.items():
        (directory / name).write_text(f"#!/bin/sh\n{text}\n")
        (directory / name).chmod(0o755)
    (directory / "train.py").write_text("import os\nos.execv('train', ['train'])\n")
    (directory / "hosts").write_text("node1\nnode2\n")
    for name, sample in TRACES.items():
        shutil.copy(SAMPLES / sample, directory / name)
    (directory / "torch_trace.json.gz").write_bytes(gzip.compress((SAMPLES / "pytorch.json").read_bytes(), 1))
    # scripts/evaluate runs no job that it finds here, so with these it runs only its first.
    for number in range(40):
        (directory / f"evaluated/seed1-{number}").symlink_to("job")


def environment(directory: Path) -> dict[str, str]:
    """What the reader's shell has besides the cluster's own variables."""
    folders = (directory / "bin", build.RELEASE, Path(sys.executable).parent, os.environ["PATH"])
    return {
        "PATH": ":".join(map(str, folders)),
        "CARGO_HOME": os.environ.get("CARGO_HOME", str(Path.home() / ".cargo")),
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup")),
        "READER": str(directory),
        "DESTDIR": str(directory / "installed"),
        "PKG_CONFIG_PATH": ":".join(
            f"{directory}/installed/usr/local/{lib}/pkgconfig" for lib in ("lib", "lib64")
        ),
    }
