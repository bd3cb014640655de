"""Plays a policy's chunks in real time: when to ask for the next, and how fast to go meanwhile."""

from collections import deque
from statistics import median

import numpy as np

from robopolicy.arrays import Floats
from robopolicy.contracts import Timing, all_ids
from robopolicy.executor import ActionQueue
from robopolicy.reflex import Reflex
from robopolicy_deploy.messages import Ask, Chunk

_ONE = all_ids(1)
_BLIND_SHARE = 0.25  # of a chunk: the most that may be played while the next is being planned


def pace_for(timing: Timing, delay: float) -> float:
    """Steps to play each tick, when a chunk arrives `delay` ticks after its observation."""
    return min(1.0, max(1.0, _BLIND_SHARE * timing.horizon) / delay)


class Playback:
    """A policy too slow for its chunks is played slower, so that the arm neither stalls nor acts on an old scene."""

    def __init__(self, timing: Timing, action_size: int, attempt: int, reflex: Reflex | None = None) -> None:
        self.pace, self.waited = 1.0, 0  # the latter in ticks, for the chunk that is on its way
        self._timing, self._attempt = timing, attempt
        self._queue = ActionQueue(timing, action_size, 1)
        self._queue.use(reflex)
        self._asked: Ask | None = None
        self._delays: deque[int] = deque(maxlen=3)  # The median of these ignores a single stall.
        self._now, self._recorded = 0.0, -1

    def next_action(self, state: Floats) -> Floats | None:
        """Call once a tick, before `observed`, with the newest reading. None until there is a chunk."""
        self._now = float(self._queue.step[0])
        self.waited += self._asked is not None
        if not self._queue.has_plan(_ONE)[0]:
            return None
        return self._queue.next_actions(_ONE, self.pace, state[None])[0]  # type: ignore[no-any-return]

    def observed(self) -> tuple[bool, Ask | None]:
        """Whether this tick's frame belongs in the policy's history, and the request to make from it, if one is due."""
        new_step, self._recorded = int(self._now) > self._recorded, int(self._now)
        blind = self.pace * median(self._delays or [0])
        # In time to arrive when the executed part ends, and while there is still an overlap to blend over.
        due_after = min(self._timing.execute, self._timing.horizon - blind) - blind
        if self._asked or not new_step or self._now - self._queue.planned_at[0] < due_after:
            return new_step, None
        self._asked, self.waited = Ask(self._attempt, self._now), 0
        return True, self._asked

    def expects(self, chunk: Chunk) -> bool:
        return chunk.ask == self._asked

    def submit(self, chunk: Chunk) -> None:
        self._queue.submit(_ONE, chunk.actions[None], np.array([chunk.ask.step]))
        self._delays.append(self.waited + 1)
        self.pace = pace_for(self._timing, median(self._delays))
        self._asked, self.waited, self._recorded = None, 0, min(self._recorded, int(self._queue.step[0]) - 1)
