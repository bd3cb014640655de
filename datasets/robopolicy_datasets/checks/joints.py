"""Checks of the movement itself."""

from collections.abc import Iterator, Sequence

import numpy as np

from robopolicy.arrays import Floats
from robopolicy.spec import Spec
from robopolicy_datasets.checks.findings import DROP, Finding, Place, places_where
from robopolicy_datasets.motion import Extent, Motion, Stillness

IDLE_SECONDS = 1.0
_TURNS = np.array([2 * np.pi, 200, 360, 4096])  # in radians, LeRobot's -100..100, degrees and encoder ticks


def check_joints(spec: Spec, motions: Sequence[Motion]) -> Iterator[Finding]:
    stillness = Stillness(motions)
    moving = []
    for motion in motions:
        index = motion.episode.index
        if stillness.never_moves(motion):
            fix = f"Check the arm's power and the source of its readings. {DROP}"
            yield Finding("never-moves", "The arm never moves: its state is constant.", fix, (Place(index),))
            continue
        moving.append(motion)
        if (start := stillness.active(motion).start) >= IDLE_SECONDS * spec.fps:
            message = f"The arm rests for {IDLE_SECONDS:g} s or more at the start, which teaches a policy to wait."
            fix = "`robopolicy data clean DATASET OUT --trim-idle` cuts these frames."
            yield Finding("idle-start", message, fix, (Place(index, (0, start - 1)),))
        yield from _check_wraps(spec, index, "state", motion.state, stillness.state)
        yield from _check_wraps(spec, index, "action", motion.action, stillness.action)
        if _repeats_state(motion):
            message = "The actions repeat the state of the same frame, so a policy learns to stay where it is."
            fix = "Record the commanded targets as the action, or use the next frame's state."
            yield Finding("action-repeats-state", message, fix, (Place(index),))
    if moving:
        fix = "If it should move, check its motor and record again. Otherwise hold it at the same value when deploying."
        stuck = _constant(spec.state, [motion.state for motion in moving], stillness.state)
        unused = _constant(spec.action, [motion.action for motion in moving], stillness.action)
        if stuck:
            message = f"These state values are constant, so any other reading is new to a policy: {', '.join(stuck)}."
            yield Finding("constant-joint", message, fix)
        if unused := [name for name in unused if name not in stuck]:
            message = f"These action values are constant: {', '.join(unused)}."
            yield Finding("constant-action", message, fix, severity="warning")


def _label(names: Sequence[str], number: int) -> str:
    return names[number] or f"value {number}"


def _constant(names: Sequence[str], episodes: Sequence[Floats], extent: Extent) -> list[str]:
    """The values that never change, or only flicker between neighbouring encoder ticks."""
    if not names:
        return []
    small = np.flatnonzero(extent.span <= np.maximum(0.005 * np.median(extent.span), 1e-6))
    return [
        _label(names, number)
        for number in small.tolist()
        if extent.span[number] <= 1e-6 or len(np.unique(np.concatenate([part[:, number] for part in episodes]))) <= 3
    ]


def _check_wraps(spec: Spec, episode: int, column: str, values: Floats, extent: Extent) -> Iterator[Finding]:
    """A wrap is a step of about one turn that crosses nearly all of a joint's range."""
    names = spec.state if column == "state" else spec.action
    with np.errstate(invalid="ignore"):
        steps = np.abs(np.diff(values, axis=0, prepend=values[:1]))
    for number in np.flatnonzero((steps > 0.8 * extent.span).any(axis=0)).tolist():
        step = steps[:, number]
        turns = _TURNS if extent.low[number] < -50 else _TURNS[_TURNS != 200]
        wraps = (step > 0.8 * extent.span[number]) & (np.abs(step[:, None] / turns - 1) < 0.1).any(axis=1)
        is_switch = len(np.unique(values[:, number])) <= 2  # as a hand that is either open or closed
        if not wraps.any() or is_switch or names[number].endswith(".vel"):
            continue
        message = f"In the {column}, {_label(names, number)} jumps by a full turn."
        places = places_where(episode, wraps)
        if column == "action" or len(spec.state) == len(spec.action) or names[number].endswith(".pos"):
            fix = f"Calibrate with this joint at the middle of its travel. {DROP}"
            yield Finding("encoder-wrap", message, fix, places)
        else:  # Probably an object's heading, which no recording can keep from wrapping.
            yield Finding("angle-wrap", message, "Store the angle as its sine and cosine.", places, "warning")


def _repeats_state(motion: Motion) -> bool:
    """Whether actions lie far closer to the present state than the arm moves in one step."""
    if motion.state.shape != motion.action.shape:
        return False
    with np.errstate(invalid="ignore"):
        step = np.abs(np.diff(motion.state, axis=0)).sum(axis=1)
        lead = np.abs(motion.action - motion.state)[:-1].sum(axis=1)
    moves = step > 0
    return bool(moves.any() and np.mean(lead[moves] < 0.05 * step[moves]) > 0.9)
