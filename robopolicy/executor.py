"""The chunk executor: all the state that lies between a stateless policy and a control loop."""

import numpy as np

from robopolicy.arrays import Bools, Floats, Ints
from robopolicy.contracts import Observation, Timing
from robopolicy.images import resize
from robopolicy.spec import Spec

_NO_PLAN = -(2**40)  # a step so long ago that a new chunk is always due


class ChunkExecutor:
    """Holds each environment's recent frames and current action chunk, for a simulator and an arm alike.

    Time is counted in executed steps. A chunk is stamped with the step of the observation that it was planned from,
    so one that arrives late is entered at the right place however long it took.
    """

    def __init__(self, spec: Spec, timing: Timing, num_envs: int) -> None:
        self.timing = timing
        self._cameras = spec.cameras
        frames = (num_envs, timing.history)
        self._state = np.zeros((*frames, len(spec.state)), np.float32)
        self._images = {camera: np.zeros((*frames, *size, 3), np.uint8) for camera, size in spec.cameras.items()}
        self._sim_state: Floats | None = None
        self._episode = np.zeros(num_envs, np.int64)
        self._step = np.zeros(num_envs, np.int64)
        self._plan = np.zeros((num_envs, timing.horizon, len(spec.action)), np.float32)
        self._planned_at = np.full(num_envs, _NO_PLAN)

    def start(self, ids: Ints, seeds: Ints, frame: Observation) -> None:
        """Begin episodes: drop the old chunks, and fill the history with the first frame."""
        self._episode[ids], self._step[ids], self._planned_at[ids] = seeds, 0, _NO_PLAN
        for _ in range(self.timing.history):
            self.record(ids, frame)

    def record(self, ids: Ints, frame: Observation) -> None:
        """Add the newest frame. Cameras are taken by name, and those the policy does not use are ignored."""
        _push(self._state, ids, frame.state)
        for camera, size in self._cameras.items():
            _push(self._images[camera], ids, resize(frame.images[camera], size))
        if frame.sim_state is not None:
            if self._sim_state is None:
                self._sim_state = np.zeros((len(self._step), frame.sim_state.shape[1]), np.float32)
            self._sim_state[ids] = frame.sim_state

    def observation(self, ids: Ints) -> Observation:
        """A copy of what the policy should see now."""
        return Observation(self._state, self._images, self._sim_state, self._episode, self._step)[ids]

    def due(self, ids: Ints) -> Bools:
        """Whether each environment has executed enough of its chunk to ask for another."""
        return self._step[ids] - self._planned_at[ids] >= self.timing.execute

    def has_plan(self, ids: Ints) -> Bools:
        return self._planned_at[ids] != _NO_PLAN  # type: ignore[no-any-return]

    def submit(self, ids: Ints, chunks: Floats, observed_at: Ints | None = None) -> None:
        """Switch to `chunks` (B, H, A), planned at steps `observed_at` (by default, now).

        The steps executed since then are skipped, and the old chunk fades into the new one over as many steps again.
        """
        observed_at = self._step[ids] if observed_at is None else observed_at
        late = (self._step[ids] - observed_at)[:, None]
        if late.any():
            position = np.arange(self.timing.horizon)
            old = self._planned(ids, observed_at[:, None] + position)
            share_of_new = np.clip((position - late + 1) / (late + 1), 0, 1)[..., None]
            chunks = old + share_of_new * (chunks - old)
        self._plan[ids], self._planned_at[ids] = chunks, observed_at

    def next_actions(self, ids: Ints) -> Floats:
        """Take one step's actions (B, A) from the queue."""
        actions = self._planned(ids, self._step[ids, None])[:, 0]
        self._step[ids] += 1
        return actions

    def _planned(self, ids: Ints, steps: Ints) -> Floats:
        """The actions (B, K, A) planned for `steps` (B, K). Past its end, a chunk repeats its last action."""
        position = np.minimum(steps - self._planned_at[ids, None], self.timing.horizon - 1)
        return self._plan[ids[:, None], position]


def _push(history: np.ndarray, ids: Ints, frame: np.ndarray) -> None:
    history[ids, :-1] = history[ids, 1:]
    history[ids, -1] = frame[:, -1]
