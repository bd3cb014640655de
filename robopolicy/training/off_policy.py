"""The off-policy loop: while a round is played into replay, update on batches drawn from the rounds before."""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from robopolicy.bundle import graph_inputs
from robopolicy.policy.compute import autocast
from robopolicy.policy.method import Memo, Method, OffPolicy, Transitions
from robopolicy.training.collector import Collector
from robopolicy.training.replay import Replay

_WARM_UP_BATCHES = 4  # of transitions, before the first update


class OffPolicyLoop:
    def __init__(self, method: Method, settings: OffPolicy, saved: dict[str, Tensor]) -> None:
        self._method, self._settings = method, settings
        self._replay = Replay(settings.replay_size)
        self._recent = Replay(settings.recent_size)  # Not saved: it refills within seconds of a resume.
        # Small networks gain nothing from many threads, and the simulator needs the rest.
        self._learner = ThreadPoolExecutor(1, initializer=_use_threads, initargs=(torch.get_num_threads() // 2 or 1,))
        if saved:
            self._replay.add({name: value.to(method.policy.device) for name, value in saved.items()})

    def iterate(self, collector: Collector, progress: float) -> dict[str, float]:
        if self._settings.recent_size:
            images = graph_inputs(collector.observation(), None)
            self._recent.add(collector.memo | {name: torch.as_tensor(values) for name, values in images.items()})
        learning = self._learner.submit(self._learn, progress)
        with self._autocast():
            self._replay.add(collector.play_round(learning.result).flat())
        return learning.result()

    def state(self) -> dict[str, Tensor]:
        return self._replay.contents()

    def _learn(self, progress: float) -> dict[str, float]:
        method, settings = self._method, self._settings
        with self._autocast():
            metrics = method.study(self._recall, progress) if settings.recent_size else {}
            if len(self._replay) >= min(_WARM_UP_BATCHES * settings.batch_size, settings.replay_size):
                for _ in range(math.ceil(settings.updates_per_chunk * method.config.num_envs)):
                    metrics |= method.update(Transitions.from_flat(self._replay.sample(settings.batch_size)), progress)
        return metrics

    def _autocast(self) -> torch.autocast:
        return autocast(self._method.policy.device, self._method.config.precision)

    def _recall(self, count: int) -> Memo:
        return {name: values.to(self._method.policy.device) for name, values in self._recent.sample(count).items()}


def _use_threads(count: int) -> None:
    """For the calling thread. Those that have used torch already keep their own count."""
    torch.get_num_threads()  # Otherwise its first use would undo the next line.
    torch.set_num_threads(count)
