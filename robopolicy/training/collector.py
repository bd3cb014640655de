"""The collector: the one definition of a transition, for simulated episodes and recorded ones."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from robopolicy.arrays import Floats, Ints
from robopolicy.contracts import Observation, Task, all_ids
from robopolicy.evaluation.rollouts import Player
from robopolicy.reflex import Reflex, reflex_of
from robopolicy.rl.method import Method
from robopolicy.rl.transitions import Memo, Transitions
from robopolicy.seeds import Purpose, episode_seeds
from robopolicy.training.glances import Glances

_FEWEST_SUCCESSES = 3  # from which to tell how long one takes
_WITHIN = ("actions", "rewards", "states", "sim_states", "steps")


class Collector:
    def __init__(
        self, task: Task, method: Method, seed: int, episodes: int = 0, env_steps: int = 0, look_every: int = 1
    ) -> None:
        """`episodes` and `env_steps` are the counts so far, for a resumed run. For `look_every`, see `Glances`."""
        self.episodes, self.env_steps = episodes + -episodes % method.group, env_steps
        self.diverged = 0  # episodes, since it was made
        self.recent_successes: deque[bool] = deque(maxlen=500)
        self._method, self._seed = method, seed
        self._player, self._ids = Player(task, method.observer), all_ids(task.num_envs)
        self._perceive = Glances(method.policy, look_every, method.word_count) if look_every > 1 else method.perceive
        self._lengths, self._numbers = np.zeros((2, task.num_envs), np.int64)
        self._successful_lengths: deque[int] = deque(maxlen=100)
        self._start(self._ids)
        self.replan()

    def replan(self) -> None:
        """Decide anew what is played next."""
        self._state, self._chunks, self.memo = self._decide(self.observation())

    def play_round(self, wait: Callable[[], object] = lambda: None) -> Transitions:
        """Execute one chunk in every environment, then restart those whose episode ended.

        The method is not used until `wait` has returned, so it may learn in another thread meanwhile.
        """
        method, count, numbers = self._method, len(self._ids), self._numbers.copy()
        policy, gamma, (chunks, reflex) = method.policy, method.config.gamma, self._due()
        played = self._player.play(self._ids, chunks, reflex, method.feels)
        self.env_steps += int(played.steps.sum())
        self.diverged += int(played.diverged.sum())
        self._lengths += played.steps
        self._successful_lengths.extend(self._lengths[played.success])
        over = played.ended | (self._lengths > self._longest())
        self.recent_successes.extend(played.success[over])

        # One batch holds every next observation, which is the true last one where an episode ended, and after those
        # the first observations of the episodes that replace them.
        ended = self._ids[over]
        following = Observation.join([self.observation(), self._start(ended)]) if len(ended) else self.observation()
        wait()
        state, decided, memo = self._decide(following)
        plan = {"plan": policy.normalizer.to_unit(policy.tensor(chunks), self._state)} if method.keeps_plans else {}
        transitions = Transitions(
            memo=self.memo | plan,
            action=policy.normalizer.to_unit(policy.tensor(played.actions), self._state),
            reward=policy.tensor(played.rewards @ gamma ** np.arange(played.rewards.shape[1])),
            discount=policy.tensor(gamma**played.steps * ~played.terminated),
            ended=policy.tensor(over).bool(),
            next_memo={name: value[:count] for name, value in memo.items()},
            episode=torch.as_tensor(numbers, device=policy.device),
            within={name: policy.tensor(getattr(played, name)) for name in _WITHIN if method.feels},
        )
        rows = self._ids.copy()
        rows[ended] = count + np.arange(len(ended))
        self._state, self._chunks = state[rows], decided[rows]
        self.memo = {name: value[rows] for name, value in memo.items()}
        return method.digest(transitions)

    def observation(self) -> Observation:
        """What every environment sees now."""
        return self._player.observation(self._ids)

    def _due(self) -> tuple[Floats, Reflex | None]:
        return self._chunks.cpu().numpy(), self._reflex

    def _seeds(self, numbers: Ints) -> Ints:
        return episode_seeds(Purpose.TRAIN, self._seed, 1) + numbers // self._method.group

    def _longest(self) -> float:
        """Cutting an episode short is a time-out like any other, so it biases no value."""
        patience, lengths = self._method.config.patience, self._successful_lengths
        return patience * float(np.median(lengths)) if patience and len(lengths) >= _FEWEST_SUCCESSES else np.inf

    def _start(self, ids: Ints) -> Observation:
        self._lengths[ids], self._numbers[ids] = 0, self.episodes + np.arange(len(ids))
        self._player.start(ids, self._seeds(self._numbers[ids]))
        self.episodes += len(ids)
        return self._player.observation(ids)

    @torch.no_grad()
    def _decide(self, observation: Observation) -> tuple[Tensor, Tensor, Memo]:
        encoded, self._reflex = self._perceive(observation), reflex_of(self._method.policy)
        return encoded["state"], *self._method.act(observation, encoded)
