"""Episode seeds, and random numbers that are a pure function of them."""

import math
from enum import IntEnum

import numpy as np

from robopolicy.arrays import Floats, Ints
from robopolicy.contracts import Observation
from robopolicy.errors import UserError

SEED_LIMIT = 2**28


class Purpose(IntEnum):
    """Each purpose owns a range of episode seeds that no other reaches, whatever seed the user gives."""

    DEMONSTRATE = 1
    TRAIN = 2
    SELECT = 3
    REPORT = 4


def require_seed(seed: int) -> None:
    if not 0 <= seed < SEED_LIMIT:
        raise UserError(f"--seed must be from 0 to {SEED_LIMIT - 1}, not {seed}.")


def episode_seeds(purpose: Purpose, seed: int, count: int, first: int = 0) -> Ints:
    """Seeds of episodes `first` to `first + count - 1`: 3 bits of purpose, 28 of seed and 32 of episode number."""
    require_seed(seed)
    return (purpose << 60 | seed << 32) + np.arange(first, first + count, dtype=np.int64)


def combine(keys: Ints, salt: Ints | int) -> Ints:
    """New keys that look unrelated to both inputs: output number `salt` of SplitMix64, started from each key."""
    return _scramble(_scramble(keys.view(np.uint64)) + _GOLDEN * np.atleast_1d(salt).astype(np.uint64)).view(np.int64)


def uniform(keys: Ints, count: int) -> Floats:
    """(B, count) numbers in (0, 1). Asking for more leaves the earlier ones as they were."""
    bits = combine(keys[:, None], np.arange(1, count + 1)).view(np.uint64)
    return ((bits >> np.uint64(12)) + 0.5) / 2.0**52


def normal(keys: Ints, count: int) -> Floats:
    """(B, count) standard normal numbers, by the Box-Muller transform."""
    pairs = uniform(keys, 2 * count).astype(np.float32)
    return np.sqrt(-2 * np.log(pairs[:, 0::2])) * np.cos(np.float32(2 * np.pi) * pairs[:, 1::2])


def step_keys(observation: Observation) -> Ints:
    """A key for each row, from its episode and step. An observation without them gets fresh randomness."""
    if observation.episode is None or observation.step is None:
        return np.random.default_rng().integers(2**63, size=len(observation))
    return combine(observation.episode, observation.step)


def sampler_noise(observation: Observation, n: int, shape: tuple[int, ...], temperature: float) -> Floats:
    """Starting noise (B, n, *shape). The first sample, which is executed, is scaled by `temperature`."""
    if n == 1 and temperature == 0:
        return np.zeros((len(observation), 1, *shape), np.float32)
    noise = normal(step_keys(observation), n * math.prod(shape)).reshape(-1, n, *shape)
    noise[:, 0] *= temperature
    return noise


_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _scramble(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))  # type: ignore[no-any-return]
