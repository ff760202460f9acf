#!/usr/bin/env bash
# Makes a virtualenv in which `import windrose.v1` finds stubs generated from the protos.
#   setup.sh DIR && DIR/bin/python deploy.py --help
set -euo pipefail
venv=${1:?usage: setup.sh DIR}
here=$(dirname "$0")
protos=$here/../../../proto

if ! cmp --silent "$here/requirements.txt" "$venv/requirements.txt"; then
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$here/requirements.txt"
  cp "$here/requirements.txt" "$venv"
fi

out=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
PATH="$venv/bin:$PATH" python -m grpc_tools.protoc --proto_path "$protos" "$protos"/windrose/v1/*.proto \
  --python_out "$out" --grpc_python_out "$out" --mypy_out "quiet:$out" --mypy_grpc_out "quiet:$out"
touch "$out"/windrose/{__init__.py,v1/__init__.py,py.typed}
