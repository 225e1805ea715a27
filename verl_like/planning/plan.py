"""What the planner is given and what it decides."""

from dataclasses import dataclass, field

from verl_like.planning.traits import Traits

GIB = 2**30


@dataclass(frozen=True)
class DeltaShape:
    """A hybrid model's gated delta layers, which keep a state of fixed size in place of keys and values."""

    layers: int = 0
    heads: int = 0  # of the values
    channels: int = 0  # of the convolution: queries, keys and values together
    values: int = 0  # channels of the values alone
    state: int = 0  # entries of one sequence's state in one layer
    taps: int = 0  # of the convolution


@dataclass(frozen=True)
class ExpertShape:
    """The experts that run on grouped products. Only those can be divided among ranks, and decoded in a CUDA graph."""

    count: int = 0  # in one layer
    per_token: int = 0
    layers: int = 0
    layer_parameters: int = 0

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    block_parameters: int  # of the largest block
    root_parameters: int  # embedding, final norm and head
    active_parameters: int  # of all blocks, as far as one token uses them
    layers: int
    hidden: int
    intermediate: int  # MLP width per token, over all of its experts
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int  # ids that can be sampled
    logits: int  # rows of the output layer
    has_experts: bool
    frozen_parameters: int = 0  # under LoRA, or of a frozen image encoder
    experts: ExpertShape = ExpertShape()
    delta: DeltaShape = DeltaShape()
    traits: Traits = field(default_factory=Traits)

    @property
    def attention_layers(self) -> int:
        return self.layers - self.delta.layers

    @property
    def state_bytes(self) -> int:
        """The recurrent states of one response in an engine, at most."""
        return self.delta.layers * 4 * (self.delta.state + self.delta.channels * self.delta.taps)

    @property
    def is_traceable(self) -> bool:
        """Whether compiled blocks and CUDA graphs can hold it. Other experts ask the host what to run."""
        return not self.has_experts or self.experts.count > 0

    def forward_flops(self, tokens: float, attended_pairs: float, scored: float) -> float:
        blocks = tokens * self.active_parameters
        attention = attended_pairs * 2 * self.heads * self.head_dim * self.attention_layers
        states = tokens * 3 * self.delta.state * self.delta.layers  # read by the key, written, read by the query
        head = scored * self.vocabulary * self.hidden
        return 2 * (blocks + attention + states + head)


@dataclass(frozen=True)
class Hardware:
    device: str  # "cuda" or "cpu"
    name: str
    nodes: int
    ranks_per_node: int
    device_bytes: int  # per rank
    host_bytes: int  # per node
    has_bfloat16: bool
    has_vllm: bool

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class Limits:
    """The most that one micro-batch holds. A single sequence is never refused."""

    tokens: int  # per device
    samples: int | None = None


@dataclass(frozen=True)
class ModelPlan:
    dtype: str = "float32"
    master_dtype: str = "float32"
    shard_size: int = 1
    sequence_parallel: int = 1
    training: Limits = Limits(4096)
    inference: Limits = Limits(4096)
    key_cost: float = 0.0  # tokens' worth of memory per prompt token that a response attends to
    recomputed_layers: int = 0
    keep_logits: bool = False  # for the backward pass
    offload_activations: bool = False
    keep_gathered: bool = False  # gather once and reduce once per mini-batch
    offload_weights: bool = False
    offload_optimizer: bool = False
    compute_from_host: bool = False
    compile: bool = False
    trained: bool = True
    expert_parallel: int = 1  # divides `shard_size`
    stock_attention: str | None = None  # transformers' own, for a model that runs one sequence at a time
    longest: int = 0  # of the run's sequences
    teacher_bytes: int = 0  # that an update holds of its teachers, on the device
    teacher_host_bytes: int = 0  # and on the host


@dataclass(frozen=True)
class EnginePlan:
    name: str = "native"
    dtype: str = "float32"
    tensor_parallel: int = 1
    max_length: int = 1024
    max_requests: int = 256
    prefill_tokens: int = 4096
    cache_tokens: int = 16384
    cache_bytes: int = 0
    sleep: bool = False
    graphs: bool = False
    quantization: str | None = None
    most_images: int = 0  # in one prompt
    stock_attention: str | None = None  # as in the actor's plan
    responses_in_flight: int = 256  # that one engine's rows and cache hold, at half of their length limit on average


@dataclass(frozen=True)
class Plan:
    hardware: Hardware  # the trainer's
    models: dict[str, ModelPlan]  # actor; and reference, critic and reward model where they exist
    engine: EnginePlan | None
    peaks: dict[str, int]  # estimated bytes per device, by phase; generation's are on the engines' devices
    host_bytes: int  # estimated per node of the trainer
    background_saves: bool
    notes: list[str] = field(default_factory=list)
    engine_pool: Hardware | None = None  # None: the engines share the trainer's ranks
    judge: EnginePlan | None = None
    judge_pool: Hardware | None = None  # None: a judge shares the trainer's ranks

    @property
    def engine_ranks(self) -> int:
        return (self.engine_pool or self.hardware).ranks
