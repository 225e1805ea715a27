"""The settings of supervised fine-tuning. The keys of verl's two SFT trainers are spellings of the actor's."""

import re
from collections.abc import Mapping
from typing import Any, Literal, cast

from verl_like.config import verl_keys
from verl_like.config.data import DataConfig
from verl_like.config.keys import Dialect, Rule
from verl_like.config.load import flatten, load_config
from verl_like.config.schema import Config
from verl_like.config.section import Count, Names
from verl_like.config.trainer import TrainerConfig
from verl_like.errors import InputError


class SftDataConfig(DataConfig):
    layout: Literal["auto", "chats", "pairs", "completions", "texts"] = "auto"
    """Rows are chats, pairs of a question and an answer, TRL's `prompt` and `completion`, or TRL's `text`. `auto`: as
    the columns of each file suggest."""
    messages_key: str = "messages"
    """Column of a chat. Its assistant turns are trained."""
    tools_key: str = "tools"
    """Column of a chat's tool schemas."""
    enable_thinking_key: str = "enable_thinking"
    """Column that is passed to the chat template as `enable_thinking`."""
    prompt_key: str = "question"
    """Column of a pair's prompt, which becomes one user turn."""
    response_key: str = "answer"
    """Column of its response, which is trained with a final EOS."""
    prompt_dict_keys: Names = ()
    """The path to the prompt within its column, if that holds objects."""
    response_dict_keys: Names = ()
    """The same for the response."""
    max_length: Count = 1024
    """Tokens of a whole row. `truncation` and `filter_overlong_prompts` apply to it."""


class SftTrainerConfig(TrainerConfig):
    save_freq: int | Literal["after_each_epoch"] = -1  # type: ignore[assignment]
    """Save every this many steps. The last step is always saved."""
    test_freq: int | Literal["after_each_epoch"] = -1  # type: ignore[assignment]
    """Validate every this many steps. With `data.val_files`, the last step is always validated."""

    @property
    def validates(self) -> bool:
        return self.val_before_train or self.val_only or self.test_freq == "after_each_epoch" or self.test_freq > 0


class SftConfig(Config):
    data: SftDataConfig = SftDataConfig()
    trainer: SftTrainerConfig = SftTrainerConfig()


SPELLINGS = {
    "model": "A.model",
    "model.partial_pretrain": "A.model.path",
    "model.strategy": "A.actor.strategy",
    "{model.fsdp_config,engine}": "A.actor.fsdp_config",
    "model.fsdp_config.cpu_offload": "A.actor.fsdp_config.offload_policy",
    "model.fsdp_config.offload_params": "A.actor.fsdp_config.param_offload",
    "model.freeze_vision_tower": "A.actor.freeze_vision_tower",
    "optim": "A.actor.optim",
    "optim.warmup_steps_ratio": "A.actor.optim.lr_warmup_steps_ratio",
    "optim.lr_scheduler": "A.actor.optim.lr_scheduler_type",
    "{checkpoint,trainer.checkpoint}": "A.actor.checkpoint",
    "use_remove_padding": "A.model.use_remove_padding",
    "ulysses_sequence_parallel_size": "A.actor.ulysses_sequence_parallel_size",
    "data.micro_batch_size_per_gpu": "A.actor.ppo_micro_batch_size_per_gpu",
    "data.micro_batch_size": "A.actor.ppo_micro_batch_size",
    "data.use_dynamic_bsz": "A.actor.use_dynamic_bsz",
    "data.max_token_len_per_gpu": "A.actor.ppo_max_token_len_per_gpu",
    "data.chat_template": "A.model.custom_chat_template",
    **{f"data.multiturn.{name}": f"data.{name}" for name in ("messages_key", "tools_key", "enable_thinking_key")},
    "trainer.seed": "data.seed",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
}

RULES = (
    Rule("data.{pad_mode,balance_dp_token,num_workers}", "rows are tokenised once, packed and balanced"),
    Rule("data.ignore_input_ids_mismatch", "a chat is always rendered whole"),
    Rule(
        "{algorithm,critic,distillation.enabled,reward,A.rollout,A.ref,"
        "A.actor.{router_replay,ppo_mini_batch_size,ppo_epochs,shuffle,loss_agg_mode,"
        "loss_scale_factor,policy_loss,clip_ratio,clip_ratio_low,clip_ratio_high,clip_ratio_c,tau_pos,tau_neg,"
        "entropy_coeff,use_kl_loss,kl_loss_coef,kl_loss_type,calculate_sum_pi_squared},data.{max_prompt_length,"
        "max_response_length,gen_batch_size,plain_prompts,answer_key,reward_fn_key},trainer.{critic_warmup,"
        "log_val_generations,rollout_data_dir,validation_data_dir,max_critic_ckpt_to_keep}}",
        "it belongs to reinforcement learning; use `python -m trainer.main_ppo`",
        (),
    ),
)

DEFAULTS = {
    "data.train_batch_size": 256,
    "data.val_files": None,
    "optim.lr": 1e-5,
    "checkpoint.save_contents": ["model", "optimizer", "extra", "hf_model"],
    "trainer.total_epochs": 4,
    "trainer.val_before_train": False,
    "trainer.project_name": "sft",
}
# Of verl's older trainer, which `model.partial_pretrain` gives away.
OLD_DEFAULTS = {"optim.betas": [0.9, 0.95], "optim.lr_warmup_steps_ratio": 0.1, "optim.lr_scheduler": "cosine"}


SFT = Dialect(SftConfig, verl_keys.SPELLINGS | SPELLINGS, (*verl_keys.WITHOUT_EFFECT, *verl_keys.REFUSED, *RULES))


def load_sft_config(settings: Mapping[str, Any]) -> SftConfig:
    given = dict(flatten(settings))
    if given.get("optim") in ("fsdp", "megatron"):  # this and `engine` choose a group of verl's defaults
        del given["optim"]
    engine = given.pop("engine", "fsdp")
    if engine == "megatron":
        given = {_as_megatron_key(key): value for key, value in given.items()} | {"model_engine": "megatron"}
    elif engine != "fsdp":
        raise InputError(f"engine={engine}: training always uses FSDP2, and only Megatron's layout is mapped onto it.")
    names = {key.lstrip("+"): key for key in given}
    defaults: dict[str, Any] = dict(DEFAULTS)
    if "model.partial_pretrain" in names:
        defaults |= OLD_DEFAULTS
    if "data.multiturn.enable" in names:
        multiturn = given.pop(names["data.multiturn.enable"])
        defaults["data.layout"] = "chats" if multiturn else "pairs"
    elif names.keys() & {"data.prompt_key", "data.response_key"}:
        defaults["data.layout"] = "pairs"
    defaults = {key: value for key, value in defaults.items() if key not in names}
    return _as_policy_gradient(load_config(defaults | given, SFT))


def _as_megatron_key(key: str) -> str:
    return re.sub(r"^(\+*)engine\.", r"\1actor_rollout_ref.actor.megatron.", key)


def _as_policy_gradient(config: Config) -> SftConfig:
    """The negative log-likelihood is the plain policy gradient loss with an advantage of 1, in one update per step."""
    loss = config.actor.policy_loss.model_copy(update={"loss_mode": "gpg"})
    actor = config.actor.model_copy(update={"policy_loss": loss, "ppo_mini_batch_size": config.data.train_batch_size})
    roles = config.actor_rollout_ref.model_copy(update={"actor": actor})
    critic = config.critic.model_copy(update={"enable": False})
    return cast(SftConfig, config.model_copy(update={"actor_rollout_ref": roles, "critic": critic}))
