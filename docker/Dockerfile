# From the repository's root:
#   docker build -f docker/Dockerfile -t verl_like .
#   docker run --gpus all --ipc host -v /data:/data verl_like python -m trainer.main_ppo KEY=VALUE ...
# torch brings its own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim-bookworm

# Triton and torch.compile build small C programs at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libnuma1 && rm -r /var/lib/apt/lists/*

WORKDIR /opt/verl_like
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY trainer trainer
COPY verl_like verl_like
RUN pip install --no-cache-dir --constraint constraints.txt ".[vllm,hub-data,tensorboard,wandb]"
COPY examples examples
COPY recipes recipes

ENV RAY_USAGE_STATS_ENABLED=0
CMD ["python", "-m", "trainer.self_check"]
