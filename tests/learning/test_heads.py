"""Every head on every body learns, keeps modes apart and exports; and each does what its paper says."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import robopolicy
from robopolicy.contracts import Observation
from robopolicy.policy.config import ClonedConfig
from robopolicy.policy.draws import Draws
from robopolicy.policy.heads import HEADS
from robopolicy.policy.heads.beso import SPREAD
from robopolicy.policy.heads.bins import SLOT_SIZE, Bins, pick
from robopolicy.policy.heads.bodies import make_body
from robopolicy.policy.stages import run_stages
from robopolicy.spec import Spec
from robopolicy_datasets.episode import Episode
from robopolicy_datasets.writer import write_dataset

SEEN = Observation(np.full((1, 1, 1), 0.5), episode=np.array([0]), step=np.array([0]))


def sides(folder, left, right):
    """That many episodes hold both action values at -50, and that many at 50, from the same states."""
    state = np.linspace(0, 1, 10, dtype=np.float32)[:, None]
    episodes = [
        Episode(state=state, action=np.full((10, 2), side), task="go") for side in [-50.0] * left + [50.0] * right
    ]
    write_dataset(folder / "data", Spec(state=("x",), action=("y", "z"), fps=10), episodes)
    return folder / "data"


@pytest.fixture(scope="module")
def two_modes(tmp_path_factory):
    return sides(tmp_path_factory.mktemp("modes"), 1, 1)


def train(data, out, **settings):
    small = {"steps": 300, "width": 32, "depth": 2, "horizon": 2, "execute": 2, "batch_size": 64, "learning_rate": 1e-2}
    robopolicy.train("flow-state", data=[data], out=out, precision="fp32", **small | settings)
    return robopolicy.load(out)


def new_head(name, goal=slice(0, 0), **settings):
    torch.manual_seed(0)
    config = ClonedConfig(head=name, width=32, depth=2, horizon=2, execute=2, **settings)
    head = HEADS[name](config, 3, partial(make_body, config, 5, None), goal)
    head.fit(torch.randn(500, 2, 3))
    return head


@pytest.mark.parametrize(
    "settings",
    [
        {"head": "flow", "flow_steps": 8},
        {"head": "flow", "body": "transformer"},
        {"head": "diffusion", "diffusion_steps": 5},
        {"head": "diffusion", "scheduler": "dpm-solver", "diffusion_steps": 5},
        {"head": "diffusion", "prediction": "epsilon", "steps": 600},
        {"head": "beso"},
        {"head": "tokens", "body": "transformer", "bins": 32, "steps": 150},
        {"head": "discrete-diffusion", "bins": 32, "grid": "adaptive", "rounds": 8},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_generative_head_keeps_both_modes_and_its_bundle_gives_the_same_samples(two_modes, tmp_path, settings):
    samples = train(two_modes, tmp_path / "run", **settings).sample(SEEN, 400)[0].reshape(400, -1)
    for side in (-50, 50):
        assert 0.3 < (np.abs(samples - side) < 20).all(axis=1).mean() < 0.65
    if "prediction" not in settings and settings != {
        "head": "flow",
        "flow_steps": 8,
    }:  # The others trace the same code.
        robopolicy.export_bundle(tmp_path / "run", out=tmp_path / "bundle", precision="fp32")
        exported = robopolicy.load(tmp_path / "bundle").sample(SEEN, 40)[0].reshape(40, -1)
        np.testing.assert_allclose(exported, samples[:40], atol=0.05)


def test_the_parallel_head_is_deterministic_and_learns_the_median_not_the_mean(tmp_path):
    samples = train(sides(tmp_path, 7, 3), tmp_path / "run", head="parallel").sample(SEEN, 3)
    assert np.ptp(samples, axis=1).max() < 1e-4
    np.testing.assert_allclose(samples, -50, atol=3)


def test_slots_attend_both_ways_unless_causal_and_decoding_from_memory_is_the_same():
    body, slots, time = new_head("tokens", body="transformer").body, torch.randn(4, 6, SLOT_SIZE), torch.zeros(4, 1)
    prepared, other = body.prepare({"features": torch.randn(4, 5)}), slots.index_fill(1, torch.tensor(5), 1)
    assert (body(prepared, slots, time) - body(prepared, other, time))[:, 0].abs().max() > 1e-3
    whole, tensors = body(prepared, slots, time, causal=True), prepared | body.remember_prefix(prepared)
    torch.testing.assert_close(whole[:, :5], body(prepared, other, time, causal=True)[:, :5])
    for number in range(6):
        output, memory = body.next_slot(tensors, slots[:, [number]], torch.tensor([number]))
        tensors |= memory
        torch.testing.assert_close(output, whole[:, [number]])


@given(st.floats(-1, 1, width=32))
def test_uniform_bins_round_trip_within_half_a_bin_and_a_constant_value_stays(value):
    bins = Bins(ClonedConfig(), 2)
    bins.fit(torch.tensor([[[-1.0, 7]], [[1, 7]]]))
    chunks = torch.tensor([[[value, 7], [-1, 7], [1, 7]]])
    assert (bins.to_chunks(bins.to_tokens(chunks)) - chunks).abs().max() <= 1 / 255 + 1e-6


def test_adaptive_bins_are_filled_evenly_by_their_gaussian():
    torch.manual_seed(0)
    bins, chunks = Bins(ClonedConfig(grid="adaptive", bins=16), 2), torch.randn(40_000, 1, 2) * torch.tensor([3, 0]) + 1
    bins.fit(chunks)
    assert (bins.to_tokens(chunks)[:, 0].bincount() / 2500 - 1).abs().max() < 0.08
    assert bins.centres[1].tolist() == pytest.approx([1] * 16)


def test_picking_samples_the_softmax_and_zero_noise_takes_the_likeliest():
    torch.manual_seed(0)
    logits = torch.tensor([0.2, 0.5, 0.3]).log()
    tokens, _ = pick(logits.expand(20_000, -1), torch.randn(20_000))
    assert (tokens.bincount() / 20_000).tolist() == pytest.approx([0.2, 0.5, 0.3], abs=0.015)
    assert [float(each) for each in pick(logits, torch.tensor(0.0))] == pytest.approx([1, 0.5])


def test_no_mask_survives_discrete_diffusion_and_one_round_mixes_modes(two_modes, tmp_path):
    head = new_head("discrete-diffusion", rounds=3)
    given = {"features": torch.randn(4, 5), "noise": torch.randn(4, *head.noise_shape)}
    begin, unmask, _ = head.stages()
    kept = [(run_stages([begin, unmask._replace(repeats=count)], given)["certainty"] > 0).sum(1) for count in (1, 2, 3)]
    assert torch.stack(kept).T.tolist() == [[1, 3, 6]] * 4
    samples = train(two_modes, tmp_path / "run", head="discrete-diffusion", bins=32, rounds=1, steps=100).sample(
        SEEN, 200
    )
    assert (np.ptp(samples.reshape(200, -1), axis=1) > 50).mean() > 0.7


def test_besos_denoiser_is_optimal_for_gaussian_data_when_its_network_says_nothing():
    head, encoded = new_head("beso"), {"features": torch.zeros(20_000, 5)}
    for weight in head.body.out.parameters():
        torch.nn.init.zeros_(weight)
    point = torch.randn(20_000, 2, 3)
    denoised = head.denoise(head.body.prepare(encoded), point, torch.full((20_000, 1, 1), 0.3))
    torch.testing.assert_close(denoised, point * SPREAD**2 / (0.3**2 + SPREAD**2))
    loss = head.loss(encoded, point, Draws(20_000, slice(None), torch.device("cpu"))).mean()
    assert loss.item() == pytest.approx(1, abs=0.02)  # which its weighting is made for


def test_besos_guidance_extrapolates_from_no_goal_through_the_goal():
    features, noise = torch.randn(4, 5), torch.randn(4, 2, 3)

    def sample(guidance, goal=slice(3, 5), kept=1):
        encoded = {"features": features * torch.tensor([1, 1, 1, kept, kept])}
        return new_head("beso", goal, guidance=guidance, beso_steps=1)(encoded, noise)

    with_goal, without = sample(1), sample(1, kept=0)
    assert (with_goal - without).abs().max() > 1e-3
    torch.testing.assert_close(sample(3), without + 3 * (with_goal - without))
    torch.testing.assert_close(sample(3, goal=slice(0, 0)), with_goal)
