"""A sequence classifier as the reward."""

from collections.abc import Sequence

import numpy as np
import torch

from verl_like.batch import Batch
from verl_like.config import Config
from verl_like.config.roles import ModelConfig
from verl_like.controller import WorkerGroup
from verl_like.data.tokenizer import Tokenizer
from verl_like.errors import InputError
from verl_like.models.admission import admitted_shape
from verl_like.models.source import ModelSource
from verl_like.sampling.samples import Sample, common_start, groups_of

KEY = "reward.reward_model"


class RewardModel:
    """Checked without its weights."""

    def __init__(self, config: Config, policy_tokenizer: Tokenizer) -> None:
        settings = config.reward.reward_model
        named = ModelConfig(path=settings.model_path, trust_remote_code=settings.trust_remote_code)
        self.source = ModelSource.of(named, "reward_model.model", values=True)
        described = self.source.config()
        kind = (described.architectures or [described.model_type])[0]
        if not kind.endswith(("ForSequenceClassification", "ForTokenClassification")) or described.num_labels != 1:
            raise InputError(f"{KEY}.model_path must be a classifier with one label, and is a {kind}.")
        self._tokenizer = (
            Tokenizer(self.source.folder(), settings.trust_remote_code) if settings.input_tokenizer else None
        )
        self.shape = admitted_shape(config, self.source, (self._tokenizer or policy_tokenizer).vocabulary)
        if self._tokenizer is None and self.shape.logits < policy_tokenizer.vocabulary:
            raise InputError(f"{KEY}.input_tokenizer=null needs a model with the actor's tokenizer.")
        if self._tokenizer and not self._tokenizer.backend.chat_template:
            raise InputError(
                f"{KEY}.model_path has no chat template. With the actor's tokenizer, set input_tokenizer=null."
            )
        self._limit = settings.max_length or getattr(described, "max_position_embeddings", 2**31)

    def scores(self, group: WorkerGroup, samples: Sequence[Sample]) -> list[float]:
        """A value is read one position before its token, so one more token stands for the end of each chat."""
        prompts, places, responses = [], [], []
        for members in groups_of(samples):
            chats = [self._ids(sample)[-self._limit :] for sample in members]
            shared = common_start(chats)
            for together in [chats] if len(shared) else [[chat] for chat in chats]:
                prompts.append(common_start(together))
                places += [len(prompts) - 1] * len(together)
                responses += [np.append(chat[len(prompts[-1]) :], 0) for chat in together]
        batch = Batch.from_lists(prompts, places, responses)
        ends = batch.offsets[1:] - 1
        batch = batch.with_tokens(mask=torch.zeros_like(batch.mask).index_fill_(0, ends, True))
        return group.values(batch).tokens["values"][ends].tolist()

    def _ids(self, sample: Sample) -> np.ndarray:
        if self._tokenizer is None:
            return np.concatenate([sample.prompt_ids, sample.completion.token_ids])
        content = sample.prompt.content
        chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
        with sample.prompt.record.blamed():
            text = self._tokenizer.render([*chat, {"role": "assistant", "content": sample.attempt.solution_str}], False)
        return np.array(self._tokenizer.encode([text], [True])[0])
