"""One reader a format. Each module has `recognises(path)`, which looks at content, and `read(path, request)`."""

from importlib import import_module
from pathlib import Path

from robopolicy.errors import UserError
from robopolicy_datasets.source import Request, Source

READERS = {
    "lerobot": "LeRobot v2.0, v2.1 and v3.0",
    "replay_buffer": "diffusion_policy and UMI zarr",
    "rlds": "RLDS",
    "robomimic": "robomimic, MimicGen, LIBERO, Isaac Lab and robosuite HDF5",
    "aloha": "ALOHA HDF5",
    "d4rl": "D4RL",
    "minari": "Minari",
    "ros": "ROS bags and MCAP",
}
"""What each module reads, in the order that they are asked."""


def open_source(path: Path, request: Request) -> Source:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
        raise UserError(f"{path} is empty.")
    for name in READERS:
        reader = import_module(f"{__name__}.{name}")
        if reader.recognises(path):
            source: Source = reader.read(path, request)
            return source
    names = import_module(f"{__name__}.hdf5").top_level_names(path)
    found = f" It is HDF5, and holds: {', '.join(names[:10])}." if names else ""
    raise UserError(f"{path} is in no format that robopolicy reads.{found} Those are: {'; '.join(READERS.values())}.")
