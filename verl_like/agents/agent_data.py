"""The state of an episode of the built-in tool loop."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from verl_like.agents.formats.base import FunctionCall
from verl_like.agents.reply_images import ReplyImage
from verl_like.images import EncodedImage


@dataclass
class AgentData:
    """A tool's `execute` gets this as `agent_data`. The names are verl's. Only `extra_fields` is a tool's to change."""

    messages: list[dict[str, Any]]  # the row's, and the turns so far
    tools_kwargs: dict[str, Any]
    interaction_kwargs: dict[str, Any]
    prompt_ids: list[int]  # the prompt, and all tokens so far
    encoded_images: tuple[EncodedImage, ...] = ()
    reply_images: list[ReplyImage] = field(default_factory=list)
    video_data: None = None
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    response_ids: list[int] = field(default_factory=list)  # of the last turn
    response_mask: list[int] = field(default_factory=list)  # of all tokens after the prompt
    response_logprobs: list[float] = field(default_factory=list)
    tool_calls: list[FunctionCall] = field(default_factory=list)  # of the last turn
    tool_rewards: list[float] = field(default_factory=list)
    turn_scores: list[float] = field(default_factory=list)
    user_turns: int = 0
    assistant_turns: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    extra_fields: dict[str, Any] = field(default_factory=dict)  # they join `extra_info` for the reward function

    @property
    def image_data(self) -> list[Any] | None:
        """The row's images and those of the replies so far, as PIL's."""
        images = [*self.encoded_images, *(image.encoded for image in self.reply_images)]
        return [image.open() for image in images] or None
