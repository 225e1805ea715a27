"""From `key: value` pairs, in any of verl's spellings, to a checked `Config`."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from verl_like.config.checks import check
from verl_like.config.keys import FULL_RULES, FULL_SPELLINGS, canonical, covers, rule_for
from verl_like.config.schema import Config
from verl_like.config.section import Section
from verl_like.errors import InputError

log = logging.getLogger(__name__)


def load_config(settings: Mapping[str, Any]) -> Config:
    """Check `settings`, given by dotted keys or as nested mappings. The last value of a key wins."""
    config, ignored = _parsed(settings)
    check(config)
    for reason, keys in ignored.items():
        log.info("No effect: %s (%s).", ", ".join(keys), reason)
    return config


def load_part(settings: Mapping[str, Any]) -> Config:
    """For commands that read only some sections: each key is checked, but not whether they make a whole run."""
    return _parsed(settings)[0]


def _parsed(settings: Mapping[str, Any]) -> tuple[Config, dict[str, list[str]]]:
    """Also the keys without effect, by reason."""
    working, ignored = {}, defaultdict(list)
    for key, value in _interpolate(dict(flatten(settings))).items():
        name = canonical(key)
        if _is_field(name):
            working[name] = value
        elif rule := rule_for(name):
            if rule.harmless is not None and value not in rule.harmless:
                raise InputError(f"{key}={value}: {rule.reason}.")
            ignored[rule.reason].append(key)
        else:
            raise InputError(_unknown(key))
    return _inherit(_validate(working)), ignored


@cache
def fields(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every working key, in the schema's order."""
    found = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found.update(fields(type(field.default), f"{prefix}{name}."))
        else:
            found[prefix + name] = field
    return found


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, leaf = key.split(".")
        node = tree
        for part in path:
            if not isinstance(node.get(part), dict):
                node[part] = {}
            node = node[part]
        node[leaf] = value
    return tree


def _is_field(key: str) -> bool:
    free_form = (name for name, field in fields().items() if get_origin(field.annotation) is dict)
    return key in fields() or any(covers(name, key) for name in free_form)


def _interpolate(flat: dict[str, Any]) -> dict[str, Any]:
    """Resolve `${...}` against the given values and the defaults."""
    pending = [key for key, value in flat.items() if "${" in str(value) and not key.endswith("chat_template")]
    if not pending:
        return flat
    known = dict(flatten(Config().model_dump(mode="json")))
    known |= {canonical(key): value for key, value in flat.items()}
    known |= {old: known[canonical(old)] for old in FULL_SPELLINGS if canonical(old) in known}
    known |= flat
    resolved, key = dict(flat), pending[0]
    try:
        tree = OmegaConf.create(_nest({k: v for k, v in known.items() if not k.endswith("chat_template")}))
        for key in pending:
            value = OmegaConf.select(tree, key)
            resolved[key] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        raise InputError(f"{key}={flat[key]}: {str(error).splitlines()[0]}.") from None
    return dict(flatten(resolved))


def _unknown(key: str) -> str:
    if below := [name for name in fields() if covers(canonical(key), name)]:
        return f"{key} is a group of settings; set one of them, such as {below[0]}."
    valid = [*fields(), *FULL_SPELLINGS, *FULL_RULES]
    leaf = key.rpartition(".")[2]

    def likeness(name: str) -> float:
        pairs = ((key, name), (leaf, name.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, a, b).ratio() for a, b in pairs)

    return f"{key} is not a setting. The nearest one is {max(valid, key=likeness)}."


def _validate(flat: Mapping[str, Any]) -> Config:
    # As in verl, null for a free-form group means "empty".
    given = {key: value for key, value in flat.items() if not (value is None and _is_group(key))}
    try:
        return Config.model_validate(_nest(given))
    except ValidationError as error:
        problems = {}
        for problem in error.errors():
            location = ".".join(map(str, problem["loc"]))
            key = next((key for key in flat if covers(key, location)), location)
            problems[key] = f"{key}={flat.get(key, problem['input'])}: {problem['msg'].replace('Input ', 'it ')}."
        raise InputError("\n".join(problems.values())) from None


def _is_group(key: str) -> bool:
    return key in fields() and get_origin(fields()[key].annotation) is dict


def _inherit(config: Config) -> Config:
    """Fill the unset keys whose value follows from another key."""
    flat = dict(flatten(config.model_dump()))
    actor, critic = "actor_rollout_ref.actor.", "critic."

    def default(key: str, value: Any) -> None:
        if flat[key] is None:
            flat[key] = value

    default(actor + "ppo_mini_batch_size", min(256, config.data.train_batch_size))
    default(actor + "ppo_epochs", 1)
    default(actor + "loss_agg_mode", "token-mean")
    default(actor + "loss_scale_factor", config.data.max_response_length)
    default(actor + "clip_ratio_low", config.actor.clip_ratio)
    default(actor + "clip_ratio_high", config.actor.clip_ratio)
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "loss_scale_factor", "use_dynamic_bsz"):
        default(critic + name, flat[actor + name])
    default("critic.fsdp.dtype", config.actor.fsdp_config.dtype)
    default("critic.model.path", config.actor_rollout_ref.model.path)
    default("actor_rollout_ref.ref.ulysses_sequence_parallel_size", config.actor.ulysses_sequence_parallel_size)
    for section in ("ref", "rollout"):
        default(f"actor_rollout_ref.{section}.log_prob_use_dynamic_bsz", config.actor.use_dynamic_bsz)
    validation = config.rollout.val_kwargs
    default("actor_rollout_ref.rollout.val_kwargs.temperature", float(bool(validation.do_sample)))
    default("actor_rollout_ref.rollout.val_kwargs.do_sample", bool(validation.temperature))
    return Config.model_validate(_nest(flat))
