"""Every registered method learns a toy problem, resumes and exports; and the parts that they share are right."""

import numpy as np
import pytest
import torch

import robopolicy
import robopolicy_sims
from robopolicy.contracts import Observation, Step, Timing
from robopolicy.methods import METHODS, best_of_n, residual
from robopolicy.policy.method import Transitions
from robopolicy.seeds import uniform
from robopolicy.spec import Spec
from robopolicy.training import refinement
from robopolicy.training.collector import Collector
from robopolicy.training.replay import Replay
from robopolicy.training.tracking import read_log
from robopolicy_datasets.episode import Episode
from robopolicy_datasets.writer import write_dataset
from robopolicy_sims import make_task

SPEC = Spec(state=("sign", "time"), action=("push",), fps=10, sim_state=("time",))


class Toy:
    """Three steps, and success if the last push is beyond 0.1 in the direction of the sign."""

    instruction, max_steps, action_limits = "Push.", 3, np.array([[-2.0], [2.0]], np.float32)

    def __init__(self, request):
        num_envs = request.num_envs
        self.spec, self.num_envs, self.state = SPEC, num_envs, np.zeros((num_envs, 2), np.float32)

    def reset(self, ids, seeds):
        self.state[ids] = np.sign(uniform(seeds, 1) - 0.5) * [1, 0]

    def step(self, ids, actions):
        self.state[ids, 1] += 1
        last = self.state[ids, 1] == self.max_steps
        success = last & (actions[:, 0] * self.state[ids, 0] > 0.1)
        return Step(actions.clip(-2, 2), success * 1.0, success, success, last & ~success, success * 1.0, last & False)

    def observe(self, ids):
        return Observation(self.state[ids, None], sim_state=self.state[ids, 1:])


