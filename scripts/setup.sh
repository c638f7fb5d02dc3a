# Sourced by demo.sh and test.sh: installs the project into .venv, again whenever pyproject.toml changes.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if ! cmp -s pyproject.toml .venv/installed.toml; then
  echo "Installing into .venv ..." >&2
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
  cp pyproject.toml .venv/installed.toml
fi
