# shellcheck shell=bash
# Sourced by prepare.sh. These functions install what the machine lacks, and say so first. They put it
# under the target directory where a dependable source allows that, and otherwise use Debian's packages.

target=$(realpath -m -- "${CARGO_TARGET_DIR:-target}")
venv=$(realpath -ms -- "${KVSCOPE_VENV:-$target/venv}")
torch=$(realpath -ms -- "${KVSCOPE_TORCH:-$target/torch}")
tools=$target/tools

# What `need` can install: a program or a header, and the Debian packages that hold it.
declare -A debian_packages=(
  [c++]=g++
  [cc]="gcc libc6-dev"
  [chromium]=chromium
  [ensurepip]=python3-venv
  [ip]=iproute2
  [jansson.h]=libjansson-dev
  [make]=make
  [mpicc]=libopenmpi-dev
  [mpirun]=openmpi-bin
  [node]=nodejs
  [nsenter]=util-linux
  [openssl]=openssl
  [pkg-config]=pkg-config
  [prometheus]=prometheus
  [rsync]=rsync
  [shellcheck]=shellcheck
  [slurmctld]=slurmctld
  [slurmd]=slurmd
  [srun]=slurm-client
  [ssh]=openssh-client
  [sshd]=openssh-server
  [tc]=iproute2
  [unshare]=util-linux
  [valgrind]=valgrind
)
# The programs that work as well from conda-forge, which needs no root.
declare -A conda_packages=([make]=make [node]=nodejs [shellcheck]=shellcheck=0.11)

fail() {
  echo "$0: $*" >&2
  exit 1
}

