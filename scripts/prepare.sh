# shellcheck shell=bash
# Sourced by the scripts that need the peers. It enters the checkout, installs what the build and the
# peers lack, and builds everything. A script calls `need` for the programs that only it runs, or lists
# them in `needs` beforehand if CMake must find them. It may define `beside_the_build`, to start more work.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=scripts/install.sh
source scripts/install.sh
PATH=$PATH:${CARGO_HOME:-${HOME:-}/.cargo}/bin:/usr/sbin:/sbin:$tools/bin

has cargo || fail "cargo is not installed. Install Rust with rustup; Cargo.toml names the oldest version that works."
need cc
# The installs mostly wait for the network, so the long build starts beside them. CMake waits for it on
# cargo's lock, and reports any error.
cargo build --release --locked --quiet 2>/dev/null &
if declare -F beside_the_build >/dev/null; then beside_the_build; fi

declare -a needs
need c++ make jansson.h "${needs[@]}"
find_python
python=$("$python" -c 'import sys; print(sys.executable)')
{
  install_torch
  # Few of these packages' modules are ever imported, so none is compiled.
  install_beside_torch tests/frameworks.txt --no-compile
  # Without TorchRec one test fails, and the other tests and benchmarks still run.
  install_beside_torch benches/torchrec.txt --no-compile || true
} &
installing_torch=$!
PATH=$venv/bin:$PATH
install_python_packages

mxnet=$(python -c 'import importlib.util; print(importlib.util.find_spec("mxnet").submodule_search_locations[0])')
cmake -S . -B "$target/cmake" -DKVSCOPE_BUILD_TESTS=ON -DKVSCOPE_MXNET_DIR="$mxnet" >/dev/null
cmake --build "$target/cmake" --parallel "$(nproc)" >/dev/null
wait "$installing_torch"
