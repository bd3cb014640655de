import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from robopolicy.contracts import Observation, Timing
from robopolicy.executor import ChunkExecutor
from robopolicy.spec import Spec

SPEC = Spec(state=("a",), action=("a",), fps=30, cameras={"front": (2, 2), "wrist": (2, 2)})
ONE = np.array([0])


def frame(*values):
    state = np.array(values, np.float32).reshape(-1, 1, 1)
    pixels = np.ones((len(values), 1, 4, 4, 3), np.uint8)
    return Observation(state, {"side": 3 * pixels, "wrist": 2 * pixels, "front": pixels})


def started(history=1, horizon=8, execute=4, envs=1):
    executor = ChunkExecutor(SPEC, Timing(history, horizon, execute), envs)
    executor.start(np.arange(envs), np.arange(envs), frame(*range(10, 10 + envs)))
    return executor


def chunk(values):
    return np.array(values, np.float32).reshape(1, -1, 1)


def take(executor, count):
    return [executor.next_actions(ONE).item() for _ in range(count)]


def test_history_starts_as_the_first_frame_repeated_and_keeps_its_order():
    executor = started(history=3)
    assert executor.observation(ONE).state.ravel().tolist() == [10, 10, 10]
    executor.record(ONE, frame(11))
    executor.record(ONE, frame(12))
    assert executor.observation(ONE).state.ravel().tolist() == [10, 11, 12]


def test_cameras_are_bound_by_name_and_resized():
    images = started().observation(ONE).images
    assert {name: (pixels.shape[2:], pixels.max()) for name, pixels in images.items()} == {
        "front": ((2, 2, 3), 1),
        "wrist": ((2, 2, 3), 2),
    }


def test_a_chunk_is_due_after_its_executed_part_and_ends_by_holding_its_last_action():
    executor = started()
    assert executor.due(ONE) and not executor.has_plan(ONE)
    executor.submit(ONE, chunk(range(8)))
    assert take(executor, 3) == [0, 1, 2] and not executor.due(ONE)
    assert take(executor, 1) == [3] and executor.due(ONE)
    assert take(executor, 6) == [4, 5, 6, 7, 7, 7]


def test_restarting_one_environment_leaves_the_others_alone():
    executor, both = started(envs=2), np.arange(2)
    executor.submit(both, np.concatenate([chunk(range(8))] * 2))
    executor.next_actions(both)
    executor.start(np.array([1]), np.array([7]), frame(50))
    assert executor.has_plan(both).tolist() == [True, False]
    assert executor.observation(both).step.tolist() == [1, 0]
    assert take(executor, 1) == [1]


def test_a_late_chunk_fades_in():
    executor = started(horizon=12)
    executor.submit(ONE, chunk([0] * 12))
    take(executor, 4)
    asked_at = executor.observation(ONE).step
    take(executor, 3)
    executor.submit(ONE, chunk([8] * 12), observed_at=asked_at)
    assert take(executor, 5) == [2, 4, 6, 8, 8]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8))
def test_a_ramp_stays_a_ramp_whatever_each_chunk_is_delayed_by(delays):
    executor = started(horizon=16)
    executor.submit(ONE, chunk(range(16)))
    executed = take(executor, 4)
    for delay in delays:
        asked_at = executor.observation(ONE).step
        executed += take(executor, delay)
        executor.submit(ONE, chunk(asked_at + np.arange(16)), observed_at=asked_at)
        executed += take(executor, 2)
    assert executed == list(range(len(executed)))
