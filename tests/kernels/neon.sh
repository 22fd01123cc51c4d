#!/usr/bin/env bash
# Runs pytest on an Arm build of the CPU kernels, under qemu-user: tests/kernels/neon.sh PYTEST_ARGS
# It needs micromamba, and Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
set -euo pipefail
cd "$(dirname "$0")/../.."

arm=$PWD/.tools/aarch64
if [ ! -x "$arm/bin/python" ]; then
  CONDA_OVERRIDE_GLIBC=2.36 micromamba create --yes --quiet --no-pyc --prefix "$arm" \
    --platform linux-aarch64 --channel conda-forge python=3.13 numpy psutil
fi

export KERNEL_LIBRARIES=$arm
CC=aarch64-linux-gnu-gcc .venv/bin/python -c "
from pathlib import Path
from shardline.kernels.cpu.build import build
build(Path('$arm'), 'aarch64')"

# Compiled packages come from the Arm environment, and pure Python ones from the project's own.
packages=$(.venv/bin/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
export PYTHONPATH=services:workers:kernels:$arm/lib/python3.13/site-packages:$packages
export OPENBLAS_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
# Neoverse N1 is Graviton 2's core. Like Jetson Orin's, it has the dot product and no SVE.
exec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$arm/bin/python" \
  -m pytest -p pytest_timeout "$@"