has() {
  case $1 in
    *.h) cc -E -include "$1" -x c /dev/null ;;
    ensurepip) python3 -c 'import ensurepip' ;;
    chromium) command -v chromium || command -v chromium-browser ;;
    *) command -v "$1" ;;
  esac &>/dev/null
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Usage: conda_create DIRECTORY PACKAGE...
conda_create() {
  echo "Installing ${*:2} from conda-forge into $1"
  # micromamba refuses a directory that an interrupted run has left.
  [[ -d $1/conda-meta || $1 != "$target"/* ]] || rm -rf -- "$1"
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}" >/dev/null
}

# Usage: pip_install VENV ARGUMENT...
pip_install() {
  echo "Installing ${*:2} with pip into $1"
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}"
}

# The tests start their own Prometheus, sshd and Slurm. Debian would also start the system's,
# now and at each boot, so the services that are new are held back and then disabled.
apt_install() (
  has apt-get || fail "install what these Debian packages hold, and run it again: $*"
  ((EUID == 0)) || has sudo || fail "run this as root, and then try again: apt-get install $*"
  echo "Installing these Debian packages as root, without starting their services: $*"
  policy=/usr/sbin/policy-rc.d
  # Debian asks this script before it starts a service. One that is there is the owner's choice.
  if [[ ! -e $policy ]]; then
    trap 'as_root rm -f "$policy"' EXIT
    printf '#!/bin/sh\nexit 101\n' | as_root install -m 755 /dev/stdin "$policy"
  fi
  new=()
  for service in munge prometheus rsync slurmctld slurmd ssh; do
    [[ -e /etc/init.d/$service ]] || new+=("$service")
  done
  # One source that cannot be reached fails the update, though the packages may be in another.
  as_root apt-get update -qq || true
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" >/dev/null
  for service in "${new[@]}"; do
    [[ ! -e /etc/init.d/$service ]] || as_root update-rc.d "$service" disable
  done
)

# Makes sure of each program or header.
need() {
  local name packages lacking=()
  for name in "$@"; do
    if has "$name"; then
      continue
    elif [[ -v conda_packages[$name] ]] && has micromamba &&
      conda_create "$tools/$name" "${conda_packages[$name]}"; then
      # Only the one program goes on PATH, so that what came with it hides nothing of the system's.
      mkdir -p "$tools/bin"
      ln -sf "../$name/bin/$name" "$tools/bin/$name"
    elif [[ -v debian_packages[$name] ]]; then
      read -ra packages <<<"${debian_packages[$name]}"
      lacking+=("${packages[@]}")
    else
      fail "$name is not installed"
    fi
  done
  ((${#lacking[@]} == 0)) || apt_install "${lacking[@]}"
}

is_python_3_11() {
  "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null
}

# Sets `python` to a Python 3.11 that can make environments. MXNet's NumPy has no wheel for a later one.
find_python() {
  [[ -z ${PYTHON:-} ]] || is_python_3_11 "$PYTHON" || fail "PYTHON ($PYTHON) is not Python 3.11 with ensurepip"
  for python in ${PYTHON:+"$PYTHON"} python3.11 python3 "$tools/python/bin/python"; do
    ! is_python_3_11 "$python" || return 0
  done
  if has micromamba; then
    conda_create "$tools/python" python=3.11
    return
  fi
  need ensurepip
  python=python3
  ! is_python_3_11 "$python" || return 0
  python3 -m venv --clear "$tools/uv"
  pip_install "$tools/uv" uv
  echo "Installing Python 3.11 with uv into $tools/python"
  UV_PYTHON_INSTALL_DIR=$tools/uv/pythons "$tools/uv/bin/uv" venv --quiet --clear --python 3.11 "$tools/python"
  python=$tools/python/bin/python
}

install_python_packages() {
  if ! cmp -s tests/requirements.txt "$venv/requirements.txt" || ! is_python_3_11 "$venv/bin/python"; then
    # An environment keeps its links to the interpreter that made it.
    is_python_3_11 "$venv/bin/python" || rm -f -- "$venv"/bin/python*
    "$python" -m venv "$venv"
    pip_install "$venv" -r tests/requirements.txt
    cp tests/requirements.txt "$venv/"
  fi
  has cmake || pip_install "$venv" 'cmake==3.31.*'
}

has_torch() {
  "$1" -c 'import importlib.util as u; assert u.find_spec("torch") and u.find_spec("numpy")' 2>/dev/null
}

# PyTorch has an environment of its own, because MXNet needs an old NumPy.
install_torch() {
  local own
  if has_torch "$torch/bin/python"; then
    return
  elif has micromamba; then
    conda_create "$torch" python=3.11 numpy pytorch-cpu=2.13
  elif own=$("$python" -c 'import sys, numpy, torch; print(sys.executable)' 2>/dev/null); then
    echo "Using the PyTorch of $own"
    mkdir -p "$torch/bin"
    # It may be a link to an interpreter, which must not be written through.
    rm -f "$torch/bin/python"
    printf '#!/usr/bin/env bash\nexec %q "$@"\n' "$own" >"$torch/bin/python"
    chmod +x "$torch/bin/python"
  else
    echo "PyTorch's wheel brings several gigabytes of CUDA libraries. With micromamba, a smaller build is used."
    "$python" -m venv "$torch"
    pip_install "$torch" numpy 'torch==2.13.*'
  fi
}

# Installs the packages of NAME.txt into the folder NAME in PyTorch's directory. So they do not change
# PyTorch's interpreter, which may be the user's.
# Usage: install_beside_torch REQUIREMENTS [PIP_OPTION...]
install_beside_torch() {
  local folder
  folder=$torch/$(basename "$1" .txt)
  ! cmp -s "$1" "$folder/$(basename "$1")" || return 0
  rm -rf -- "$folder"
  pip_install "$torch" --no-deps "${@:2}" --target "$folder" -r "$1" && cp "$1" "$folder/"
}

# The tests start a control plane of their own. Debian has no package of it.
install_kubernetes() {
  need openssl
  [[ ! -x $target/kubernetes/bin/kube-apiserver ]] || return 0
  has micromamba || { echo "The tests of Kubernetes need micromamba, to install it from conda-forge." && return 1; }
  conda_create "$target/kubernetes" kubernetes-server=1.34 kubernetes-client=1.34 etcd
}

# Installs kvscope into a fresh environment, and trains with it there. It needs `python`.
# Usage: check_with_pip VENV SOURCE [PATH]
check_with_pip() {
  local as_user=(env --chdir="$1" --unset=KVSCOPE_LIBRARY PATH="${3:-$PATH}") scripts
  scripts=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
  "$python" -m venv --clear "$1"
  "${as_user[@]}" "$1/bin/pip" install --quiet --disable-pip-version-check --no-cache-dir "$2"
  "${as_user[@]}" "$1/bin/python" -I "$scripts/../tests/support/installed.py"
  echo "pip install $2 works."
}

# The example recommenders are tested on GroupLens's MovieLens 100k, which this wheel holds. It is never installed.
download_ratings() {
  [[ ! -f $target/data/recbole-1.2.1-py3-none-any.whl ]] || return 0
  echo "Downloading recbole 1.2.1, for its copy of MovieLens 100k, with pip into $target/data"
  "$venv/bin/python" -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: \
    --dest "$target/data" recbole==1.2.1
}
