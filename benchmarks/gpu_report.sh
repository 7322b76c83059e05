#!/bin/bash
# Finds a Python with Nexa's packages, and runs gpu_report.py with it. In order: .venv; PYTHON, with the wheels in
# .whl installed beside the checkout, for a host without a package index; a new .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

has_packages() {
  "$1" -c 'import sys; from importlib.util import find_spec; sys.exit(not all(map(find_spec, sys.argv[1:])))' \
    torch transformers deepspeed pydantic 2>/dev/null
}

if has_packages .venv/bin/python; then
  python=.venv/bin/python
elif compgen -G '.whl/*.whl' >/dev/null; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target build/site .whl/*.whl
  PYTHONPATH+=:$PWD/build/site
elif ! has_packages "$python"; then
  make install
  python=.venv/bin/python
fi
exec "$python" benchmarks/gpu_report.py "$@"
