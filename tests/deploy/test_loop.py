import math
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robopolicy.contracts import Observation, Timing
from robopolicy.errors import UserError
from robopolicy.spec import Spec
from robopolicy_deploy.limits import JointLimits
from robopolicy_deploy.loop import Ticks, run_episode

LIMITS = JointLimits(low=np.array([-100.0]), high=np.array([100.0]), max_step=np.array([5.0]))


@given(st.lists(st.floats(), min_size=1, max_size=60))
def test_no_request_gets_past_the_limits(requests):
    goal = np.array([90.0])
    for request in requests:
        previous, goal = goal, LIMITS.apply(np.array([request]), goal)
        assert -100 <= goal[0] <= 100 and abs(goal - previous)[0] <= 5 + 1e-9


class Follower:
    limits = LIMITS

    def __init__(self, ticks):
        self.goals, self.ticks = [np.array([20.0])], ticks

    def observe(self):
        return Observation(self.goals[-1].reshape(1, 1, 1))

    def send(self, goal):
        self.goals.append(goal)
        return len(self.goals) <= self.ticks


class Ramp:
    spec, timing = Spec(state=("x",), action=("x",), fps=100), Timing(history=1, horizon=60, execute=4)

    def __init__(self, slope, delays=()):
        self.slope, self.delays = slope, list(delays)

    def sample(self, observation, n=1):
        time.sleep(self.delays.pop(0) if self.delays else 0)
        return observation.state[:, None] + self.slope * np.arange(1, 61).reshape(1, 1, 60, 1)


def test_slow_inference_neither_stalls_nor_jerks_the_arm():
    arm = Follower(ticks=50)
    assert run_episode(arm, Ramp(1.0, delays=[0.07, 0.03, 0.06]), 0, Ticks(), math.inf)
    moves = np.diff(np.ravel(arm.goals))
    assert moves[0] == 0  # It holds the measured pose until there is a chunk,
    np.testing.assert_allclose(np.trim_zeros(moves, "f"), 1, atol=1e-4)  # and then never misses a step.


def test_a_wild_policy_is_limited_and_one_that_gives_nan_is_stopped():
    arm, ticks = Follower(ticks=40), Ticks()
    run_episode(arm, Ramp(500.0), 0, ticks, math.inf)
    assert np.diff(np.ravel(arm.goals)).max() == 5 and max(arm.goals) == 100 and ticks.limited > 0
    with pytest.raises(UserError, match="not a finite number"):
        run_episode(Follower(ticks=1000), Ramp(math.nan), 0, Ticks(), math.inf)


def test_a_bundle_runs_in_the_simulator_at_its_rate_without_torch(bundle_folder):
    program = (
        "import sys; sys.modules['torch'] = None; import robopolicy;"
        "print(robopolicy.deploy(sys.argv[1], robot='sim', task='so101-pick-place', seconds=1).ticks)"
    )
    finished = subprocess.run([sys.executable, "-c", program, bundle_folder], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert 1 <= int(finished.stdout) <= 31
