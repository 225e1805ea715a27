"""The settings under `data`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from verl_like.config.section import Count, Names, Section, Whole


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
    rendered_prompts: bool = False
    """The prompts are rendered already, as TinyZero's are: the text of a row's one message is used as it is."""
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
