"""The rules of the `distillation` settings."""

from collections import Counter
from collections.abc import Iterator

from verl_like.config.distillation import STOCK_TEACHER, DistillationConfig, DistillationLossConfig
from verl_like.config.schema import Config

TEACHERS = "distillation.teacher_models"
LOSS = "distillation.distillation_loss"
ACTOR = "actor_rollout_ref.actor"
OWN_POOL = "teachers are sharded over the trainer's ranks, and have no pool or engines of their own"


def distillation_problems(config: Config) -> Iterator[str]:
    if config.distillation.enabled:
        yield from _teacher_problems(config)
        yield from _loss_problems(config)


def distillation_warnings(config: Config) -> Iterator[str]:
    settings = config.distillation
    if not settings.enabled:
        return
    loss = settings.distillation_loss
    without_effect = {
        OWN_POOL: _keys_of_engines(settings),
        "alone, this entry teaches every row": _key_of_a_lone_stock_teacher(settings),
        f"loss_mode={loss.loss_mode} does not read it": _keys_of_top_k(loss),
        "use_policy_gradient is false": _keys_of_the_policy_gradient(loss),
        "with use_task_rewards=false, distillation is the whole loss": _keys_of_the_task(config),
    }
    for reason, keys in without_effect.items():
        if keys:
            yield f"No effect: {', '.join(keys)} ({reason})."
    if loss.use_policy_gradient and loss.loss_mode == "forward_kl_topk":
        yield (
            f"{LOSS}.loss_mode=forward_kl_topk does not depend on the sampled token, so its policy gradient is "
            "only noise. Set use_policy_gradient=false."
        )


def _teacher_problems(config: Config) -> Iterator[str]:
    settings = config.distillation
    teachers = settings.teachers
    if not teachers:
        yield f"distillation.enabled=true needs {TEACHERS}.{STOCK_TEACHER}.model_path."
    for name, teacher in teachers.items():
        if not teacher.model_path and not teacher.prompt_key:
            yield (
                f"{TEACHERS}.{name} needs a model_path; or a prompt_key, for the actor itself to teach with a "
                "privileged prompt."
            )
        if teacher.prompt_key and config.rollout.agent.has_own_loops:
            yield (
                f"{TEACHERS}.{name}.prompt_key replaces the row's prompt, but your own agents, environments and loops "
                "build prompts of their own. Remove the key, or use the built-in tool loop."
            )
        if len(teachers) > 1 and not teacher.key:
            yield (
                f"{TEACHERS}.{name}.key is not set. Each of several teachers needs the value that its rows have in "
                f"the column {settings.teacher_key!r} (distillation.teacher_key)."
            )
    owners = Counter(key for teacher in teachers.values() for key in set(teacher.key))
    for key, count in owners.items():
        if count > 1:
            yield f"{count} entries of {TEACHERS} have the key {key!r}. A row can have only one teacher."


def _loss_problems(config: Config) -> Iterator[str]:
    loss = config.distillation.distillation_loss
    mode = f"{LOSS}.loss_mode={loss.loss_mode}"
    if loss.loss_mode in ("kl", "k1") and not loss.use_policy_gradient:
        yield f"{mode} needs use_policy_gradient=true: its own gradient does not depend on the teacher."
    if loss.loss_mode in ("forward_kl", "reverse_kl") and loss.use_policy_gradient:
        yield f"{mode} has an exact gradient, and does not depend on the sampled token. Set use_policy_gradient=false."
    if loss.use_policy_gradient and config.algorithm.rollout_correction.reinforces:
        yield (
            f"{LOSS}.use_policy_gradient=true uses PPO's ratio, which the weights of "
            "algorithm.rollout_correction.loss_type=reinforce would count twice. Use loss_type=ppo_clip."
        )


def _keys_of_engines(settings: DistillationConfig) -> list[str]:
    keys = []
    for name, teacher in settings.teacher_models.items():
        if teacher.num_replicas is not None:
            keys.append(f"{TEACHERS}.{name}.num_replicas")
        keys += [f"{TEACHERS}.{name}.inference.{key}" for key in teacher.inference]
    return keys


def _key_of_a_lone_stock_teacher(settings: DistillationConfig) -> list[str]:
    teachers = settings.teachers
    if list(teachers) == [STOCK_TEACHER] and teachers[STOCK_TEACHER].key:
        return [f"{TEACHERS}.{STOCK_TEACHER}.key"]
    return []


def _keys_of_top_k(loss: DistillationLossConfig) -> list[str]:
    return [] if loss.loss_mode == "forward_kl_topk" else _changed(loss, "topk", "log_prob_min_clamp")


def _keys_of_the_policy_gradient(loss: DistillationLossConfig) -> list[str]:
    return [] if loss.use_policy_gradient else _changed(loss, "clip_ratio", "clip_ratio_low", "clip_ratio_high")


def _keys_of_the_task(config: Config) -> list[str]:
    loss = config.distillation.distillation_loss
    if loss.use_task_rewards:
        return []
    is_set = {
        f"{ACTOR}.entropy_coeff": config.actor.entropy_coeff,
        f"{ACTOR}.use_kl_loss": config.actor.use_kl_loss,
        f"{ACTOR}.policy_loss.loss_mode": config.actor.policy_loss.loss_mode != "vanilla",
        "algorithm.adv_estimator": config.algorithm.adv_estimator != "gae",
        "algorithm.use_kl_in_reward": config.algorithm.use_kl_in_reward,
        "critic.enable": config.critic.enable,
    }
    return _changed(loss, "distillation_loss_coef") + [key for key, value in is_set.items() if value]


def _changed(loss: DistillationLossConfig, *names: str) -> list[str]:
    defaults = DistillationLossConfig()
    return [f"{LOSS}.{name}" for name in names if getattr(loss, name) != getattr(defaults, name)]
