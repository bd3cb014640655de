import json
import os
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robopolicy_datasets.dataset import open_dataset
from robopolicy_datasets.decoding import decode

os.environ["HF_HUB_OFFLINE"] = "1"  # LeRobot asks the Hub for any dataset that it fails to open.


@dataclass
class Stored:
    """A LeRobot dataset on disk, for looking into."""

    root: Path
    report: dict | None = None

    def meta(self, name):
        return json.loads((self.root / "meta" / f"{name}.json").read_text())

    def __getitem__(self, column):
        tables = [pq.read_table(file, columns=[column]) for file in sorted(self.root.glob("data/*/*.parquet"))]
        return np.array(pa.concat_tables(tables)[column].to_pylist())

    @property
    def lengths(self):
        return [entry.length for entry in open_dataset(self.root).episodes]

    @property
    def tasks(self):
        texts = open_dataset(self.root).tasks
        return [texts[number] for number in self["task_index"]]

    def frames(self, camera, episode=0):
        dataset = open_dataset(self.root)
        return np.stack(list(decode(dataset.clip(dataset.episodes[episode], camera))))

    def in_lerobot(self, **options):
        from lerobot.datasets import LeRobotDataset

        return LeRobotDataset("local/test", root=self.root, video_backend="pyav", **options)


@pytest.fixture
def stored():
    return Stored


@pytest.fixture
def converted(cli, stored, tmp_path):
    """Run `data convert` into a new folder, and expect it to succeed."""

    def run(source, *flags):
        output = tmp_path / "converted" / str(len(list(tmp_path.glob("converted/*"))))
        outcome = cli("data", "convert", source, output, "--json", *flags)
        assert outcome.status == 0, outcome.err
        return stored(output, outcome.json)

    return run


@pytest.fixture
def refused(cli, tmp_path):
    """Run `data convert`, expect one message and nothing left on disk, and return the message."""

    def run(source, *flags):
        outcome = cli("data", "convert", source, tmp_path / "refused" / "dataset", *flags)
        assert (outcome.status, outcome.out, outcome.err.count("error: ")) == (2, "", 1), outcome.err
        assert not list(tmp_path.glob("refused/*"))
        return outcome.err.partition("error: ")[2]

    return run


@pytest.fixture
def hdf5(tmp_path):
    """Write arrays by path; a key such as "data@env_args" is an attribute, stored as JSON if it is a dict."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            for key, value in content.items():
                group, is_attribute, attribute = key.partition("@")
                if is_attribute:
                    holder = file.require_group(group or "/")
                    holder.attrs[attribute] = json.dumps(value) if isinstance(value, dict) else value
                else:
                    file[key] = value
        return path

    return write
