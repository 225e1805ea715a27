# Like runtime_env.yaml, for a cluster whose nodes have only Ray: it installs the tested versions on each of them.
#   RUNTIME_ENV=scripts/runtime_env_install.yaml scripts/submit.sh KEY=VALUE ...
excludes: ["/.*", "/checkpoints/", "/outputs/", "/tensorboard_log/", "/wandb/", "/docs/", "/tests/"]
env_vars:
  PYTHONUNBUFFERED: "1"
  # `ray job stop` kills the job after so many seconds; Ray's default is 3. Keep it above trainer.sigterm_deadline.
  RAY_JOB_STOP_WAIT_TIME_S: "600"
  # Add what the driver and every worker must see, such as HF_HOME or NCCL_SOCKET_IFNAME.
pip:
  - "aiohttp>=3.9"
  - "cloudpickle>=3"
  - "fla-core>=0.6.2,<0.7"
  - "huggingface-hub>=1,<3"
  - "hydra-core>=1.3,<1.4"
  - "numpy>=1.26,<3"
  - "omegaconf>=2.3,<2.4"
  - "packaging>=24"
  - "peft>=0.22,<0.23"
  - "psutil>=5.9"
  - "pyarrow>=16"
  - "pydantic>=2.11,<3"
  - "pyyaml>=6"
  - "safetensors>=0.8"
  - "tensordict>=0.10,<0.17"
  - "torch>=2.11,<2.12"
  - "tqdm>=4.66"
  - "transformers>=5.17,<5.28"
  - "vllm>=0.24,<0.25"
