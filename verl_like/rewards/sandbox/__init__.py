"""Running the programs that a model writes: in local processes, or on a sandbox-fusion server. Internal."""
