import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robopolicy.contracts import Observation, Timing
from robopolicy.executor import ActionQueue, History
from robopolicy.spec import Spec

SPEC = Spec(state=("a",), action=("a",), fps=30, cameras={"front": (2, 2), "wrist": (2, 2)})
ONE = np.array([0])


def frame(value):
    pixels = np.ones((1, 1, 4, 4, 3), np.uint8)
    return Observation(np.full((1, 1, 1), value), {"side": 3 * pixels, "wrist": 2 * pixels, "front": pixels})


def chunk(values):
    return np.array(values, np.float32).reshape(1, -1, 1)


def playing(values):
    queue = ActionQueue(Timing(1, len(values), 4), 1, 1)
    queue.submit(ONE, chunk(values))
    return queue


def take(queue, count, pace=1):
    return [queue.next_actions(ONE, pace).item() for _ in range(count)]


def test_history_starts_as_the_first_frame_repeated_and_binds_cameras_by_name():
    history = History(SPEC, Timing(3, 8, 4), 1)
    history.start(ONE, ONE, frame(10))
    assert history.observation(ONE, ONE).state.ravel().tolist() == [10, 10, 10]
    history.record(ONE, frame(11))
    history.record(ONE, frame(12))
    seen = history.observation(ONE, ONE)
    assert seen.state.ravel().tolist() == [10, 11, 12]
    found = {name: (pixels.shape[2:], pixels.max()) for name, pixels in seen.images.items()}
    assert found == {"front": ((2, 2, 3), 1), "wrist": ((2, 2, 3), 2)}


def test_a_chunk_can_be_played_slowly_and_ends_by_holding_its_last_action():
    queue = playing(range(4))
    assert take(queue, 4, pace=0.5) == [0, 0.5, 1, 1.5] and take(queue, 4) == [2, 3, 3, 3]
    assert queue.step[0] == 4  # Steps spent holding were not executed.


def test_restarting_one_environment_leaves_the_others_alone():
    queue, both = ActionQueue(Timing(1, 8, 4), 1, 2), np.arange(2)
    queue.submit(both, np.concatenate([chunk(range(8))] * 2))
    queue.next_actions(both)
    queue.start(np.array([1]))
    assert queue.has_plan(both).tolist() == [True, False] and queue.step.tolist() == [1, 0]
    assert take(queue, 1) == [1]


def test_a_late_chunk_is_blended_with_the_weights_of_real_time_chunking():
    queue = playing([1] * 10)
    take(queue, 6)
    queue.submit(ONE, chunk([0] * 10), observed_at=np.array([4.0]))
    assert take(queue, 6) == pytest.approx([0.571, 0.287, 0.114, 0.026, 0, 0], abs=1e-3)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8))
def test_a_ramp_stays_a_ramp_whatever_each_chunk_is_delayed_by(delays):
    queue = playing(range(16))
    executed = take(queue, 4)
    for delay in delays:
        asked_at = queue.step.copy()
        executed += take(queue, delay)
        queue.submit(ONE, chunk(asked_at + np.arange(16)), observed_at=asked_at)
        executed += take(queue, 2)
    assert executed == list(range(len(executed)))
