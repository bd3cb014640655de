"""ROS 1 bags, and ROS 2 bags in MCAP or SQLite, read without ROS. Each bag is an episode, aligned to one rate."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from robopolicy.arrays import Ints, Pixels
from robopolicy.errors import UserError, import_extra
from robopolicy_datasets.episode import Images, LazyFrames
from robopolicy_datasets.keymap import KeyMap
from robopolicy_datasets.readers import ros_messages
from robopolicy_datasets.readers.arrays import files_starting_with, natural_order
from robopolicy_datasets.source import Recording, Request, Source, parsing

_MAGIC = {".bag": b"#ROSBAG V2", ".mcap": b"\x89MCAP0\r\n", ".db3": b"SQLite format 3\0"}
_COMMANDS = ("command|cmd|action", "target|goal|desired|joint_trajectory", "leader|master|teleop")  # Best first.
_SECOND = 10**9  # Times are whole nanoseconds.
_MAX_STEPS = 10**7


def _bags(path: Path) -> list[Path]:
    """A ROS 2 bag is a folder with a metadata.yaml, or a file without one."""
    described = (file for depth in range(3) for file in path.glob("*/" * depth + "metadata.yaml"))
    folders = [file.parent for file in described if b"rosbag2_bagfile_information" in file.read_bytes()]
    files = (file for suffix, magic in _MAGIC.items() for file in files_starting_with(magic, path, [suffix], depth=3))
    return natural_order({*folders, *(file for file in files if file.parent not in folders)})


def recognises(path: Path) -> bool:
    return bool(_bags(path))


@contextmanager
def _opened(bag: Path) -> Iterator[Any]:
    library, types = import_extra("rosbags.highlevel", "ros"), import_extra("rosbags.typesys", "ros")
    # Damage surfaces as the errors of every storage and compression library below this one.
    with parsing(bag, Exception), TemporaryDirectory() as scratch:
        named = bag
        for suffix, magic in _MAGIC.items():  # The library goes by the suffix.
            if bag.is_file() and bag.suffix != suffix and files_starting_with(magic, bag):
                named = Path(scratch, f"bag{suffix}")
                named.symlink_to(bag.resolve())
        with library.AnyReader([named], default_typestore=types.get_typestore(types.Stores.LATEST)) as reader:
            yield reader


@dataclass
class _Series:
    """The messages behind one key, or behind one set of its joints."""

    logged: list[int] = field(default_factory=list)
    stamped: list[int] = field(default_factory=list)
    rows: list[Any] = field(default_factory=list)

    def times(self) -> Ints:
        """When each was captured; or when it was logged, where its stamp is absent or from another clock."""
        logged, stamped = np.array(self.logged), np.array(self.stamped)
        return np.maximum.accumulate(stamped if (abs(stamped - logged) < _SECOND).all() else logged)


@dataclass
class _Bag:
    path: Path
    values: dict[str, dict[tuple[str, ...], _Series]]  # by key, then by the names of the dimensions
    cameras: dict[str, _Series]
    unread: list[str]

    def names(self, key: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(chain.from_iterable(self.values[key])))

    def times(self, key: str) -> list[Ints]:
        return [
            series.times() for series in ([self.cameras[key]] if key in self.cameras else self.values[key].values())
        ]


def _scan(path: Path, asked: set[str]) -> _Bag:
    """Read a bag's values, and only the times of its images."""
    bag = _Bag(path, {}, {}, [])
    with _opened(path) as reader:
        topics = sorted({connection.topic for connection in reader.connections})
        wanted = [item for item in reader.connections if ros_messages.is_known(item.msgtype) or item.topic in asked]
        for connection, logged, data in reader.messages(wanted) if wanted else ():
            topic, message = connection.topic, reader.deserialize(data, connection.msgtype)
            stamp = getattr(getattr(message, "header", None), "stamp", None)
            stamped = ros_messages.nanoseconds(stamp) if stamp else logged
            found = [(bag.cameras.setdefault(topic, _Series()), 0, None)] if ros_messages.is_colour(message) else []
            for suffix, names, delay, row in ros_messages.values(message):
                series = bag.values.setdefault(topic + suffix, {}).setdefault(names, _Series())
                while not found and series.logged and series.logged[-1] > logged:  # A new trajectory ends the last.
                    del series.logged[-1], series.stamped[-1], series.rows[-1]
                found.append((series, delay, row))
            for series, delay, row in found:
                series.logged.append(logged + delay)
                series.stamped.append(stamped + delay)
                series.rows.append(row)
    bag.values = dict(sorted(bag.values.items()))
    bag.cameras = dict(sorted(bag.cameras.items()))
    bag.unread = [topic for topic in topics if not any(key.startswith(topic) for key in (*bag.values, *bag.cameras))]
    return bag


