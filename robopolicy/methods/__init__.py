"""RL methods, one a file. Each has a `Config` and a `robopolicy.policy.method.Method`, and is imported when used."""

from typing import NamedTuple


class Entry(NamedTuple):
    method: str  # "module:class"
    summary: str


METHODS = {
    "residual": Entry(
        "robopolicy.methods.residual:ResidualLearning",
        "An actor learns a bounded correction to each chunk of the frozen policy. For precision.",
    ),
    "best-of-n": Entry(
        "robopolicy.methods.best_of_n:BestOfNLearning",
        "A chunk critic, trained online, picks among the frozen policy's samples. For tasks with many ways to go.",
    ),
}
