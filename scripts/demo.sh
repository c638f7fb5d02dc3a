#!/usr/bin/env bash
# Compile the built-in BERT encoder, and print its kernels and time beside stock TVM's.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
.venv/bin/apollo-tvm bench bert --against stock --rounds 3 "$@"
