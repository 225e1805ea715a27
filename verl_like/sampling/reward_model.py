"""A sequence classifier as the reward."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.config.roles import ModelConfig
from verl_like.controller.roles import RewardModelGroup
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.models.admission import admitted_shape
from verl_like.models.source import ModelSource
from verl_like.sampling.samples import Sample, common_start, groups_of

KEY = "reward.reward_model"
CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")


def source_of(config: Config) -> ModelSource:
    settings = config.reward.reward_model
    model = ModelConfig(path=settings.model_path, trust_remote_code=settings.trust_remote_code)
    return ModelSource.of(model, "reward_model.model")


def is_classifier(source: ModelSource) -> bool:
    """Any other reward model is a judge."""
    return any(name.endswith(CLASSIFIERS) for name in source.config().architectures or ())


class RewardModel:
    """Checked without its weights."""

    def __init__(self, config: Config, policy_tokenizer: Tokenizer) -> None:
        settings = config.reward.reward_model
        self.source = replace(source_of(config), values=True)
        model_config = self.source.config()
        if model_config.num_labels != 1:
            raise InputError(
                f"{KEY}.model_path must be a classifier with one label, and has {model_config.num_labels}."
            )
        self._tokenizer: Tokenizer | None = None  # without one of its own, it reads the actor's ids
        if settings.input_tokenizer:
            self._tokenizer = Tokenizer(self.source.folder(), settings.trust_remote_code)
        self.shape = admitted_shape(config, self.source, (self._tokenizer or policy_tokenizer).vocabulary)
        if self._tokenizer is None and self.shape.logits < policy_tokenizer.vocabulary:
            raise InputError(f"{KEY}.input_tokenizer=null needs a model with the actor's tokenizer.")
        if self._tokenizer and not self._tokenizer.backend.chat_template:
            raise InputError(
                f"{KEY}.model_path has no chat template. With the actor's tokenizer, set input_tokenizer=null."
            )
        self._limit = settings.max_length or getattr(model_config, "max_position_embeddings", 2**31)
        self._skip_special_tokens = config.reward.skip_special_tokens

    def scores(self, group: RewardModelGroup, samples: Sequence[Sample]) -> list[float]:
        """A value is read one position before its token, so one more token stands for the end of each chat."""
        prompts: list[np.ndarray] = []
        prompt_of_response = []
        responses = []
        for chats in self._sharing_a_start(samples):
            prompt = common_start(chats)
            for chat in chats:
                prompt_of_response.append(len(prompts))
                responses.append(np.append(chat[len(prompt) :], 0))
            prompts.append(prompt)
        batch = Batch.from_lists(prompts, prompt_of_response, responses)
        ends = batch.offsets[1:] - 1
        only_ends = torch.zeros_like(batch.mask)
        only_ends[ends] = True
        values = group.values(batch.with_tokens(mask=only_ends)).tokens["values"]
        return values[ends].tolist()

    def _sharing_a_start(self, samples: Sequence[Sample]) -> Iterator[list[np.ndarray]]:
        """The chats of each group together, unless cutting their starts has left them nothing in common."""
        for members in groups_of(samples):
            chats = [self._ids(sample)[-self._limit :] for sample in members]
            if len(common_start(chats)):
                yield chats
            else:
                for chat in chats:
                    yield [chat]

    def _ids(self, sample: Sample) -> np.ndarray:
        tokenizer = self._tokenizer
        if tokenizer is None:
            return np.concatenate([sample.prompt_ids, sample.completion.token_ids])
        response = sample.attempt.solution_str
        if self._skip_special_tokens:  # any that is left was spelt out, by the model or in a reply
            response = _special_tokens_as_text(response, tokenizer)
        content = sample.prompt.content
        chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
        with sample.prompt.record.blamed():
            text = tokenizer.render([*chat, {"role": "assistant", "content": response}], False)
        return np.array(tokenizer.encode([text], [True])[0])


def _special_tokens_as_text(text: str, tokenizer: Tokenizer) -> str:
    """Tags such as `</think>`, which a response may rightly hold, stay tokens."""
    for token in tokenizer.backend.added_tokens_decoder.values():
        if token.special and token.content in text:
            text = text.replace(token.content, tokenizer.as_text(token.content))
    return text
