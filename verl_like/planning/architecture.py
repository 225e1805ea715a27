"""What a model's architecture decides in the plan: whether it is packed, and which engines can serve it."""

from dataclasses import replace

from verl_like.config import Config
from verl_like.errors import InputError
from verl_like.planning.model_requests import ModelRequest
from verl_like.planning.plan import Hardware, Limits, ModelShape
from verl_like.planning.settings import ROLES

ENGINE = f"{ROLES}.rollout.name"
STOCK_ENGINE = "transformers"
ONE_SEQUENCE = Limits(tokens=1, samples=1)  # a single sequence is never refused


def fitted(requests: dict[str, ModelRequest], longest: int, notes: list[str]) -> dict[str, ModelRequest]:
    """Adds a note for what each model's architecture costs."""
    return {role: _fitted(role, request, longest, notes) for role, request in requests.items()}


def _fitted(role: str, request: ModelRequest, longest: int, notes: list[str]) -> ModelRequest:
    traits = request.shape.traits
    ceiling = replace(request.ceiling, longest=longest)
    if role == "actor" and longest > (traits.rotary_threshold or longest):
        notes.append(
            f"Rotary scaling: sequences can exceed {traits.rotary_threshold} tokens, so all of them, short ones too, "
            f"get the frequencies for {longest} tokens, in the trainer and in the engine."
        )
    if not traits.stock_attention:
        return replace(request, ceiling=ceiling)
    if role != "reference":
        notes.append(
            f"Slow path: the {role} runs one sequence at a time through stock transformers, because "
            f"{traits.why_unpacked}. So each response computes its prompt again, nothing is compiled, and all logits "
            "of a sequence are held at once. Expect it to take several times as long, most of all on short ones."
        )
    if ceiling.sequence_parallel > 1:
        notes.append(f"No effect: ulysses_sequence_parallel_size of the {role} (Ulysses needs packed attention).")
    ceiling = replace(
        ceiling,
        stock_attention=traits.stock_attention,
        sequence_parallel=1,
        training=ONE_SEQUENCE,
        inference=ONE_SEQUENCE,
        compile=False,
    )
    return replace(request, ceiling=ceiling)


def forced_engine(config: Config, hardware: Hardware, shape: ModelShape, notes: list[str]) -> str | None:
    """The engine for a model that the native one cannot serve. None leaves the choice to the usual rules."""
    traits = shape.traits
    wanted = config.rollout.name
    if not traits.why_not_native or wanted == "vllm":
        return None
    reason = f"the native engine cannot serve this model: {traits.why_not_native}"
    if wanted == "native":
        raise InputError(f"{ENGINE}=native, but {reason}. Set {ENGINE}=auto.")
    without_vllm = _why_not_vllm(wanted, hardware, shape)
    if not without_vllm:
        notes.append(f"Engine: vllm, because {reason}.")
        return "vllm"
    notes.append(
        f"Engine: {STOCK_ENGINE}, because {without_vllm}, and {reason}. It generates for about one prompt at a time, "
        "which is many times slower than the other engines."
    )
    return STOCK_ENGINE


def _why_not_vllm(wanted: str, hardware: Hardware, shape: ModelShape) -> str | None:
    if wanted == "hf":
        return f"{ENGINE} is hf"
    if not hardware.has_vllm:
        return "vLLM is not installed"
    if not shape.traits.in_vllm:
        return "vLLM lacks the family"
    if hardware.device == "cpu" and shape.traits.stock_attention:
        return "vLLM's CPU build lacks many kernels"
    return None


def as_cached(shape: ModelShape, engine: str, hardware: Hardware) -> ModelShape:
    """On a GPU, vLLM caches only the latent vector of such attention, as one head that every rank holds."""
    if shape.traits.latent_width and engine == "vllm" and hardware.device == "cuda":
        return replace(shape, kv_heads=1, head_dim=shape.traits.latent_width // 2)
    return shape
