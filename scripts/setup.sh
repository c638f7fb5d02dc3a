# `source setup.sh '[EXTRA]'` installs the project into .venv, again whenever pyproject.toml changes.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
stamp=".venv/installed$1.toml"
if ! cmp -s pyproject.toml "$stamp"; then
  echo "Installing into .venv ..." >&2
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".$1"
  cp pyproject.toml "$stamp"
fi
