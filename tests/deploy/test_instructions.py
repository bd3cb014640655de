"""An instruction reaches a policy that reads one, through a server and through the daemon."""

import msgspec
import numpy as np
import pytest

import robopolicy
from robopolicy.contracts import Observation
from robopolicy.errors import UserError
from robopolicy.seeds import Purpose, episode_seeds
from robopolicy_datasets.dataset import open_dataset
from robopolicy_sims import make_task


@pytest.fixture
def reader(scripted):
    policy = scripted()
    policy.spec = msgspec.structs.replace(policy.spec, instructions=("Sweep.", "Wipe."))
    return policy


def test_a_server_passes_the_prompt_on_and_refuses_a_request_without_one(reader, served):
    address, seen = served(reader), Observation(np.zeros((1, 1, 6)))
    robopolicy.load(address, instruction="Wipe.").sample(seen)
    assert reader.seen[-1].instruction.tolist() == ["Wipe."]
    forgetful = robopolicy.load(address)
    forgetful.spec = msgspec.structs.replace(forgetful.spec, instructions=None)
    with pytest.raises(UserError, match=r"reports.*needs an instruction"):
        forgetful.sample(seen)


def test_an_arm_does_not_move_without_the_instruction(reader, served, cli, bench, arm_flags):
    assert cli("deploy", served(reader), *arm_flags, "--start", "--no-record").refused('"Sweep."', "--instruction")
    assert not bench.goal_count


def test_a_simulated_robot_tells_and_records_each_episodes_own(reader, served, tmp_path):
    robopolicy.deploy(served(reader), robot="sim", task="so101-language", seconds=1, record=tmp_path)
    task, ids = make_task("so101-language", 1, ()), np.arange(1)
    task.reset(ids, episode_seeds(Purpose.REPORT, 0, 1))
    (said,) = task.observe(ids).instruction
    assert reader.seen[-1].instruction.tolist() == [said]
    assert open_dataset(next(tmp_path.glob("*/meta")).parent).episodes[0].tasks == (said,)
