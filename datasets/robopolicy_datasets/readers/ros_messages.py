"""The numbers and pictures in ROS messages."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import cv2
import numpy as np

from robopolicy.arrays import Pixels
from robopolicy_datasets.readers.arrays import MAX_STEP_VALUES, decode_image, is_image

TEXT = ("text",)
_KNOWN = ("std_msgs/", "geometry_msgs/", "trajectory_msgs/msg/JointTrajectory", "control_msgs/msg/GripperCommand")
_SENSORS = ("JointState", "Image", "CompressedImage")
# Bytes a pixel, and OpenCV's conversion to RGB.
_ENCODINGS = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "8UC3": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "bayer_rggb8": (1, cv2.COLOR_BayerRGGB2RGB),
    "bayer_bggr8": (1, cv2.COLOR_BayerBGGR2RGB),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGBRG2RGB),
    "bayer_grbg8": (1, cv2.COLOR_BayerGRBG2RGB),
}


def is_known(message_type: str) -> bool:
    """Whether such a topic is read unasked. Logs, transforms and the like are not."""
    return message_type.startswith(_KNOWN) or message_type.removeprefix("sensor_msgs/msg/") in _SENSORS


def nanoseconds(time: Any) -> int:
    return int(time.sec) * 10**9 + int(time.nanosec)


def values(message: Any) -> Iterator[tuple[str, tuple[str, ...], int, Any]]:
    """Yield a suffix for the topic's name, the names of the values, their delay in nanoseconds, and the values."""
    kind = message.__msgtype__.rpartition("/")[2]
    if kind == "JointState":
        for quantity in ("position", "velocity", "effort"):
            if len(row := getattr(message, quantity)):
                named = len(message.name) == len(row)
                yield f"/{quantity}", tuple(message.name if named else map(str, range(len(row)))), 0, row.copy()
    elif kind == "JointTrajectory":
        for point in message.points:
            if len(point.positions) == len(message.joint_names) > 0:
                # A lone point is a target that is streamed, and counts from when it was sent.
                delay = nanoseconds(point.time_from_start) if len(message.points) > 1 else 0
                yield "/position", tuple(message.joint_names), delay, point.positions.copy()
    elif kind == "String":
        yield "", TEXT, 0, [message.data]
    elif kind not in _SENSORS and (numbers := dict(_numbers(message, ""))):
        yield "", tuple(numbers), 0, list(numbers.values())


def _numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        yield name, float(value)
    elif isinstance(value, np.ndarray) and len(value) <= MAX_STEP_VALUES:
        prefix = "" if name == "data" else f"{name}."
        yield from ((f"{prefix}{index}", float(item)) for index, item in enumerate(value))
    elif is_dataclass(value):
        for part in fields(value):
            if part.name not in ("header", "layout") and not part.name.isupper():
                yield from _numbers(getattr(value, part.name), f"{name}.{part.name}".lstrip("."))


def is_colour(message: Any) -> bool:
    if message.__msgtype__ == "sensor_msgs/msg/CompressedImage":
        return is_image(message.data[:8]) and "16" not in message.format
    return message.__msgtype__ == "sensor_msgs/msg/Image" and message.encoding in _ENCODINGS


def pixels(message: Any, topic: str) -> Pixels:
    if hasattr(message, "format"):
        image = decode_image(message.data.tobytes(), topic)
        # This says that the encoder, which expects BGR, was handed RGB.
        return image[..., ::-1] if message.format.endswith("compressed rgb8") else image
    depth, conversion = _ENCODINGS[message.encoding]
    rows = message.data.reshape(message.height, message.step)[:, : message.width * depth]
    image = rows.reshape(message.height, message.width, depth)
    return np.asarray(image if conversion is None else cv2.cvtColor(image, conversion), np.uint8)
