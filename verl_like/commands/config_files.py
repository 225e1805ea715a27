"""Settings from users' own YAML files, as Hydra composes them."""

import warnings
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config.keys import Dialect
from verl_like.config.load import fields, flatten
from verl_like.errors import InputError

BASES = Path(__file__).with_name("configs")
# The roots that verl's users inherit. Our defaults take their place.
ROOTS = ("ppo_trainer", "sft_trainer", "sft_trainer_engine")


def read_config_file(folder: str | None, name: str, dialect: Dialect) -> dict[str, Any]:
    """Any key may be the user's own. A base that we ship is taken if `folder` has no file of that name."""
    path = Path(folder or ".", name).expanduser().resolve()
    stem = path.name.removesuffix(".yaml")
    if "megatron" in stem:
        raise InputError(f"--config-name={name}: Megatron is not supported; remove the option to train with FSDP2.")
    bases: dict[str, Any] = {root: {} for root in ROOTS}
    bases |= {base.stem: yaml.safe_load(base.read_text()) for base in BASES.glob("*.yaml")}
    if not path.with_name(f"{stem}.yaml").is_file() and stem not in bases:
        raise InputError(f"--config-name: there is no {path.with_name(stem)}.yaml.")
    for base, node in bases.items():
        ConfigStore.instance().store(base, node)
    searched = path.parent if path.parent.is_dir() else BASES
    try:
        with warnings.catch_warnings(), initialize_config_dir(config_dir=str(searched), version_base=None):
            warnings.simplefilter("ignore")  # of search paths that lead into verl's package
            tree: Any = OmegaConf.to_container(compose(stem))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        reason = " ".join(str(error).split("Config search path")[0].split())
        if "megatron" in reason:
            reason += ". Megatron is not supported"
        raise InputError(f"{path.with_name(stem)}.yaml cannot be read: {reason}") from None

    def is_default(setting: tuple[str, Any]) -> bool:
        field = fields(dialect.schema).get(dialect.canonical(setting[0]))
        if field is None:
            return False
        return field.default in (setting[1], (setting[1],)) or (field.default is None and setting[1] == 1)

    # A dump holds a key in two spellings, of which the user changed one. That one goes last, and wins.
    given = [(key, value) for key, value in flatten(tree) if value not in (None, "???") and "_target_" not in key]
    return {f"+{key}": value for key, value in sorted(given, key=is_default, reverse=True)}
