#!/usr/bin/env bash
# Set up, and run the tests. Arguments go to pytest, such as `-m quick`, `-m slow` or `-m gpu`.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/setup.sh tests
exec python -m pytest --numprocesses 2 --dist loadfile "$@"