def read(path: Path, request: Request) -> Source:
    bags, asked = _bags(path), request.keys
    named = {key.partition("[")[0] for key in (*(asked.state or ()), *(asked.action or ()))}
    first = _scan(bags[0], named)
    if not first.values:
        raise UserError(
            f"{bags[0]} has no joint states. Name the topics to read with --state and --action. "
            f"Its topics are: {', '.join([*first.cameras, *first.unread]) or '(none)'}."
        )
    if not asked.fps:
        times = {key: np.unique(np.concatenate(first.times(key))) for key in (*first.values, *first.cameras)}
        rates = ", ".join(
            f"{key} {_SECOND / _period(stamps):.3g} Hz" for key, stamps in times.items() if len(stamps) > 1
        )
        raise UserError(f"ROS topics have no common rate ({rates}). Choose the rate to align them to with --fps N.")
    offered = [key for key in first.values if not key.endswith(("/velocity", "/effort"))]
    offered = [key for key in offered if key not in (asked.drop or ()) and first.names(key) != ros_messages.TEXT]
    commands = [[key for key in offered if re.search(pattern, key)] for pattern in _COMMANDS]
    defaults = KeyMap(
        state=tuple(key for key in offered if key.endswith("/position") and key not in chain(*commands)),
        action=tuple(next(filter(None, commands), [])),
        instruction=next((key for key in first.values if re.search("(instruction|task|prompt)$", key)), None),
    )
    keys = asked.over(defaults)
    # A joint is found by its name, and a command lists the joints in the order that the state does.
    order = [name for key in (*defaults.state, *first.values) for name in first.names(key)]  # type: ignore[misc]
    names = {key: first.names(key) for key in first.values}
    names |= {key: tuple(sorted(names[key], key=order.index)) for key in names if key.endswith("/position")}
    notes: list[str] = []
    scanned = chain([first], (_scan(bag, named) for bag in bags[1:]))
    return Source(
        format="ROS bags",
        recordings=(_aligned(bag, keys, names, notes) for bag in scanned),
        count=len(bags),
        keys=defaults,
        names={key: listed for key, listed in names.items() if not listed[0].isdigit()},
        notes=notes,
    )


def _period(times: Ints) -> int:
    return max(int(np.median(np.diff(times))), 1) if len(times) > 1 else 1


def _pick(times: Ints, ticks: Ints, step: int, is_command: bool) -> Ints:
    """Which message stands for each tick: the last one seen by then, or the first command given within that step."""
    slack = min(_period(times), step) // 4  # Without it, jitter at the dataset's own rate repeats and skips messages.
    latest = np.maximum(np.searchsorted(times, ticks + slack, "right") - 1, 0)
    following = np.minimum(np.searchsorted(times, ticks - slack), len(times) - 1)
    return np.where(is_command & (times[following] < ticks + step - slack), following, latest)


def _aligned(bag: _Bag, keys: KeyMap, names: dict[str, tuple[str, ...]], notes: list[str]) -> Recording:
    """Steps run from when every topic in use has spoken until the first of the observed ones stops."""
    state, action = ({key.partition("[")[0] for key in listed or ()} for listed in (keys.state, keys.action))
    cameras = (keys.cameras or {}).values() if "cameras" in keys.given() else bag.cameras
    present = {*bag.values, *bag.cameras} - set(keys.drop or ())
    used = {key: bag.times(key) for key in {*state, *action, *cameras} & present}
    used = used or {key: bag.times(key) for key in bag.values}
    observed = {key: times for key, times in used.items() if key in state or key not in action} or used
    fps, step = keys.fps or 1, _SECOND // (keys.fps or 1)
    start = max((times[0] for group in used.values() for times in group), default=0)
    stop = min((max(times[-1] for times in group) for group in observed.values()), default=-step)
    steps = (stop - start + step // 100) * fps // _SECOND + 1
    if used and not 0 < steps < _MAX_STEPS:
        raise UserError(f"The topics {', '.join(sorted(used))} of {bag.path} do not share a plausible span of time.")
    ticks = start + np.arange(max(steps, 0)) * _SECOND // fps
    span = np.ptp(np.concatenate([[start], *chain(*observed.values())]))
    if span - (stop - start) > _SECOND and used:
        shared = f"{(stop - start) / _SECOND:.1f} s of the {span / _SECOND:.1f} s in {bag.path.name}"
        notes.append(f"Only {shared} are kept: a topic starts late or stops early. --drop leaves one out.")
    for key, (times, *_) in sorted(observed.items()):
        gap = np.diff(times[(times >= start) & (times <= stop)]).max(initial=0)
        if gap > 3 * max(step, _period(times)):
            notes.append(f"{key} is silent for {gap / _SECOND:.2f} s in {bag.path.name}, and its last message is held.")
    pick = partial(_pick, ticks=ticks, step=step)
    values = {
        key: _column(bag, key, names[key], partial(pick, is_command=key in action - state))
        for key in bag.values
        if key in names
    }
    frames: dict[str, Images] = {
        topic: LazyFrames(range(len(ticks)), partial(_frames, bag.path, topic, pick(series.times(), is_command=False)))
        for topic, series in bag.cameras.items()
    }
    return Recording(name=bag.path.name, values=values, cameras=frames, unread=bag.unread)


def _column(bag: _Bag, key: str, names: tuple[str, ...], pick: Any) -> NDArray[Any]:
    """A topic may carry different joints in different messages, and in any order."""
    if set(bag.names(key)) != set(names):
        raise UserError(
            f"{key} has {', '.join(bag.names(key))} in {bag.path}, but {', '.join(names)} in the first bag."
        )
    groups = [(listed, series.times(), np.array(series.rows)) for listed, series in bag.values[key].items()]
    columns = []
    for name in names:
        times = np.concatenate([times for listed, times, _ in groups if name in listed])
        values = np.concatenate([rows[:, listed.index(name)] for listed, _, rows in groups if name in listed])
        order = np.argsort(times, kind="stable")
        columns.append(values[order][pick(times[order])])
    return np.stack(columns, axis=1)


def _frames(bag: Path, topic: str, picked: Ints, rows: range) -> Iterator[Pixels]:
    repeats = np.bincount(picked[rows.start : rows.stop])
    with _opened(bag) as reader:
        messages = reader.messages([connection for connection in reader.connections if connection.topic == topic])
        for count, (connection, _, data) in zip(repeats, messages, strict=False):
            if count:
                yield from [ros_messages.pixels(reader.deserialize(data, connection.msgtype), topic)] * count
