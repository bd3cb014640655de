"""How fast recipes train, and in how much memory, on a GPU if there is one.

python benchmarks/recipes.py DATASET RECIPE... [--set NAME=VALUE ...]
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

STEPS = 50  # that are timed, after as many to warm up


def measure(recipe: str, data: Path, settings: dict) -> dict:
    import torch

    import robopolicy
    from robopolicy.training.tracking import Tracker

    times = []
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(Tracker, "log", lambda *_: times.append(time.monotonic())),
    ):
        robopolicy.train(recipe, data=[data], out=out, **settings, steps=2 * STEPS)
        batch_size = json.loads(Path(out, "run.json").read_text())["settings"]["batch_size"]
    return {
        "recipe": recipe,
        "samples_a_second": round(STEPS * batch_size / (times[1] - times[0])),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
        "gpu_peak_mb": torch.cuda.max_memory_allocated() // 10**6 if torch.cuda.is_available() else None,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--set", nargs="+", default=[])
    arguments = parser.parse_args()
    for name in arguments.recipes:
        with ProcessPoolExecutor(1) as fresh:
            fields = dict(pair.split("=", 1) for pair in arguments.set)
            print(json.dumps(fresh.submit(measure, name, arguments.data, fields).result()), flush=True)
