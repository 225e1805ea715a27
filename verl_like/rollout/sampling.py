"""How a request's tokens are drawn, and where its response ends."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import ValidationError

from verl_like.config.replay import DEFAULT_KEPT, MOST_KEPT
from verl_like.config.rollout import RolloutConfig, SamplingConfig
from verl_like.config.sampling_keys import rule_for_parameter
from verl_like.errors import InputError
from verl_like.extras import TIED_IDS


@dataclass(frozen=True)
class Sampling:
    """The engines apply the penalty first, and then the temperature, min-p, top-k and top-p."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    ignore_eos: bool = False  # it concerns the model's own stop ids only
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    reports_routes: bool = False
    reports_kept: bool = False

    @classmethod
    def of(cls, config: SamplingConfig, ignore_eos: bool = False) -> "Sampling":
        if not (config.do_sample and config.temperature):
            config = config.model_copy(update={"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0})
        sampling = cls(
            temperature=config.temperature,
            top_k=max(config.top_k, 0),
            top_p=config.top_p,
            ignore_eos=ignore_eos,
            min_p=config.min_p or 0.0,
            repetition_penalty=config.repetition_penalty or 1.0,
            stop=config.stop or (),
            stop_token_ids=config.stop_token_ids or (),
        )
        if isinstance(config, RolloutConfig):
            return sampling._reporting(bool(config.enable_rollout_routing_replay), config.keep_sampling_mask)
        return sampling

    def _reporting(self, routes: bool, kept: bool) -> "Sampling":
        """The kept ids travel with each token, so top-k must bound their number."""
        sampling = replace(self, reports_routes=routes, reports_kept=kept)
        if not kept or not self.cuts:
            return sampling
        if self.top_k > MOST_KEPT:
            raise InputError(f"top_k={self.top_k}: with rollout.keep_sampling_mask, it can be at most {MOST_KEPT}.")
        return replace(sampling, top_k=self.top_k or DEFAULT_KEPT)

    def with_parameters(self, parameters: Mapping[str, Any]) -> "Sampling":
        """Changed by an agent loop's `sampling_params`, which have vLLM's names. Each is obeyed or refused."""
        settings = asdict(self)
        del settings["reports_routes"], settings["reports_kept"]
        for name, value in parameters.items():
            if value is None:
                continue
            if name in settings or name == "do_sample":
                settings[name] = value
            else:
                _refuse_unless_harmless(name, value)
        ignore_eos = bool(settings.pop("ignore_eos"))
        try:
            config = SamplingConfig(**settings)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise InputError(f"sampling_params has {name}={settings[name]!r}: {problem['msg']}.") from None
        return Sampling.of(config, ignore_eos)._reporting(self.reports_routes, self.reports_kept)

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1

    @property
    def cuts(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    @property
    def kept_width(self) -> int:
        """The most kept ids that the engine reports for a token. 0: it reports none."""
        return self.top_k + TIED_IDS if self.reports_kept and self.cuts else 0

    @property
    def truncates(self) -> bool:
        """Whether the engine's log-probs are higher than the trainer's, because other tokens lose probability.

        Under a penalty, that holds only for the tokens outside `repeats.repeated_tokens`.
        """
        return (self.cuts and not self.reports_kept) or self.penalises

    def describe(self, models_stop_ids: Sequence[int]) -> str:
        parts = [f"temperature {self.temperature:g}", f"top-k {self.top_k or 'off'}", f"top-p {self.top_p:g}"]
        if self.min_p:
            parts.append(f"min-p {self.min_p:g}")
        if self.kept_width:
            parts.append("renormalised in training")
        if self.penalises:
            parts.append(f"repetition penalty {self.repetition_penalty:g}")
        stop_ids = self.stop_ids(models_stop_ids)
        if self.ignore_eos and not stop_ids:
            parts.append("stop ids ignored")
        else:
            parts.append(f"stop ids {reprlib.repr(stop_ids)}")
        if self.stop:
            parts.append(f"stop strings {list(self.stop)}")
        return ", ".join(parts)

    def stop_ids(self, models_stop_ids: Sequence[int]) -> list[int]:
        """All ids that end a response."""
        if self.ignore_eos:
            return list(self.stop_token_ids)
        return [*models_stop_ids, *self.stop_token_ids]


def check_stop_ids(config: RolloutConfig, vocabulary: int) -> None:
    """An id of another model's tokenizer may lie beyond this one's, and would never end a response."""
    for key, section in (("rollout", config), ("rollout.val_kwargs", config.val_kwargs)):
        for token in section.stop_token_ids or ():
            if token >= vocabulary:
                raise InputError(
                    f"actor_rollout_ref.{key}.stop_token_ids has {token}, but the tokenizer's ids end at "
                    f"{vocabulary - 1}."
                )


def _refuse_unless_harmless(name: str, value: Any) -> None:
    if name == "n" and value == 1:
        return
    rule = rule_for_parameter(name)
    if rule is None:
        raise InputError(f"sampling_params has {name}={value!r}, which an agent loop cannot set.")
    if rule.harmless is not None and value not in rule.harmless:
        raise InputError(f"sampling_params has {name}={value!r}: {rule.reason}.")
