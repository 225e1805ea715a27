"""The groups in flight, as a checkpoint holds them: one safetensors file of arrays, with the rest as JSON inside it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from verl_like.agents.episode import Call, Episode
from verl_like.data.order import Position
from verl_like.images import EncodedImage
from verl_like.rewards.outcome import plain
from verl_like.rollout.engine import Completion
from verl_like.rollout.messages import Drawn, VersionSpan

INDEX = "index"


@dataclass(frozen=True)
class StoredGroup:
    id: int
    position: Position
    start_version: int
    responses: list[Drawn | None]  # None: nothing was drawn yet, or an episode had not ended


@dataclass(frozen=True)
class StoredQueue:
    cursor: Position
    groups: list[StoredGroup]
    response_settings: list[int]

    def to_bytes(self) -> bytes:
        arrays: dict[str, np.ndarray] = {}
        groups = [
            {
                "id": group.id,
                "position": asdict(group.position),
                "start_version": group.start_version,
                "responses": [drawn and _described(drawn, arrays) for drawn in group.responses],
            }
            for group in self.groups
        ]
        index = {"cursor": asdict(self.cursor), "groups": groups, "response_settings": self.response_settings}
        return save(arrays | {INDEX: np.frombuffer(json.dumps(index).encode(), np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> "StoredQueue":
        arrays = load(content)
        index = json.loads(arrays[INDEX].tobytes())
        groups = [
            StoredGroup(
                id=group["id"],
                position=Position(**group["position"]),
                start_version=group["start_version"],
                responses=[response and _rebuilt(response, arrays) for response in group["responses"]],
            )
            for group in index["groups"]
        ]
        return cls(Position(**index["cursor"]), groups, index["response_settings"])


def _described(drawn: Drawn, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Its arrays join `arrays`, and the description has their keys."""
    return _described_fields(asdict(drawn.completion), arrays) | {"versions": drawn.versions}


def _described_fields(completion: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    earlier = [_described_fields(sequence, arrays) for sequence in completion.pop("earlier", ())]
    images = []
    for image in completion.pop("images", ()):
        images.append(str(len(arrays)))
        arrays[images[-1]] = np.frombuffer(image["source"], np.uint8)
    fields = {}
    keys = {}
    for name, value in completion.items():
        if isinstance(value, np.ndarray):
            keys[name] = str(len(arrays))
            arrays[keys[name]] = np.ascontiguousarray(value)
        else:
            fields[name] = plain(value)
    return {"fields": fields, "arrays": keys, "earlier": earlier, "images": images}


def _rebuilt(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Drawn:
    versions = tuple(VersionSpan(*span) for span in description["versions"])
    return Drawn(_rebuilt_completion(description, arrays), versions)


def _rebuilt_completion(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Completion:
    fields = description["fields"] | {name: arrays[key] for name, key in description["arrays"].items()}
    if "calls" not in fields:
        return Completion(**fields)
    fields["calls"] = [Call(**call) for call in fields["calls"]]
    if fields["broken_by"]:
        fields["broken_by"] = Call(**fields["broken_by"])
    fields["earlier"] = tuple(_rebuilt_completion(sequence, arrays) for sequence in description.get("earlier", ()))
    fields["images"] = tuple(EncodedImage(arrays[key].tobytes()) for key in description.get("images", ()))
    return Episode(**fields)
