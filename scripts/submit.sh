#!/usr/bin/env bash
# Run a command of this checkout as a job on a Ray cluster. Paths in the overrides must be valid on every node.
#
#   RAY_ADDRESS=http://HEAD:8265 [COMMAND=self_check] scripts/submit.sh trainer.nnodes=2 KEY=VALUE ...
#
# It needs the cluster's token, in ~/.ray/auth_token or in RAY_AUTH_TOKEN. `ray get-auth-token` on the head prints it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

# Ray gives the command to a shell. Without `exec`, SIGTERM could end that shell, and Ray would then kill the trainer.
exec ray job submit --runtime-env "${RUNTIME_ENV:-$root/scripts/runtime_env.yaml}" --working-dir "$root" \
    -- exec python -m "trainer.${COMMAND:-main_ppo}" "$@"
