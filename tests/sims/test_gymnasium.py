import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import robopolicy_sims


@pytest.mark.filterwarnings("ignore:.*Box")  # Advice to normalise; the tasks speak robot units on purpose.
@pytest.mark.parametrize("task", robopolicy_sims.TASKS)
def test_every_task_passes_gymnasiums_checker(task):
    environment = gymnasium.make(f"robopolicy/{task}-v0").unwrapped
    check_env(environment)
    assert any(name.startswith("images.") for name in environment.observation_space)


def test_the_vector_environment_shows_the_last_observation_and_restarts_on_the_next_step():
    envs = gymnasium.make_vec("robopolicy/so101-pick-place-v0", num_envs=3, cameras=())
    first, _ = envs.reset(seed=0)
    away = first["state"] - 5
    for _ in range(envs.unwrapped.task.max_steps):
        last, _, terminated, truncated, _ = envs.step(away)
    assert truncated.all() and not terminated.any()
    np.testing.assert_allclose(last["state"], away, atol=0.5)
    fresh, _, _, truncated, _ = envs.step(away)
    assert not truncated.any() and fresh in envs.observation_space
    assert np.abs(fresh["state"] - away).max(axis=1).min() > 4


def test_pusht_is_gym_pusht_step_for_step():
    ours, theirs = robopolicy_sims.make_task("pusht", 1, ()), gymnasium.make("gym_pusht:gym_pusht/PushT-v0")
    one = np.array([0])
    ours.reset(one, np.array([11]))
    first, _ = state, _ = theirs.reset(seed=11)
    for _ in range(30):
        action = state[2:4].astype(np.float32).clip(0, 512)  # straight at the block
        state, reward, *_ = theirs.step(action)
        assert ours.step(one, action[None]).score[0] == pytest.approx(reward, abs=1e-4)
        np.testing.assert_allclose(ours.observe(one).state[0, 0], state, atol=1e-2)
    assert np.abs(state[2:4] - first[2:4]).max() > 10
