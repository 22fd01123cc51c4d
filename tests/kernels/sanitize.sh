#!/usr/bin/env bash
# Runs pytest on CPU kernels built with AddressSanitizer and UBSan: tests/kernels/sanitize.sh PYTEST_ARGS
set -euo pipefail
cd "$(dirname "$0")/../.."

export KERNEL_LIBRARIES=$PWD/.tools/sanitized OPENBLAS_NUM_THREADS=1
mkdir -p "$KERNEL_LIBRARIES"
CC=gcc CFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" .venv/bin/python -c "
from pathlib import Path
from shardline.kernels.cpu.build import build
build(Path('$KERNEL_LIBRARIES'))"

# Python keeps memory until it exits, so leaks are not checked. A report must pass pytest's capture.
ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 LD_PRELOAD=$(gcc -print-file-name=libasan.so) \
  exec .venv/bin/python -m pytest --capture=sys "$@"
