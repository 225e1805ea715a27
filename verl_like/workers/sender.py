"""The trainer's end of the way to engines in other pools."""

import torch

from verl_like.dispatch import worker_method
from verl_like.models.weights import whole_weights
from verl_like.rollout.transfer import Channel, ChannelSpec, TransferFailed
from verl_like.workers.base import Worker


class WeightSender(Worker):
    _channel: Channel | None = None

    @worker_method()
    def send(self, spec: ChannelSpec, dtype: str) -> str | None:
        """All ranks gather each of the actor's tensors, and the first sends it on. Returns any failure."""
        actor = self.rank.roles["actor"]
        self.rank.make_room(actor)
        actor.model.restore()
        weights = iter(whole_weights(actor.model.model, getattr(torch, dtype), self.rank))
        failure = None
        if self.rank.index == 0:
            try:
                if self._channel is None or self._channel.spec != spec:
                    self._channel = Channel(spec, 0, self.rank.device)
                self._channel.send(weights)
            except TransferFailed as error:
                self._channel = None  # closing its connections also frees the other members
                failure = str(error)
        for _ in weights:  # every rank joins every gather
            pass
        return failure
