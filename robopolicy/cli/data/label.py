"""`robopolicy data label`."""

from pathlib import Path
from typing import Literal

import msgspec

from robopolicy.cli.arguments import PathArgument
from robopolicy.errors import UserError
from robopolicy_datasets.dataset import open_dataset
from robopolicy_datasets.label_sheet import Label, read_labels
from robopolicy_datasets.labels import write_labels


class Labelled(msgspec.Struct):
    dataset: Path
    labels: dict[int, Label]  # by episode

    def __rich__(self) -> str:
        outcomes = [label.success for label in self.labels.values()]
        counts = f": {outcomes.count(True)} succeeded and {outcomes.count(False)} failed"
        return f"Labelled {len(outcomes)} episodes of {self.dataset}{counts if set(outcomes) != {None} else ''}."


def label(
    dataset: PathArgument,
    /,
    *,
    csv: PathArgument | None = None,
    all: Literal["success", "failure"] | None = None,
    overwrite: bool = False,
) -> Labelled:
    """Mark episodes with success and reward, in the dataset itself.

    Args:
        dataset: a LeRobot dataset, v2.0 to v3.0.
        csv: a sheet with the columns episode (from 0) and success, reward or both. Reward is 1 or 0 unless given.
        all: the outcome of every episode that the sheet does not label.
        overwrite: replace labels that the dataset already has.
    """
    if csv is None and all is None:
        raise UserError("Give the labels: --csv FILE, or --all success, or --all failure.")
    source = open_dataset(Path(dataset))
    labels = {} if csv is None else read_labels(Path(csv))
    if all is not None:
        for episode in source.episodes:
            given = labels.get(episode.index, Label())
            if given.success is None:
                labels[episode.index] = Label(all == "success", given.reward)
    write_labels(source, labels, overwrite=overwrite)
    return Labelled(source.root, dict(sorted(labels.items())))
