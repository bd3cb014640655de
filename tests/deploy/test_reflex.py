"""A reflex corrects every step wherever its policy runs, and a critic can rank a server's samples."""

import numpy as np
import pytest

import robopolicy
from robopolicy.contracts import Observation, Timing
from robopolicy.errors import UserError
from robopolicy.policy.saving import load_samples
from robopolicy.reflex import Reflex, plan_of
from robopolicy_datasets.dataset import open_dataset
from robopolicy_deploy.messages import Chunk
from robopolicy_deploy.playback import Playback


def against_motion(size, reach):
    """Each correction is -reach * tanh(how far that joint has moved), with no hidden layer and no cues."""
    return Reflex(np.ones(size, np.float32), np.full(size, reach, np.float32), (-np.eye(size), np.zeros(size)))


@pytest.fixture
def reflexive(scripted):
    """Its chunks ask the first joint to go to 30 degrees, which its reflex turns into 20."""
    policy = scripted()
    policy.script = lambda chunk: chunk * [0, 1, 1, 1, 1, 1] + [30, 0, 0, 0, 0, 0]
    policy.reflex = against_motion(6, [10, 0, 0, 0, 0, 0])
    policy.plan = lambda seen: np.pad(policy.sample(seen)[:, 0], ((0, 0), (0, 0), (0, 12))) - 99 * (np.arange(18) == 12)
    return policy


def test_the_reflex_goes_on_answering_while_the_policy_is_stalled():
    playback = Playback(Timing(1, 4, 2), 1, attempt=1, reflex=against_motion(1, 2))
    assert playback.next_action(np.zeros(1)) is None
    playback.submit(Chunk(playback.observed()[1], np.tile([10.0, 0.5, 0], (4, 1))))
    for state in np.linspace(-1, 1, 12):  # No other chunk ever comes.
        assert playback.next_action(np.array([state]))[0] == pytest.approx(9.5 - 2 * np.tanh(state))
        playback.observed()


def test_the_daemon_runs_a_served_policys_reflex(reflexive, served, tmp_path):
    robopolicy.deploy(served(reflexive), robot="sim", task="so101-reach", seconds=2, record=tmp_path)
    recorded = open_dataset(next(tmp_path.glob("*/meta")).parent)
    assert recorded.floats(recorded.episodes[0], "action")[-1, 0] == pytest.approx(20, abs=0.1)


def test_a_reflex_that_asks_far_too_much_stops_the_arm(reflexive, served):
    reflexive.reflex = against_motion(6, [1000, 0, 0, 0, 0, 0])
    assert robopolicy.deploy(served(reflexive), robot="sim", task="so101-reach", seconds=2).fault.name == "bad-action"


def test_a_damaged_reflex_is_refused_before_anything_moves(reflexive, served, cli):
    reflexive.reflex.layers[0][0, 0] = np.nan
    with pytest.raises(UserError, match="reflex gives no finite action"):
        robopolicy.load(served(reflexive))
    reflexive.reflex = against_motion(5, 1)
    assert cli("deploy", served(reflexive), "--robot", "sim", "--task", "so101-reach").refused("not (steps, 15)")


def test_a_critic_ranks_a_servers_samples(cloned_run, demonstrations, served, tmp_path, monkeypatch):
    policy, quick = robopolicy.load(cloned_run), {"offline_updates": 20, "width": 16, "batch_size": 16, "candidates": 4}
    address = served(policy)
    assert robopolicy.refine(address, data=[demonstrations], out=tmp_path / "run", **quick).method == "vgps"
    seen = load_samples(cloned_run, policy.spec)[:8]
    seen = Observation(seen.state, seen.images, episode=np.arange(8), step=np.arange(8))
    np.testing.assert_allclose(robopolicy.load(address).sample(seen, 4), policy.sample(seen, 4), atol=1e-3)

    with pytest.raises(UserError, match="ROBOPOLICY_SERVER"):
        robopolicy.load(tmp_path / "run")
    monkeypatch.setenv("ROBOPOLICY_SERVER", address)
    chosen, reflex = plan_of(robopolicy.load(tmp_path / "run"), seen)
    gaps = np.abs(chosen - policy.sample(seen)[:, 0]).max((1, 2))
    assert reflex is None and 1e-2 < gaps.max() < 90
