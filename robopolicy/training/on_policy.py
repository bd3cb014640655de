"""The on-policy loop: play a few rounds, update once on exactly those, and forget them."""

import torch
from torch import Tensor

from robopolicy.policy.method import Method, OnPolicy, Transitions
from robopolicy.training.collector import Collector


class OnPolicyLoop:
    def __init__(self, method: Method, settings: OnPolicy, saved: dict[str, Tensor]) -> None:
        self._method, self._settings = method, settings

    def iterate(self, collector: Collector, progress: float) -> dict[str, float]:
        rounds = [collector.play_round().flat() for _ in range(self._settings.rounds)]
        batch = {name: torch.stack([round_[name] for round_ in rounds]) for name in rounds[0]}
        return self._method.update(Transitions.from_flat(batch), progress)

    def state(self) -> dict[str, Tensor]:
        return {}
