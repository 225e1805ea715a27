#!/usr/bin/env bash
# Installs SGLang for the tests, in FOLDER or else in the active environment's `sglang`, where the tests look for it.
# It runs only on a CPU. SGLang needs its own transformers, and borrows most other packages from the active environment.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-$VIRTUAL_ENV/sglang}
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

export UV_SYSTEM_CERTS=1
uv venv --quiet --allow-existing --python "$(command -v python)" "$folder"
uv pip install --quiet --python "$folder" --no-deps --requirements "$root/tests/requirements-sglang.txt"
uv pip install --quiet --python "$folder" ipython
printf '%s\n' "$(python -c "$packages")" "$root/tests/support/sglang_site" \
    >"$("$folder/bin/python" -c "$packages")/borrowed.pth"
