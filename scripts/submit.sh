#!/usr/bin/env bash
# Run a command of this checkout as a job on a Ray cluster. Paths in the overrides must be valid on every node.
#
#   RAY_ADDRESS=http://HEAD:8265 [COMMAND=self_check] scripts/submit.sh trainer.nnodes=2 KEY=VALUE ...
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
exec ray job submit --runtime-env "${RUNTIME_ENV:-$root/scripts/runtime_env.yaml}" --working-dir "$root" \
    -- python -m "trainer.${COMMAND:-main_ppo}" "$@"
