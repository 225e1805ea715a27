"""Resource pools and worker groups: the only importer of Ray."""
