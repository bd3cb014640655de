import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from robopolicy.contracts import Observation
from robopolicy.errors import UserError
from robopolicy.seeds import SEED_LIMIT, Purpose, episode_seeds, normal, sampler_noise, uniform

episodes = st.tuples(st.sampled_from(Purpose), st.integers(0, SEED_LIMIT - 1), st.integers(0, 2**32 - 1))


@given(st.sets(episodes, min_size=2))
def test_no_two_episodes_share_a_seed(distinct):
    assert len({episode_seeds(purpose, seed, 1, number).item() for purpose, seed, number in distinct}) == len(distinct)


@pytest.mark.parametrize("seed", [-1, SEED_LIMIT])
def test_a_seed_that_would_reach_another_range_is_refused(seed):
    with pytest.raises(UserError, match="--seed"):
        episode_seeds(Purpose.TRAIN, seed, 1)


def test_draws_from_consecutive_seeds_are_independent_and_have_the_right_distribution():
    keys = episode_seeds(Purpose.REPORT, 0, 5000)
    draws = uniform(keys, 4)
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(normal(keys, 4).ravel(), "norm").pvalue > 0.01
    assert np.abs(np.corrcoef(np.hstack([draws[:-1], draws[1:]]).T) - np.eye(8)).max() < 0.05


def test_noise_depends_on_the_episode_and_step_and_not_on_the_batch():
    batch = Observation(np.zeros((3, 1, 1)), episode=np.array([5, 5, 6]), step=np.array([0, 8, 0]))
    noise = sampler_noise(batch, 2, (4,), temperature=1.0)
    assert len(np.unique(noise)) == noise.size
    assert np.array_equal(sampler_noise(batch[1:2], 1, (4,), 1.0), noise[1:2, :1])
    cold = sampler_noise(batch, 2, (4,), temperature=0.0)
    assert not cold[:, 0].any() and np.array_equal(cold[:, 1], noise[:, 1])
