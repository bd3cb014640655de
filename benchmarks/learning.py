"""The demo on several seeds, or PushT from the human demonstrations, through the command line.

python benchmarks/learning.py demo [--seeds 0 1 2] [--keep FOLDER]
python benchmarks/learning.py pusht --source pusht_cchi_v7_replay.zarr [--seeds 0]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from memory import MemoryWatch


def run(*words: object) -> tuple[dict, float, int]:
    """The command's result, its seconds and its peak memory in MB."""
    started = time.monotonic()
    command = [Path(sys.executable).with_name("robopolicy"), *map(str, words), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        memory = MemoryWatch(process.pid)
        output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{words[0]} failed.")
    return json.loads(output), time.monotonic() - started, memory.peak_mb


def summary(evaluation: dict) -> list[dict]:
    return [{name: value for name, value in policy.items() if name != "outcomes"} for policy in evaluation["policies"]]


def demo(folder: Path, seed: int) -> dict:
    result, seconds, peak = run("demo", "--out", folder, "--seed", seed)
    export = {name: result["export"][name] for name in ("bytes", "latency_ms", "int8_share")}
    return {
        "policies": summary(result["evaluation"]),
        **export,
        "stages": result["seconds"],
        "seconds": seconds,
        "peak_mb": peak,
    }


def pusht(folder: Path, seed: int, source: Path) -> dict:
    data, cloned, refined = folder / "data", folder / "bc", folder / "refined"
    steps = {
        "convert": run("data", "convert", source, data, "--fps", 10),
        "train": run("train", "pusht", "--data", data, "--out", cloned, "--seed", seed),
        "refine": run("refine", cloned, "--task", "pusht", "--out", refined, "--seed", seed),
        "eval": run("eval", cloned, refined, "--task", "pusht", "--episodes", 500, "--seed", seed),
    }
    stages = {name: seconds for name, (_, seconds, _) in steps.items()}
    peak = max(peak for _, _, peak in steps.values())
    return {"policies": summary(steps["eval"][0]), "stages": stages, "seconds": sum(stages.values()), "peak_mb": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["demo", "pusht"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--source", type=Path, help="for pusht, the published demonstrations")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in arguments.seeds:
            folder = (arguments.keep or Path(scratch)) / f"{arguments.job}{seed}"
            result = demo(folder, seed) if arguments.job == "demo" else pusht(folder, seed, arguments.source)
            print(json.dumps({"seed": seed, **result}), flush=True)


if __name__ == "__main__":
    main()
