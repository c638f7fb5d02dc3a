#!/usr/bin/env bash
# Test the Arm64 code on x86. It needs Debian's qemu-user and g++-aarch64-linux-gnu, for the example program. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" "[dev]"
export ARM_RUNTIME=.venv/arm64
if [ ! -d "$ARM_RUNTIME" ]; then
  .venv/bin/python -m pip install --quiet --no-deps --only-binary=:all: --target "$ARM_RUNTIME" \
    --platform manylinux_2_28_aarch64 $(.venv/bin/python -m pip freeze | grep '^apache-tvm')
fi
.venv/bin/python -m pytest -n auto tests/interface/test_arm.py "$@"
