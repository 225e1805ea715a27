"""The root of the settings, and the sections that belong to no single model."""

from typing import Annotated, Any, Literal

from pydantic import Field

from verl_like.config.algorithm import AlgorithmConfig
from verl_like.config.reward import RewardConfig
from verl_like.config.roles import ActorConfig, ActorRolloutRefConfig, CriticConfig, FsdpConfig, RolloutConfig
from verl_like.config.section import Count, Listed, Names, Positive, Section, Whole

Logger = Literal["console", "wandb", "tensorboard", "file", "mlflow", "swanlab", "clearml", "trackio"]


class DatasetClassConfig(Section):
    path: str | None = None
    """A Python file with a dataset class. Its items are read once, at the start."""
    name: str | None = None
    """The class."""


class DataConfig(Section):
    train_files: Names = ("~/data/gsm8k/train.parquet",)
    """One file or a list."""
    val_files: Names = ("~/data/gsm8k/test.parquet",)
    """One file or a list. Opened only if the run validates."""
    train_batch_size: Count = 1024
    """Prompts per step. The tail of an epoch that does not fill a batch is dropped."""
    gen_batch_size: Count | None = None
    """Prompts per round of generation under `algorithm.filter_groups`. Unset: `train_batch_size`."""
    val_batch_size: Count | None = None
    """Prompts per round of validation. Unset: all at once."""
    max_prompt_length: Count = 512
    """Tokens, after the chat template."""
    max_response_length: Count = 512
    """Tokens after the prompt."""
    filter_overlong_prompts: bool = False
    """Drop and count the rows whose prompt is too long."""
    truncation: Literal["error", "left", "right", "middle"] = "error"
    """Otherwise, which part of a long prompt to cut."""
    prompt_key: str = "prompt"
    """Column of the prompt: a list of messages, or a string."""
    plain_prompts: Literal["raw", "user"] = "raw"
    """A string is given to the model as it is, or through the chat template as one user message."""
    answer_key: str | None = None
    """Column of the ground truth. Unset: `reward_model.ground_truth`, `ground_truth`, `answer` or `solution`."""
    image_key: str = "images"
    """Column of the images: one for each `<image>` in the prompt."""
    video_key: str = "videos"
    """Column of the videos. Rows that have any are refused."""
    reward_fn_key: str = "data_source"
    """Column that selects the scorer and names the validation metrics."""
    shuffle: bool = True
    """Take the training rows in a new order in each epoch."""
    seed: Whole | None = None
    """Seed of that order, of subsets and of mini-batch shuffling. Unset: 1."""
    train_max_samples: Annotated[int, Field(ge=-1)] = -1
    """Use only this many training rows, drawn at random if `shuffle`."""
    val_max_samples: Annotated[int, Field(ge=-1)] = -1
    """The same for validation."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template, such as `enable_thinking`."""
    trust_remote_code: bool = False
    """Run tokenizer code that comes with the checkpoint."""
    custom_cls: DatasetClassConfig = DatasetClassConfig()

    @property
    def order_seed(self) -> int:
        return 1 if self.seed is None else self.seed


