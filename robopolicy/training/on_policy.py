"""The on-policy loop: play some rounds, then pass over them a few times. A resume has nothing of it to restore."""

import torch

from robopolicy.policy.stages import Tensors
from robopolicy.rl.on_policy import OnPolicyMethod
from robopolicy.rl.transitions import Transitions, joined, rows_of
from robopolicy.training.collector import Collector
from robopolicy.training.loop import Loop
from robopolicy.training.replay import Experience

_RECORDED = 200_000  # transitions


class OnPolicyLoop(Loop):
    _method: OnPolicyMethod

    def __init__(self, method: OnPolicyMethod) -> None:
        super().__init__(method, Experience(_RECORDED, returns=True))
        self._waiting: list[Tensors] = []
        self._rounds = 0

    def iterate(self, collector: Collector | None) -> Tensors:
        assert collector is not None
        transitions, results = self._play(collector)
        self._waiting.append(transitions.flat())
        self._rounds += 1
        if self._rounds % self._method.config.rounds == 0:
            with self._autocast():
                results |= self._learn()
                collector.replan()
        return results

    def _learn(self) -> Tensors:
        method, config, played = self._method, self._method.config, joined(self._waiting)
        rounds = Transitions.from_flat(played)
        with torch.no_grad():
            rows = rounds.memo | method.appraise(rounds)
        self._waiting = [rows_of(played, ~rows["ready"])]
        telling = torch.nonzero(rows["ready"] & ((rows["advantage"] != 0) | ("return" in rows)))[:, 0]
        clones = config.cloning and len(self.recorded)
        results: Tensors = {}
        for _ in range(config.epochs if len(telling) else 0):
            for batch in telling[torch.randperm(len(telling))].tensor_split(max(1, len(telling) // config.batch_size)):
                recorded = Transitions.from_flat(self.recorded.sample(len(batch))) if clones else None
                close = bool(results.get("divergence", 0) <= config.kl_limit)
                results |= method.update(rows_of(rows, batch), recorded, close)
        return results
