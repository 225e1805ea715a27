"""`DataProto`: the padded batch that verl's reward manager classes read. The trainer uses it for nothing else.

Every scoring process imports this, so it loads its libraries only when a batch is made.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from verl_like.rewards.outcome import TRAJECTORY, Attempt


@dataclass
class DataProtoItem:
    batch: Any
    non_tensor_batch: dict[str, Any]
    meta_info: dict[str, Any]


@dataclass
class DataProto:
    batch: Any  # a TensorDict
    non_tensor_batch: dict[str, Any]  # NumPy arrays of objects
    meta_info: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, rows: Any) -> "DataProto | DataProtoItem":
        """A number gives one row. A slice or a list gives a smaller batch."""
        columns = {name: column[rows] for name, column in self.non_tensor_batch.items()}
        kind = DataProtoItem if isinstance(rows, Integral) else DataProto
        return kind(self.batch[rows], columns, self.meta_info)


def data_proto_of(attempts: Sequence[Attempt], pad_id: int) -> DataProto:
    """Internal. Prompts are padded on the left and responses on the right, each to the longest of these."""
    import numpy as np
    import torch
    from tensordict import TensorDict

    def padded(rows: list[list[int]], value: int, side: Literal["left", "right"]) -> Any:
        tensors = [torch.tensor(row, dtype=torch.int64) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)

    trajectories = [attempt.row[TRAJECTORY] for attempt in attempts]
    prompts = [trajectory["prompt_ids"] for trajectory in trajectories]
    responses = [trajectory["response_ids"] for trajectory in trajectories]
    in_prompt = padded([[1] * len(ids) for ids in prompts], 0, "left")
    in_response = padded([[1] * len(ids) for ids in responses], 0, "right")
    tensors = {
        "prompts": padded(prompts, pad_id, "left"),
        "responses": padded(responses, pad_id, "right"),
        "attention_mask": torch.cat([in_prompt, in_response], dim=1),
        "response_mask": padded([trajectory["response_mask"] for trajectory in trajectories], 0, "right"),
    }
    tensors["input_ids"] = torch.cat([tensors["prompts"], tensors["responses"]], dim=1)

    rows = [_columns_of(attempt) for attempt in attempts]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: np.fromiter((row.get(name) for row in rows), object) for name in names}
    return DataProto(TensorDict(tensors, batch_size=[len(attempts)]), columns)


def _columns_of(attempt: Attempt) -> dict[str, Any]:
    """The row's own, and those that verl's data always has, whatever this row calls them."""
    trajectory = attempt.row[TRAJECTORY]
    reward_model = trajectory["columns"].get("reward_model")
    return trajectory["columns"] | {
        "data_source": attempt.data_source,
        "reward_model": (reward_model if isinstance(reward_model, dict) else {})
        | {"ground_truth": attempt.ground_truth},
        "extra_info": attempt.extra_info,
        "uid": trajectory["uid"],
        "__num_turns__": attempt.extra_info.get("num_turns"),
        "tool_extra_fields": trajectory["extra_fields"],
    }
