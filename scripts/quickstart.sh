#!/usr/bin/env bash
# Set up, and run the quick start. Arguments are further overrides.
set -euo pipefail
here=$(dirname "$0")
. "$here/setup.sh" run
exec "$here/../recipes/quickstart.sh" "$@"
