# From the repository's root:
#   docker build -f docker/Dockerfile -t verl_like .
#   docker run --gpus all --ipc host --stop-timeout 150 -v /data:/data verl_like python -m trainer.main_ppo KEY=VALUE ...
# torch brings CUDA 13, so the host needs NVIDIA's driver 580 or newer, and the container toolkit.
# For InfiniBand, add: --network host --device /dev/infiniband --cap-add IPC_LOCK --ulimit memlock=-1
FROM python:3.12-slim-bookworm

# Triton and torch.compile build small C programs at run time.
# Without libibverbs and its providers, NCCL falls back from InfiniBand to TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libnuma1 libibverbs1 ibverbs-providers \
    && rm -r /var/lib/apt/lists/*

WORKDIR /opt/verl_like
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY trainer trainer
COPY verl_like verl_like
RUN pip install --no-cache-dir --constraint constraints.txt ".[vllm,hub-data,tensorboard,wandb]"
COPY examples examples
COPY recipes recipes

ENV RAY_USAGE_STATS_ENABLED=0
CMD ["python", "-m", "trainer.self_check"]
