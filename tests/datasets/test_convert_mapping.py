import json
import struct
import zlib

import cv2
import numpy as np
import pytest

import robopolicy

MAPPING = """\
# Which key is what.
state: [obs/joints, "obs/pose[0:2]"]
action: cmd
state_names: [pan, jaw, x, y]
cameras:
  front: obs/on
bgr: front
reward: null
drop: [score]
gripper: {closed: 0, open: 100}
units: range
fps: 25
task: 1.10
"""


@pytest.fixture
def source(hdf5):
    arrays = {"cmd": [[5, 0], [5, 30], [5, 100]], "obs/joints": np.ones((3, 2)), "obs/pose": [[7, 8, 9]] * 3}
    arrays |= {"obs/on": np.full((3, 16, 16, 3), (0, 0, 255), np.uint8), "rewards": np.ones(3), "score": np.ones(3)}
    return hdf5("source.hdf5", {f"data/demo_0/{key}": array for key, array in arrays.items()})


@pytest.mark.parametrize(
    "content", [MAPPING.encode(), MAPPING.replace("\n", "\r\n").encode("utf-8-sig"), MAPPING.encode("utf-16")]
)
def test_a_mapping_file(tmp_path, source, converted, content):
    (tmp_path / "map.yaml").write_bytes(content)
    data = converted(source, "--mapping", tmp_path / "map.yaml", "--fps", 5, "--codec", "lossless")
    spec = data.report["spec"]
    assert (spec["state"], spec["fps"], spec["units"], data.tasks[0]) == (["pan", "jaw", "x", "y"], 5, "range", "1.10")
    assert data["observation.state"][0].tolist() == [1, 1, 7, 8]
    assert data.frames("front")[0, 0, 0].tolist() == [255, 0, 0]
    assert data.report["left_out"] == ["score"] and "extra.rewards" in data.report["mapping"]
    # Closed, 30% open and fully open all survive, and their meaning travels on.
    again = converted(data.root)
    assert again["action"][:, 1].tolist() == [0, 30, 100]
    assert again.meta("robopolicy")["mapping"]["gripper"] == {"closed": 0, "open": 100}


def test_the_mapping_is_printed_and_python_takes_the_same_flags(tmp_path, source, capsys):
    result = robopolicy.convert(
        source, tmp_path / "data", fps=5, action="cmd", state=["obs/pose[-1]"], camera="top=obs/on"
    )
    assert (result.spec.state, list(result.spec.cameras)) == (("",), ["top"])
    assert "observation.state <- obs/pose[-1]" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("acton: cmd", "Did you mean 'action'"),
        ("action: cmdd", "Did you mean 'cmd'"),
        ("action: cmd\naction: score", "'action' is given twice"),
        ("action: cmd[1:5]", "has 2 values"),
        ("action: cmd\nreward: cmd", "one number a step"),
        ("action: cmd\nstate_names: [a]", "has 1 names"),
        ("action: cmd\nbgr: side", "Unknown camera 'side'"),
        ("action: cmd\ndrop: scor", "Did you mean 'score'"),
        ("action: cmd\ncameras: {../up: obs/on}", "cannot be named"),
        ("action: cmd\nunits: inches", "inches"),
        ("action: cmd\nfps: 29.97", "fps"),
        ("- cmd", "field: value"),
        ("action: [cmd", "not valid YAML"),
        ("action: " + "[" * 2000, "not valid YAML"),
        ("", "No key looks like the action"),
    ],
)
def test_mistakes_in_a_mapping(tmp_path, source, refused, text, cause):
    (tmp_path / "map.yaml").write_text(text)
    assert cause in refused(source, "--mapping", tmp_path / "map.yaml", "--fps", 5)


def test_rlds_with_split_actions_packed_tensors_and_a_bgr_camera(tmp_path, converted, refused):
    """Laid out from the protobuf and TFRecord specifications."""
    import google_crc32c

    def field(number, data):
        size, length = len(data), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([number << 3 | 2]) + length + bytes([size]) + data

    def framed(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    def tensor(dtype, *shape, encoding="none"):
        return {"tensor": {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, "encoding": encoding}}

    def group(**features):
        return {"featuresDict": {"features": features}}

    def floats(*values):
        return field(2, field(1, np.array(values, "<f4").tobytes()))

    def strings(item):
        return field(1, field(1, item) * 2)

    action = group(world_vector=tensor("float32", 2), rotation_delta=tensor("float32"), gripper=tensor("float32"))
    image, depth = ({"image": {"dtype": "uint8", "shape": {"dimensions": [16, 16, size]}}} for size in (3, 1))
    seen = group(state=tensor("float64", 2, encoding="zlib"), wrist=image, depth=depth, instruction={"text": {}})
    steps = group(action=action, observation=seen, is_last=tensor("bool"), is_terminal=tensor("bool"))
    stored = {
        "action/gripper": floats(9, 9),
        "action/rotation_delta": floats(3, 3),
        "action/world_vector": floats(1, 2, 1, 2),
        "observation/state": strings(zlib.compress(np.array([0.25, 4]).tobytes())),
        "observation/wrist": strings(cv2.imencode(".png", np.full((16, 16, 3), (255, 0, 0), np.uint8))[1].tobytes()),
        "observation/depth": strings(cv2.imencode(".png", np.zeros((16, 16), np.uint8))[1].tobytes()),
        "observation/instruction": strings("pour café".encode()),
        "is_last": field(3, field(1, b"\0\1")),
        "is_terminal": field(3, field(1, b"\0\0")),
    }
    record = field(1, b"".join(field(1, field(1, f"steps/{key}".encode()) + field(2, stored[key])) for key in stored))
    folder = tmp_path / "toy/1.0.0"
    folder.mkdir(parents=True)
    (folder / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": steps}})))
    (folder / "dataset_info.json").write_text(json.dumps({"splits": [{"name": "train", "shardLengths": ["1"]}]}))
    shard = folder / "toy-train.tfrecord-00000-of-00001"
    shard.write_bytes(framed(struct.pack("<Q", len(record))) + framed(record))

    data = converted(tmp_path / "toy", "--fps", 3, "--bgr", "wrist", "--codec", "lossless")
    assert (data["action"][0].tolist(), data["observation.state"][1].tolist()) == ([1, 2, 3, 9], [0.25, 4])
    assert (data["next.done"].tolist(), data["next.truncated"].tolist()) == ([False, False], [False, True])
    assert (data.tasks[0], data.frames("wrist")[0, 0, 0].tolist()) == ("pour café", [255, 0, 0])
    assert data.report["left_out"] == ["observation/depth"]

    shard.write_bytes(shard.read_bytes().replace(b"pour", b"poor"))
    assert "checksum" in refused(folder, "--fps", 3)
