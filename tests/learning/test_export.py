import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import robopolicy
from robopolicy.contracts import Observation
from robopolicy.errors import UserError
from robopolicy_sims import make_task


@pytest.fixture(scope="module")
def large_frames():
    """Observations that export has not seen, from cameras of another size."""
    task, ids = make_task("so101-pick-place", 8, {"wrist": (96, 128), "front": (96, 128)}), np.arange(8)
    task.reset(ids, ids)
    frame = task.observe(ids)
    return Observation(frame.state, frame.images, episode=ids, step=ids)


def test_an_fp32_bundle_gives_the_runs_samples(tmp_path, cloned_run, demonstrations, large_frames):
    robopolicy.export_bundle(cloned_run, out=tmp_path / "bundle", precision="fp32", data=demonstrations)
    ours, expected = (robopolicy.load(path).sample(large_frames, 3) for path in (tmp_path / "bundle", cloned_run))
    assert ours.shape == (8, 3, 16, 6) and np.ptp(ours, axis=1).max() > 1
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_an_int8_bundle_holds_int8_weights_and_stays_within_a_degree(bundle_folder, cloned_run, large_frames):
    tensors = [tensor for path in bundle_folder.glob("*.onnx") for tensor in onnx.load(path).graph.initializer]
    in_int8 = sum(np.prod(tensor.dims) for tensor in tensors if tensor.data_type == onnx.TensorProto.INT8)
    assert in_int8 > 0.5 * sum(np.prod(tensor.dims) for tensor in tensors)
    ours, expected = (robopolicy.load(path).sample(large_frames) for path in (bundle_folder, cloned_run))
    assert 0 < np.abs(ours - expected)[:, :, :8].max() < 1


def test_a_bundle_holds_no_path_of_the_machine_that_made_it(bundle_folder):
    checkout = str(Path(robopolicy.__file__).parent).encode()
    assert not [path.name for path in bundle_folder.iterdir() if checkout in path.read_bytes()]


def test_a_changed_or_missing_graph_is_refused(tmp_path, bundle_folder):
    copy = shutil.copytree(bundle_folder, tmp_path / "copy")
    (copy / "head.onnx").write_bytes((copy / "head.onnx").read_bytes()[:-1])
    with pytest.raises(UserError, match=r"head\.onnx is missing or has changed"):
        robopolicy.load(copy)


def test_a_bundle_that_does_not_reproduce_its_reference_actions_is_refused(tmp_path, bundle_folder):
    copy = shutil.copytree(bundle_folder, tmp_path / "copy")
    path, manifest = copy / "reference.safetensors", json.loads((copy / "manifest.json").read_text())
    reference = load_file(path)
    save_file(reference | {"actions": reference["actions"] + np.float32([0, 0, 3, 0, 0, 0])}, path)
    manifest["sha256"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="does not reproduce its reference actions"):
        robopolicy.load(copy)