class TrainerConfig(Section):
    device: Literal["cuda", "cpu"] | None = None
    """Unset: `cuda` where there is a GPU."""
    n_gpus_per_node: Count | None = None
    """Ranks per node; on a CPU, gloo processes. Unset: every GPU of a node, or 1."""
    nnodes: Count = 1
    """Nodes. More than 1 needs a running Ray cluster."""
    total_epochs: Count = 30
    """Passes over the training rows."""
    total_training_steps: Count | None = None
    """Steps, whatever the epochs. Unset: epochs times batches per epoch."""
    critic_warmup: Whole = 0
    """The actor is updated from this step on."""
    max_skipped_updates: Count = 5
    """Stop when so many updates in a row had a non-finite gradient, or so many steps had nothing to train on."""
    val_before_train: bool = True
    """Validate at the start."""
    val_only: bool = False
    """Validate, then stop."""
    test_freq: int = -1
    """Validate every this many steps and after the last; 0 or less is never."""
    log_val_generations: Whole = 0
    """Validation samples to send to wandb or TensorBoard."""
    project_name: str = "verl_examples"
    """For the trackers and the default folder."""
    experiment_name: str = "gsm8k"
    """For the trackers and the default folder."""
    logger: Annotated[tuple[Logger, ...], Listed] = ("console",)
    """Where metrics go. `file` is `metrics.jsonl` in the run's folder, and stands in for the last four."""
    rollout_data_dir: str | None = None
    """Write each step's samples to `<step>.jsonl` here."""
    validation_data_dir: str | None = None
    """The same for validation."""
    default_local_dir: str | None = None
    """The run's folder. Unset: `checkpoints/<project_name>/<experiment_name>`."""
    save_freq: int = -1
    """Save every this many steps, after the last and on SIGTERM; 0 or less is never."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """`auto` continues from the newest checkpoint in the run's folder."""
    resume_from_path: str | None = None
    """The `global_step_N` folder for `resume_path`."""
    max_actor_ckpt_to_keep: Count | None = None
    """Keep the actor of only this many checkpoints."""
    max_critic_ckpt_to_keep: Count | None = None
    """Keep the critic of only this many checkpoints."""
    max_restarts: Whole = 0
    """Times to rebuild the workers after a fault and go on from the last checkpoint."""
    stall_timeout: Positive = 600.0
    """Seconds without progress on any rank after which the run ends."""
    resource_timeout: Positive = 60.0
    """Seconds to wait for the cluster to have the devices."""
    sigterm_deadline: Positive = 120.0
    """Seconds after SIGTERM by which the run has exited, saved or not."""
    forward_env: Names = ()
    """Names of environment variables to copy from the launching shell to every worker."""
    dry_run: Literal[False, True, "config"] = False
    """`true` checks everything and prints the plan, without Ray or weights. `config` checks the settings alone."""
    check_models: bool = True
    """Refuse a model unless a shrunken copy gives transformers' results, packed and in the native engine."""
    device_memory_gb: Positive | None = None
    """GiB per GPU to plan for. Unset: what the GPUs have."""
    host_memory_gb: Positive | None = None
    """GiB of host memory per node to plan for. Unset: what the nodes have."""

    @property
    def folder(self) -> str:
        return self.default_local_dir or f"checkpoints/{self.project_name}/{self.experiment_name}"

    @property
    def validates(self) -> bool:
        return self.val_before_train or self.val_only or self.test_freq > 0


class ProfilerConfig(Section):
    steps: Annotated[tuple[Count, ...], Listed] = ()
    """Steps for which each rank writes a torch profiler trace."""
    save_path: str = "outputs/profile"
    """Folder of the traces."""


class RayConfig(Section):
    ray_init: dict[str, Any] = {}
    """Arguments of `ray.init`, such as `address` and `runtime_env.env_vars.NAME`."""


class Config(Section):
    """All settings of a run. Build it with `load_config`, which also fills the values that follow from others."""

    data: DataConfig = DataConfig()
    actor_rollout_ref: ActorRolloutRefConfig = ActorRolloutRefConfig()
    critic: CriticConfig = CriticConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    reward: RewardConfig = RewardConfig()
    trainer: TrainerConfig = TrainerConfig()
    global_profiler: ProfilerConfig = ProfilerConfig()
    ray_kwargs: RayConfig = RayConfig()

    @property
    def actor(self) -> ActorConfig:
        return self.actor_rollout_ref.actor

    @property
    def rollout(self) -> RolloutConfig:
        return self.actor_rollout_ref.rollout

    def learner(self, role: str) -> ActorConfig | CriticConfig:
        return self.critic if role == "critic" else self.actor

    def learner_key(self, role: str) -> str:
        return "critic" if role == "critic" else "actor_rollout_ref.actor"

    def fsdp(self, role: str) -> FsdpConfig:
        return self.critic.fsdp if role == "critic" else self.actor.fsdp_config

    def recorded(self) -> dict[str, Any]:
        """As JSON, for files and trackers. The values of environment variables may be secrets, and are left out."""
        settings = self.model_dump(mode="json")
        environment = settings["ray_kwargs"]["ray_init"].get("runtime_env") or {}
        if environment.get("env_vars"):
            environment["env_vars"] = dict.fromkeys(environment["env_vars"], "...")
        return settings

    @property
    def uses_critic(self) -> bool:
        wanted = self.algorithm.adv_estimator == "gae" if self.critic.enable is None else self.critic.enable
        return wanted and not self.trainer.val_only

    @property
    def uses_reference(self) -> bool:
        return (self.actor.use_kl_loss or self.algorithm.use_kl_in_reward) and not self.trainer.val_only

    @property
    def needs_reference_model(self) -> bool:
        """With a fresh adapter, the reference is the actor with the adapter off."""
        model = self.actor_rollout_ref.model
        return self.uses_reference and not (model.lora_rank and not model.lora_adapter_path)

    @property
    def prompts_per_round(self) -> int:
        return (self.algorithm.filter_groups.enable and self.data.gen_batch_size) or self.data.train_batch_size
