"""One file for each command, and what they share. The only importer of Hydra."""
