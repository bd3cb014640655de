"""The off-policy loop: play a round into replay, then update on batches drawn from all of it."""

import math

import torch
from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.method import Method, OffPolicy, Transitions, with_prefix
from robopolicy.training.collector import Collector
from robopolicy.training.replay import Replay

_WARM_UP_BATCHES = 4  # of transitions, before the first update


class OffPolicyLoop:
    def __init__(self, method: Method, settings: OffPolicy, saved: dict[str, Tensor]) -> None:
        self._method, self._settings = method, settings
        self._replay = Replay(settings.replay_size)
        self._recent = Replay(settings.recent_size)  # Not saved: it refills within seconds of a resume.
        if saved:
            self._replay.add({name: value.to(method.policy.device) for name, value in saved.items()})

    def iterate(self, collector: Collector, progress: float) -> dict[str, float]:
        settings, transitions = self._settings, collector.play_round()
        self._replay.add(transitions.flat())
        metrics: dict[str, float] = {}
        if settings.recent_size:
            self._remember(collector.observation())
            metrics |= self._method.study(self._recall, progress)
        if len(self._replay) >= min(_WARM_UP_BATCHES * settings.batch_size, settings.replay_size):
            for _ in range(math.ceil(settings.updates_per_chunk * len(transitions.reward))):
                metrics |= self._method.update(
                    Transitions.from_flat(self._replay.sample(settings.batch_size)), progress
                )
        return metrics

    def state(self) -> dict[str, Tensor]:
        return self._replay.contents()

    def _remember(self, seen: Observation) -> None:
        images = {f"images.{camera}": pixels for camera, pixels in seen.images.items()}
        arrays = {"state": seen.state, "sim_state": seen.sim_state, **images}
        self._recent.add({name: torch.as_tensor(values) for name, values in arrays.items()})

    def _recall(self, count: int) -> Observation:
        rows = self._recent.sample(count)
        images = {camera: pixels.numpy() for camera, pixels in with_prefix(rows, "images.").items()}
        return Observation(rows["state"].numpy(), images, rows["sim_state"].numpy())
