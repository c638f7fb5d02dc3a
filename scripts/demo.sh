#!/usr/bin/env bash
# Compile the built-in BERT encoder, and print its kernels and time beside stock TVM's and ONNX Runtime's.
set -euo pipefail
source "$(dirname "$0")/setup.sh" "[demo]"
.venv/bin/apollo-tvm bench bert --against stock,onnxruntime --rounds 3 "$@"
