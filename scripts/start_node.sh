#!/usr/bin/env bash
# Run one node of a Ray cluster in the foreground, until Ctrl-C. Arguments go to `ray start`.
#
#   scripts/start_node.sh --head
#   RAY_AUTH_TOKEN=TOKEN scripts/start_node.sh --address HEAD:6379   # `ray get-auth-token` on the head prints it
set -euo pipefail
export RAY_USAGE_STATS_ENABLED=0

# The head makes the token if this account has none. A token that another node made would not match.
if [[ " $* " == *" --head "* ]]; then
    ray get-auth-token --generate >/dev/null
fi

# Ray must outlive a SIGTERM to every process, so that the trainer can save.
exec env --block-signal=TERM ray start --block "$@"
