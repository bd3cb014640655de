import numpy as np

from robopolicy_sims import make_task


def test_states_scores_and_successes_are_gym_pushts_own():
    task, ids, random = make_task("pusht", 8, ()), np.arange(8), np.random.default_rng(0)
    from gym_pusht.envs import PushTEnv

    originals = [PushTEnv() for _ in ids]
    task.reset(ids, ids)
    for number, original in enumerate(originals):
        original.reset(seed=number)
    for environment in (task._envs[0], originals[0]):  # Random pushes never succeed, so one begins at the goal.
        environment.block.angle = np.pi / 4
        environment.block.position = 256, 256.5
    scores = []
    for _ in range(25):
        actions = (task.observe(ids).state[:, 0, 2:4] + random.normal(0, 60, (8, 2))).clip(0, 512)
        step = task.step(ids, actions)
        states, rewards, successes, _, _ = zip(*map(PushTEnv.step, originals, actions), strict=True)
        np.testing.assert_allclose(task.observe(ids).state[:, 0], states, rtol=1e-6)
        np.testing.assert_allclose(step.score, rewards, atol=1e-8)
        assert step.success.tolist() == list(successes)
        scores += rewards
    assert max(scores) == 1 and len(set(scores)) > 20
