# What `ray job submit` sends to the cluster. The working directory is given by submit.sh.
# The nodes' own packages are used. runtime_env_install.yaml installs the tested versions instead.
excludes: ["/.*", "/checkpoints/", "/outputs/", "/tensorboard_log/", "/wandb/", "/docs/", "/tests/"]
env_vars:
  PYTHONUNBUFFERED: "1"
  # `ray job stop` kills the job after so many seconds; Ray's default is 3. Keep it above trainer.sigterm_deadline.
  RAY_JOB_STOP_WAIT_TIME_S: "600"
  # Add what the driver and every worker must see, such as HF_HOME or NCCL_SOCKET_IFNAME.
