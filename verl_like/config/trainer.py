"""The settings under `trainer`."""

from typing import Annotated, Literal

from verl_like.config.modes import ModeConfig
from verl_like.config.section import Count, Listed, Names, Positive, Section, Whole

Logger = Literal["console", "wandb", "tensorboard", "file", "mlflow", "swanlab", "clearml", "trackio"]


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
    """Validation samples to show on the console, in wandb and in TensorBoard."""
    project_name: str = "verl_examples"
    """For the trackers and the default folder."""
    experiment_name: str = "gsm8k"
    """For the trackers and the default folder."""
    logger: Annotated[tuple[Logger, ...], Listed] = ("console",)
    """Where metrics go. `file` is `metrics.jsonl` in the run's folder, and stands in for the last four."""
    console: Literal["auto", "table", "lines"] = "auto"
    """A short table, or `step:N - ...` lines with every metric. `auto`: the table if the output is a terminal."""
    rollout_data_dir: str | None = None
    """Write each step's samples to `<step>.jsonl` here."""
    validation_data_dir: str | None = None
    """The same for validation."""
    default_local_dir: str | None = None
    """The run's folder. Unset: `checkpoints/<project_name>/<experiment_name>`, or one beside it for another model."""
    save_freq: int = -1
    """Save every this many steps, after the last and on SIGTERM; 0 or less is never."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """`auto` continues from the newest checkpoint in the run's folder."""
    resume_from_path: str | None = None
    """The `global_step_N` folder for `resume_path`."""
    max_actor_ckpt_to_keep: Count | None = None
    """Keep the actor of only this many checkpoints. The last healthy one is never pruned."""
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
    """Pack a model, and serve it with the native engine, only if a shrunken copy gives transformers' results so."""
    device_memory_gb: Positive | None = None
    """GiB per GPU to plan for. Unset: what the GPUs have."""
    host_memory_gb: Positive | None = None
    """GiB of host memory per node to plan for. Unset: what the nodes have."""
    v1: ModeConfig = ModeConfig()

    @property
    def folder(self) -> str:
        return self.default_local_dir or f"checkpoints/{self.project_name}/{self.experiment_name}"

    @property
    def validates(self) -> bool:
        return self.val_before_train or self.val_only or self.test_freq > 0
