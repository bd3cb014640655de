"""Whether a refined policy is better than its base."""

from robopolicy.contracts import Policy, Task
from robopolicy.evaluation.results import Result, compare, measure
from robopolicy.seeds import Purpose, episode_seeds

_SECOND_ROUND = 4  # times the episodes of the first
_LEVEL_A_ROUND = 0.025  # so that the two rounds together keep the usual 0.05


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
