"""Settings from users' own YAML files, as Hydra composes them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_like.config.interpolation import HYDRA_DEFAULTS
from verl_like.config.keys import Dialect, covers
from verl_like.config.tree import fields, flatten
from verl_like.errors import InputError

BASES = Path(__file__).with_name("configs")
# The roots that verl's users inherit. Our defaults take their place.
ROOTS = ("ppo_trainer", "sft_trainer", "sft_trainer_engine", "fully_async_ppo_trainer", "one_step_off_ppo_trainer")
MEGATRON_ROOT = "ppo_megatron_trainer"
# Of a file's `hydra` section. The rest concerns Hydra's own logs and plug-ins.
HYDRA_KEYS = (
    "hydra.mode", "hydra.run.dir", "hydra.sweep", "hydra.job.name", "hydra.job.env_set", "hydra.sweeper.params",
    "hydra.runtime.choices",
)  # fmt: skip


@dataclass(frozen=True)
class ConfigFiles:
    """What `--config-path`, `--config-dir` and `--config-name` say."""

    folders: tuple[Path, ...]
    name: str

    def group_options(self, group: str) -> list[str]:
        """The files of a config group: a folder of alternatives, of which `GROUP=NAME` chooses one."""
        name = group.partition("@")[0]
        return sorted({path.stem for folder in self._searched() for path in (folder / name).glob("*.yaml")})

    def read(self, group_choices: Sequence[str], dialect: Dialect) -> dict[str, Any]:
        """Any key may be the user's own. A base that we ship is taken if there is no file of that name."""
        try:
            tree = self._composed(group_choices)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
            reason = " ".join(str(error).split("Config search path")[0].split())
            raise InputError(f"{self._file() or self.name} cannot be read: {reason}") from None
        settings = [(key, value) for key, value in flatten(tree) if _counts(key, value, dialect)]
        # A dump holds a key in two spellings, of which the user changed one. That one goes last, and wins.
        settings.sort(key=lambda setting: not _is_default(setting[0], setting[1], dialect))
        return {f"+{key}": value for key, value in settings}

    def _file(self) -> Path | None:
        for folder in self.folders:
            path = (folder / Path(self.name).expanduser()).resolve()
            for name in (path.name, f"{path.name}.yaml", f"{path.name}.yml"):
                if name.endswith((".yaml", ".yml")) and path.with_name(name).is_file():
                    return path.with_name(name)
        return None

    def _searched(self) -> list[Path]:
        file = self._file()
        folders = [file.parent, *self.folders] if file else list(self.folders)
        return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]

    def _composed(self, group_choices: Sequence[str]) -> Any:
        bases: dict[str, Any] = {root: {} for root in ROOTS}
        bases[MEGATRON_ROOT] = {"model_engine": "megatron"}
        bases |= {base.stem: yaml.safe_load(base.read_text()) for base in BASES.glob("*.yaml")}
        file = self._file()
        primary = (file.name if file else Path(self.name).name).removesuffix(".yaml")
        if file is None and primary not in bases:
            missing = self.folders[0] / Path(self.name).expanduser()
            raise InputError(f"--config-name: there is no {missing}{'' if missing.suffix else '.yaml'}.")
        if file and file.suffix == ".yml":  # Hydra itself opens only .yaml
            bases[primary] = OmegaConf.load(file)
        for name, node in bases.items():
            ConfigStore.instance().store(name, node)
        first, *others = self._searched() or [BASES]
        overrides = list(group_choices)
        if others:
            overrides.insert(0, f"hydra.searchpath={[f'file://{folder}' for folder in others]}")
        with warnings.catch_warnings(), initialize_config_dir(config_dir=str(first), version_base=None):
            warnings.simplefilter("ignore")  # of search paths that lead into verl's package
            return OmegaConf.to_container(compose(primary, overrides, return_hydra_config=True), enum_to_str=True)


def _counts(key: str, value: Any, dialect: Dialect) -> bool:
    if value == "???" or "_target_" in key:
        return False
    if covers("hydra", key):
        is_read = any(covers(prefix, key) for prefix in HYDRA_KEYS) and "/" not in key
        return is_read and value not in (None, "app", HYDRA_DEFAULTS.get(key))  # "app" is the name that compose gives
    if value is None:  # this leaves a setting at its default, but other values may refer to a null of the user's own
        name = dialect.canonical(key)
        return name.partition(".")[0] not in dialect.schema.model_fields and not dialect.rule_for(name)
    return True


def _is_default(key: str, value: Any, dialect: Dialect) -> bool:
    field = fields(dialect.schema).get(dialect.canonical(key))
    if field is None:
        return False
    return field.default in (value, (value,)) or (field.default is None and value == 1)