@pytest.fixture(autouse=True)
def toy_task(monkeypatch):
    monkeypatch.setattr(robopolicy_sims, "Toy", Toy, raising=False)
    monkeypatch.setitem(
        robopolicy_sims.TASKS, "toy", robopolicy_sims.tasks.Entry("robopolicy_sims:Toy", "", "residual")
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Pushes at random, whatever the sign, so it succeeds under half of the time."""
    folder, random = tmp_path_factory.mktemp("toy"), np.random.default_rng(0)
    episodes = [
        Episode(
            state=np.c_[[sign] * 3, range(3)],
            action=random.uniform(-1, 1, (3, 1)),
            sim_state=np.zeros((3, 1)),
            task="Push.",
        )
        for sign in [-1, 1] * 100
    ]
    write_dataset(folder / "data", SPEC, episodes)
    robopolicy.train(
        "flow-state",
        data=[folder / "data"],
        out=folder / "base",
        steps=200,
        width=32,
        horizon=2,
        execute=2,
        temperature=1,
    )
    return folder / "base"


def refine(base, out, method, **more):
    settings = {"width": 32, "env_steps": 12_000, "num_envs": 32, "batch_size": 128, "learning_rate": 3e-3}
    settings |= {"residual": {"actor_rate": 3e-3, "reach": 4}}.get(method, {}) | more
    return robopolicy.refine(base, task="toy", out=out, method=method, **settings)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_across_an_interruption_and_exports(method, base, tmp_path, monkeypatch):
    monkeypatch.setattr(refinement, "CHECKPOINT_SECONDS", 0.05)
    play_round, first_counts = Collector.play_round, []

    def interrupted(collector, wait):
        if collector.env_steps > 7000 and (tmp_path / "run" / "checkpoint.safetensors").exists():
            raise KeyboardInterrupt
        return play_round(collector, wait)

    def counted(collector, wait):
        first_counts.append(collector.env_steps)
        return play_round(collector, wait)

    monkeypatch.setattr(Collector, "play_round", interrupted)
    with pytest.raises(KeyboardInterrupt):
        refine(base, tmp_path / "run", method)
    monkeypatch.setattr(Collector, "play_round", counted)
    verdict = refine(base, tmp_path / "run", method, resume=True)
    assert first_counts[0] > 0
    steps = [row["step"] for row in read_log(tmp_path / "run")]
    assert steps == sorted(steps)
    assert verdict.improved and verdict.base.rate < 0.5 and verdict.refined.rate > 0.9

    robopolicy.export_bundle(tmp_path / "run", out=tmp_path / "bundle", task="toy")
    assert robopolicy.evaluate([tmp_path / "bundle"], task="toy").policies[0].rate > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_with_nothing_learned_a_method_acts_as_its_base_and_hands_it_back(method, base, tmp_path):
    verdict = refine(base, tmp_path / "run", method, env_steps=1)
    assert verdict.refined.outcomes == verdict.base.outcomes
    assert not verdict.improved and "did not beat the base" in verdict.__rich__()
    assert (tmp_path / "run" / "policy.safetensors").read_bytes() == (base / "policy.safetensors").read_bytes()


class Lucky:
    """Pushes the right way on a share of the starts, which `stream` picks."""

    spec, timing = SPEC, Timing(1, 3, 3)

    def __init__(self, share, stream):
        self.share, self.stream = share, stream

    def sample(self, observation, n=1):
        wins = uniform(observation.episode + self.stream, 2)[:, 1] < self.share
        return np.tile((wins * observation.state[:, -1, 0])[:, None, None, None], (1, n, 3, 1))


@pytest.mark.parametrize(("share", "least", "most"), [(0.95, 95, 100), (0.8, 0, 5), (0.7, 0, 0)])
def test_the_contest_keeps_a_modest_gain_and_seldom_a_false_one(share, least, most):
    task, base, other = make_task("toy", 64), Lucky(0.8, 0), Lucky(share, 10**6)
    assert least <= sum(refinement.contest(task, base, other, seed, 64)[2] for seed in range(100)) <= most


def test_a_refined_policy_can_be_refined_again_and_its_base_never_changes(base, tmp_path):
    refine(base, tmp_path / "once", "best-of-n", candidates=2, env_steps=6000)
    twice = refine(tmp_path / "once", tmp_path / "twice", "residual")
    assert twice.improved and twice.base.rate > 0.45
    innermost = robopolicy.load(tmp_path / "twice").base.base
    torch.testing.assert_close(innermost.state_dict(), robopolicy.load(base).state_dict(), rtol=0, atol=0)


def test_a_transition_counts_the_steps_taken_and_ends_on_the_true_last_observation(base):
    method = residual.ResidualLearning(robopolicy.load(base), residual.Config(gamma=0.9), sim_state_size=1)
    collector = Collector(make_task("toy", 64), method, seed=0)
    first, second, third = (collector.play_round() for _ in range(3))
    assert not first.ended.any() and not first.reward.any() and first.discount.tolist() == pytest.approx([0.81] * 64)

    won = second.reward == 1  # on the first step of this chunk, which is then cut short
    assert second.ended.all() and 0 < won.sum() < 64
    assert not second.discount[won].any()
    assert second.discount[~won].tolist() == pytest.approx([0.9] * int((~won).sum()))  # A time-out still bootstraps.
    assert (second.next_memo["sim_state"] == 3).all() and (third.memo["sim_state"] == 0).all()
    assert (collector.env_steps, collector.episodes) == (64 * 5, 128)


def test_patience_cuts_long_episodes_short_as_time_outs(base):
    method = residual.ResidualLearning(robopolicy.load(base), residual.Config(patience=0.5), sim_state_size=1)
    collector = Collector(make_task("toy", 64), method, seed=0)
    before_any_success, _, after = (collector.play_round() for _ in range(3))
    assert not before_any_success.ended.any() and after.ended.all() and after.discount.all()


def test_the_chunk_critic_converges_to_the_discounted_return(base):
    config = best_of_n.Config(width=16, learning_rate=1e-2, target_rate=0.3)
    method = best_of_n.BestOfNLearning(robopolicy.load(base), config, sim_state_size=1)
    memo = {"features": torch.zeros(1, 2), "candidates": torch.zeros(1, 8, 2, 1)}
    loop = Transitions(memo, torch.zeros(1, 2, 1), torch.tensor([0.1]), torch.tensor([0.5]), torch.tensor([True]), memo)
    values = [method.update(loop, step / 300)["value"] for step in range(300)]
    assert values[-1] == pytest.approx(0.1 / (1 - 0.5), abs=0.005)


def test_replay_keeps_the_newest_rows_in_order():
    replay = Replay(5)
    for start in (0, 3, 6):
        replay.add({"row": torch.arange(start, start + 3)})
    assert replay.contents()["row"].tolist() == [4, 5, 6, 7, 8]
    assert set(replay.sample(200)["row"].tolist()) == {4, 5, 6, 7, 8}
