import hashlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import robopolicy
from robopolicy.contracts import Observation
from robopolicy.engines import has_bf16
from robopolicy.errors import UserError
from robopolicy.policy.saving import load_samples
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


def test_layers_are_spared_to_meet_a_tighter_limit_and_one_out_of_reach_is_refused(tmp_path, cloned_run, bundle_folder):
    seen = load_samples(cloned_run, robopolicy.load(cloned_run).spec)
    all_int8 = np.abs(robopolicy.load(bundle_folder).sample(seen) - robopolicy.load(cloned_run).sample(seen))[:, 0, :8]
    limit = float(all_int8.mean(axis=(0, 1)).max() / 2)
    exported = robopolicy.export_bundle(cloned_run, out=tmp_path / "tight", precision="int8", max_error=limit)
    assert 0 < exported.int8_share < 1 and max(exported.mean_error.values()) < limit
    with pytest.raises(UserError, match="times the limit"):
        robopolicy.export_bundle(cloned_run, out=tmp_path / "never", max_error=1e-12)
    assert [path.name for path in tmp_path.iterdir()] == ["tight"]


def test_a_bf16_bundle_runs_on_openvino_with_its_telemetry_left_out(tmp_path, cloned_run, large_frames):
    if not has_bf16():
        pytest.skip("this CPU has no bf16")
    assert robopolicy.export_bundle(cloned_run, out=tmp_path / "bundle", precision="bf16").precision == "bf16"
    ours, expected = (robopolicy.load(path).sample(large_frames) for path in (tmp_path / "bundle", cloned_run))
    assert 1e-4 < np.abs(ours - expected).max() < 1 and "openvino_telemetry" not in sys.modules


def test_weights_that_are_not_finite_are_never_exported(tmp_path, cloned_run):
    run = shutil.copytree(cloned_run, tmp_path / "run")
    weights = load_file(run / "policy.safetensors")
    save_file(weights | {"head.body.out.1.bias": weights["head.body.out.1.bias"] * np.nan}, run / "policy.safetensors")
    with pytest.raises(UserError, match="not finite"):
        robopolicy.export_bundle(run, out=tmp_path / "bundle")
