"""What must be set in a process before vLLM is imported and started."""

import os

SETTINGS = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # lengths were checked against the model before
}
GPU_SETTINGS = {
    "VLLM_USE_V2_MODEL_RUNNER": "1",  # it keeps its state on the device, and seeds each request at no cost
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # needs nvcc
    "VLLM_USE_DEEP_GEMM": "0",  # needs nvcc
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # reported to hang on a B200; NCCL takes its place
}
CPU_SETTINGS = {
    "TORCHDYNAMO_DISABLE": "1",  # vLLM would compile its sampler for half a minute
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_MLA_DISABLE": "1",  # it has no kernel for latent attention, which then runs as ordinary attention
}


def prepare_process(on_gpu: bool, reports_routes: bool = False) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if reports_routes:
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # only the older runner reports them
    defaults = SETTINGS | (GPU_SETTINGS if on_gpu else CPU_SETTINGS)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    from verl_like.rollout.vllm import private

    private.prepare_for_an_engine()
    if not on_gpu:
        private.prepare_for_a_cpu()
