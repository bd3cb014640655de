"""Spares RL most passes of a frozen backbone, which otherwise cost twenty times all the rest of a step."""

import numpy as np
import torch

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.stages import Tensors, run_stages


class Glances:
    """Perceives as the policy does, but keeps what its backbone made of an episode for `every` chunks.

    That suits a policy whose backbone says what to do while a CNN beside it sees where things are now. Only training
    episodes are played so. Checks and the final test run the policy as it is.
    """

    def __init__(self, policy: SteerablePolicy, every: int, word_count: int | None = None) -> None:
        self._policy, self._steps = policy, every * policy.timing.execute
        self._kept: dict[int, tuple[int, torch.Tensor]] = {}  # by episode: the step of its last look, and the result
        self._word_count = word_count or 0

    def __call__(self, observation: Observation) -> Tensors:
        policy = self._policy
        assert observation.episode is not None and observation.step is not None
        prepared = observation.prepared_for(policy.spec, policy.timing)
        if (longest := policy.word_count(prepared.instruction)) > self._word_count:
            self._word_count, self._kept = longest, {}  # All that is kept must have one shape.
        tensors = policy.inputs(prepared, self._word_count)
        episodes, steps = observation.episode.tolist(), observation.step.tolist()
        ages = [step - self._kept.get(episode, (-np.inf,))[0] for episode, step in zip(episodes, steps, strict=True)]
        if due := [row for row, age in enumerate(ages) if not 0 <= age < self._steps]:
            looked = run_stages(policy.looking_stages(), {name: rows[due] for name, rows in tensors.items()})["looked"]
            self._kept |= {episodes[row]: (steps[row], result) for row, result in zip(due, looked, strict=True)}
        self._kept = {episode: self._kept[episode] for episode in episodes}
        tensors["looked"] = torch.stack([self._kept[episode][1] for episode in episodes])
        return tensors | policy.encode(tensors)
