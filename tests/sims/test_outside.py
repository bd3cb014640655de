import numpy as np
import pytest

import robopolicy
from robopolicy.errors import UserError
from robopolicy.evaluation.rollouts import run_episodes
from robopolicy_sims import make_expert, make_task


def check_starts_and_steps(name):
    """A start depends on its seed alone, whichever environment takes it and whatever that did before."""
    task, ids = make_task(name, 2, ()), np.arange(2)
    task.reset(ids, np.array([2**62, 5]))
    first = task.observe(ids).state
    actions = np.tile(task.action_limits[1] / 2, (2, 1))
    assert not any(task.step(ids, actions).success.any() for _ in range(3))
    assert (task.observe(ids).state != first).any() and (first[0] != first[1]).any()
    task.reset(ids, np.array([5, 2**62]))
    np.testing.assert_allclose(task.observe(ids).state[::-1], first, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["gym_pusht:gym_pusht/PushT-v0", "gymnasium_robotics:AdroitHandDoor-v1", "ogbench:cube-single-v0"]
)
def test_gymnasium_environments_run_in_this_process(name):
    check_starts_and_steps(f"gym:{name}")


def test_settings_reach_the_environment_and_its_images_are_cameras():
    task = make_task("gym:gym_pusht:gym_pusht/PushT-v0,obs_type=pixels_agent_pos,max_episode_steps=7", 1)
    assert (task.spec.cameras, len(task.spec.state), task.max_steps) == ({"pixels": (96, 96)}, 2, 7)


@pytest.mark.parametrize(
    ("name", "phrase"), [("Pendulum-v1", "success"), ("CartPole-v1", "Discrete"), ("Gone-v0", "Gone")]
)
def test_an_environment_that_cannot_serve_says_why(name, phrase):
    with pytest.raises(UserError, match=phrase):
        make_task(f"gym:{name}", 1)


def test_metaworld_is_set_up_by_one_command_and_its_scripts_are_experts(cli, tmp_path):
    name = "metaworld:drawer-close-v3"
    assert cli("eval", "expert", "--task", name).refused("robopolicy setup metaworld")
    assert cli("setup", "metaworld").status == 0
    check_starts_and_steps(name)
    expert = make_expert(name)
    runs = [run_episodes(make_task(name, count, (), count), expert, np.arange(3)) for count in (1, 2)]
    alone, together = (sorted(run, key=lambda outcome: outcome.seed) for run in runs)
    assert alone == together and all(outcome.success for outcome in alone)
    assert robopolicy.collect(name, out=tmp_path / "data", episodes=1).successes == 1
    with pytest.raises(UserError, match="drawer-close-v3"):
        make_task("metaworld:drawer", 1)


def test_so101_nexus_runs_in_an_environment_of_its_own():
    robopolicy.setup("nexus")
    check_starts_and_steps("nexus:MuJoCoPickLift-v1")
