"""What surrounds an RL loop: the budget, choosing a checkpoint, resuming, and the verdict against the base."""

import time
from collections.abc import Callable
from statistics import fmean

import msgspec
import numpy as np
import torch
from torch import Tensor

from robopolicy.contracts import Policy, Task, all_ids
from robopolicy.evaluation.results import Comparison, Result, compare, measure
from robopolicy.evaluation.rollouts import Player
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.method import Method, with_prefix
from robopolicy.progress import note, progress
from robopolicy.seeds import Purpose, episode_seeds
from robopolicy.training.checkpoint import learned, restore, snapshot
from robopolicy.training.collector import Collector
from robopolicy.training.off_policy import OffPolicyLoop
from robopolicy.training.run import CHECKPOINT_SECONDS, Run

_CHECKS = 5  # evenly spaced through the budget
_LOG_SECONDS = 2.0
_SECOND_ROUND = 4  # times the episodes of the first
_LEVEL_A_ROUND = 0.025  # so that the two rounds together keep the usual 0.05
_TOO_RARE = 0.02  # a success rate under which a sparse reward teaches next to nothing


class Verdict(msgspec.Struct):
    """The base against the chosen checkpoint, on starts used neither for training nor for choosing it."""

    base: Result
    refined: Result
    comparison: Comparison
    improved: bool
    env_steps: int
    seconds: float


def refine(
    base: SteerablePolicy,
    method: Method,
    make_task: Callable[[int], Task],
    run: Run,
    *,
    seed: int,
    minutes: float | None,
    check_episodes: int,
    look_every: int,
) -> Verdict:
    """Train `method` for its config's steps, or else for `minutes`. The run ends with the base unless it was beaten."""
    config, policy = method.config, method.policy
    saved = restore(run.read_checkpoint(), method, method.optimizer)
    counts = {name: value.item() for name, value in with_prefix(saved, "count.").items()}
    so_far = int(counts.get("episodes", 0)), int(counts.get("env_steps", 0))
    collector = Collector(make_task(config.num_envs), method, seed, *so_far, look_every)
    loop = OffPolicyLoop(method, method.loop, with_prefix(saved, "data."))
    check_task = make_task(min(check_episodes, config.num_envs))
    checks, best_success = int(counts.get("checks", 0)), counts.get("best_success", -1.0)
    best = with_prefix(saved, "best.")
    started = time.monotonic() - counts.get("seconds", 0.0)

    def spent() -> float:
        share = (time.monotonic() - started) / (60 * minutes) if minutes else collector.env_steps / config.env_steps
        return min(share, 1.0)

    def log(metrics: dict[str, float]) -> None:
        run.tracker.log(collector.env_steps, {"seconds": time.monotonic() - started, **metrics})

    last_log = last_checkpoint = time.monotonic()
    with progress("Refining", 1.0) as advance:
        while checks <= _CHECKS:
            if spent() >= checks / _CHECKS:
                result = measure(check_task, policy, episode_seeds(Purpose.SELECT, seed, check_episodes))
                log({"success": result.rate, "success_low": result.interval[0], "success_high": result.interval[1]})
                if checks == 0 and result.rate < _TOO_RARE:
                    note("Warning: this policy almost never succeeds, so RL has little to go on. Add demonstrations.")
                if result.rate >= best_success:
                    best_success = result.rate
                    best = {name: value.clone() for name, value in learned(policy, policy).items()}
                checks = max(checks, int(spent() * _CHECKS)) + 1 if checks else 1
                continue
            metrics = loop.iterate(collector, spent())
            # Successes end sooner than failures, so the first episodes to finish say nothing about the rate.
            if (
                time.monotonic() - last_log > _LOG_SECONDS
                and collector.env_steps > config.num_envs * check_task.max_steps
                and collector.recent_successes
            ):
                exploring = fmean(collector.recent_successes)
                log({"exploring_success": exploring, "diverged": collector.diverged, **metrics})
                advance(spent(), f"{collector.env_steps:,} steps, best {best_success:.0%}, exploring {exploring:.0%}")
                last_log = time.monotonic()
            if time.monotonic() - last_checkpoint > CHECKPOINT_SECONDS:
                counts = {
                    "episodes": collector.episodes,
                    "env_steps": collector.env_steps,
                    "seconds": time.monotonic() - started,
                    "checks": checks,
                    "best_success": best_success,
                }
                loop_state = _loop_state(counts, best, loop.state())
                run.write_checkpoint(snapshot(learned(method, policy), method.optimizer, loop_state))
                last_checkpoint = time.monotonic()
        advance(1.0, f"{collector.env_steps:,} steps, best {best_success:.0%}")

    policy.load_state_dict(best, strict=False)
    before, after, improved = contest(check_task, base, policy, seed, check_episodes)
    run.finish(policy if improved else base, collector.observation())
    return Verdict(before, after, compare(before, after), improved, collector.env_steps, time.monotonic() - started)


def fit_to_rollouts(policy: SteerablePolicy, task: Task, seed: int) -> None:
    """Fit the normalizer of a policy that has none to what it does in one episode of each environment."""
    player, ids, states, chunks = Player(task, policy), all_ids(task.num_envs), [], []
    player.start(ids, episode_seeds(Purpose.TRAIN, seed, len(ids)))
    while len(ids):
        seen = player.observation(ids)
        states.append(seen.state)
        chunks.append(policy.sample(seen)[:, 0])
        ids = ids[~player.play(ids, chunks[-1]).ended]
    policy.normalizer.fit(policy.tensor(np.concatenate(states)), policy.tensor(np.concatenate(chunks)))


def contest(task: Task, base: Policy, refined: Policy, seed: int, episodes: int) -> tuple[Result, Result, bool]:
    """Both policies' results, and whether the refined one is better, on starts after the `episodes` that chose it.

    A lead too small to prove gets a second, larger round on new starts, lest a real gain be thrown away.
    """
    first = episodes
    for count in (episodes, _SECOND_ROUND * episodes):
        seeds = episode_seeds(Purpose.SELECT, seed, count, first)
        before, after = measure(task, base, seeds, "base"), measure(task, refined, seeds, "refined")
        if after.successes <= before.successes:
            break
        if compare(before, after).p_value < _LEVEL_A_ROUND:
            return before, after, True
        first += count
    return before, after, False


def _loop_state(counts: dict[str, float], best: dict[str, Tensor], data: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {f"count.{name}": torch.tensor(value, dtype=torch.float64) for name, value in counts.items()}
    state |= {f"best.{name}": value for name, value in best.items()}
    return state | {f"data.{name}": value for name, value in data.items()}
