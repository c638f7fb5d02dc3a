#!/usr/bin/env bash
# Run the tests with the oldest release of each dependency that pyproject.toml allows. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
"${PYTHON:-python3}" -m venv .venv-oldest
sed -nE 's/^    "([a-z-]+)>=([0-9a-z.]+).*/\1==\2/p' pyproject.toml >.venv-oldest/pins.txt
.venv-oldest/bin/python -m pip install --quiet --disable-pip-version-check --constraint .venv-oldest/pins.txt \
  --editable '.[dev]'
.venv-oldest/bin/python -m pytest -n auto "$@"
