"""Bags written by rosbags, and by Foxglove's own MCAP writer."""

import cv2
import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

START, SECOND = 1_700_000_000 * 10**9, 10**9


class Bag:
    def __init__(self, kind):
        self.kind, self.messages = kind, []
        self.store = get_typestore(Stores.ROS1_NOETIC if kind == "ros1" else Stores.ROS2_HUMBLE)

    def make(self, name, /, **fields):
        return self.store.types[name.replace("/", "/msg/")](**fields)

    def add(self, topic, name, time, /, latency=0.0, **fields):
        stamp = START + round(time * SECOND)
        if not name.startswith("std_msgs"):
            moment = self.make("builtin_interfaces/Time", sec=stamp // SECOND, nanosec=stamp % SECOND)
            counted = {"seq": 0} if self.kind == "ros1" else {}
            fields["header"] = self.make("std_msgs/Header", stamp=moment, frame_id="", **counted)
        self.messages.append((stamp + round(latency * SECOND), topic, self.make(name, **fields)))

    def joints(self, topic, time, **positions):
        values = {"position": np.array(list(positions.values()), float), "velocity": np.zeros(0), "effort": np.zeros(0)}
        self.add(topic, "sensor_msgs/JointState", time, name=list(positions), **values)

    def save(self, path):
        path.parent.mkdir(exist_ok=True)
        if self.kind == "ros1":
            writer, serialize = rosbag1.Writer(path), self.store.serialize_ros1
        else:
            plugin = rosbag2.StoragePlugin[self.kind]
            writer, serialize = rosbag2.Writer(path, version=9, storage_plugin=plugin), self.store.serialize_cdr
        with writer:
            types = {topic: message.__msgtype__ for _, topic, message in self.messages}
            connections = {topic: writer.add_connection(topic, types[topic], typestore=self.store) for topic in types}
            for time, topic, message in sorted(self.messages, key=lambda item: item[0]):
                writer.write(connections[topic], time, serialize(message, types[topic]))
        return path


def teleoperation(kind):
    """Every value is the time that it was captured at, so alignment can be read off."""
    bag = Bag(kind)
    bag.add("/task", "std_msgs/String", 0.5, data="stack")
    for tick in range(101):
        time = tick / 100
        positions = {"pan": time, "jaw": -time}
        bag.joints("/joint_states", time, **dict(sorted(positions.items(), reverse=tick % 2 == 0)))
    for tick in range(50):
        time = 0.01 + tick / 50
        bag.joints("/leader/joint_states", time, jaw=-time, pan=time)
    for tick in range(6, 31):
        bgr = np.full((16, 16, 3), (0, tick, 255), np.uint8)
        padded = np.pad(bgr.reshape(16, 48), ((0, 0), (0, 4))).ravel()
        raw = {"height": 16, "width": 16, "encoding": "bgr8", "is_bigendian": 0, "step": 52, "data": padded}
        bag.add("/front/image_raw", "sensor_msgs/Image", tick / 30, latency=0.08, **raw)
        bag.add("/front/depth", "sensor_msgs/Image", tick / 30, **raw | {"encoding": "16UC1"})
        png = cv2.imencode(".png", bgr)[1]
        bag.add("/wrist/image_raw/compressed", "sensor_msgs/CompressedImage", tick / 30, format="png", data=png)
    return bag


@pytest.mark.parametrize("kind", ["ros1", "MCAP", "SQLITE3"])
def test_topics_are_aligned_to_one_rate(tmp_path, converted, kind):
    for name in ("run_1", "run_2"):
        teleoperation(kind).save(tmp_path / "bags" / name)
    data = converted(tmp_path / "bags", "--fps", 10, "--codec", "lossless")
    times = np.arange(2, 11) / 10  # The cameras start last.
    assert data.lengths == [9, 9] and set(data.tasks) == {"stack"}
    assert data.report["spec"]["state"] == data.report["spec"]["action"] == ["pan", "jaw"]
    assert np.allclose(data["observation.state"][:9], np.c_[times, -times])
    assert np.allclose(data["action"][:8], np.c_[times + 0.01, -times - 0.01][:8])
    for camera in ("front", "wrist"):
        assert data.frames(camera, 1)[:, 0, 0].tolist() == [[255, tick, 0] for tick in range(6, 31, 3)]
    assert data.report["left_out"] == ["/front/depth"]


def test_jitter_neither_repeats_nor_skips_and_a_silence_is_reported(tmp_path, converted):
    bag, jitter = Bag("MCAP"), np.random.default_rng(0).uniform(-0.003, 0.003, 60)
    for tick in [*range(40), *range(50, 60)]:
        bag.joints("/joint_states", tick / 30 + jitter[tick], pan=tick)
        bag.joints("/joint_command", tick / 30 + jitter[tick] + 0.001, pan=tick)
    data = converted(bag.save(tmp_path / "bag"), "--fps", 30)
    assert data["observation.state"][:51].tolist() == data["action"][:51].tolist() == [*range(40), *[39] * 10, 50]
    assert "/joint_states/position is silent for 0.3" in data.report["notes"][0]


def test_a_topic_that_stops_early_is_reported(tmp_path, converted):
    bag = teleoperation("MCAP")
    bag.joints("/joint_states", 5, pan=0, jaw=0)
    assert "Only 0.8 s of the 5.0 s" in converted(bag.save(tmp_path / "bag"), "--fps", 10).report["notes"][0]


def test_joints_from_two_publishers_and_a_replaced_trajectory(tmp_path, converted):
    bag = Bag("MCAP")
    for tick in range(6):
        bag.joints("/joint_states", tick / 10, pan=tick)
        bag.joints("/joint_states", tick / 10, jaw=-tick)
    unused = dict.fromkeys(("velocities", "accelerations", "effort"), np.zeros(0))
    for time, first in ((0, 10.0), (0.25, 20.0)):
        delays = [bag.make("builtin_interfaces/Duration", sec=0, nanosec=step * SECOND // 10) for step in range(6)]
        points = [
            bag.make(
                "trajectory_msgs/JointTrajectoryPoint",
                positions=np.array([first + step]),
                time_from_start=delay,
                **unused,
            )
            for step, delay in enumerate(delays)
        ]
        bag.add("/arm/joint_trajectory", "trajectory_msgs/JointTrajectory", time, joint_names=["pan"], points=points)
    data = converted(bag.save(tmp_path / "bag"), "--fps", 10)
    assert data["observation.state"][3].tolist() == [3, -3]
    assert data["action"].tolist() == [10, 11, 12, 21, 22, 23]


def test_an_mcap_file_with_a_message_type_of_its_own(tmp_path, converted, refused):
    from mcap_ros2.writer import Writer

    with (tmp_path / "run.mcap").open("wb") as file, Writer(file) as writer:
        schema = writer.register_msgdef("lab_msgs/msg/Arm", "float64[] joints\nfloat32 jaw")
        for tick in range(5):
            writer.write_message("/arm", schema, {"joints": [tick, 2 * tick], "jaw": 0.5}, START + tick * SECOND // 10)
    assert "/arm" in refused(tmp_path / "run.mcap", "--fps", 10)
    data = converted(
        tmp_path / "run.mcap", "--fps", 10, "--state", "/arm", "--action", "/arm[0:2]", "--action-shift", 1
    )
    assert data.report["spec"]["state"] == ["joints.0", "joints.1", "jaw"]
    assert (data["observation.state"][3].tolist(), data["action"][3].tolist()) == ([3, 6, 0.5], [4, 8])


def test_it_asks_for_the_rate_and_for_the_action(tmp_path, refused):
    assert "/joint_states/position 100 Hz" in refused(teleoperation("ros1").save(tmp_path / "a.bag"))
    bag = Bag("ros1")
    bag.joints("/joint_states", 0, pan=1)
    assert "--action" in refused(bag.save(tmp_path / "b.bag"), "--fps", 10)


@pytest.mark.parametrize("kind", ["ros1", "MCAP", "SQLITE3"])
def test_a_truncated_bag(tmp_path, refused, kind):
    path = teleoperation(kind).save(tmp_path / "bag")
    file = path if path.is_file() else next(path.glob("bag*"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert "damaged" in refused(path, "--fps", 10)
