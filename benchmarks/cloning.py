"""lerobot-train for an hour against `robopolicy train`, on one dataset and the same cores. Then `refine` on its ACT.

python benchmarks/cloning.py FOLDER [--minutes 60] [--parts peer ours refine]

Each part writes FOLDER/<part>.json. Pin the cores with taskset.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from learning import run, summary

TASK, DEMONSTRATIONS, STARTS = "so101-pick-place", 200, 500
CHECKPOINTS = 4
# ACT is LeRobot's fastest policy on a CPU. These settings are faster than its defaults, and suit a short run.
ACT = {
    "policy.type": "act",
    "policy.device": "cpu",
    "policy.chunk_size": 16,
    "policy.n_action_steps": 8,
    "policy.dim_model": 128,
    "policy.dim_feedforward": 512,
    "policy.n_encoder_layers": 2,
    "policy.use_vae": "false",
    "policy.dropout": 0,
    "policy.push_to_hub": "false",
    "trackio.enable": "false",
    "num_workers": 0,
    "batch_size": 32,
    "accelerator.mixed_precision": "bf16",
    "use_policy_training_preset": "false",
    "optimizer.type": "adamw",
    "optimizer.lr": 3e-4,
    "optimizer.weight_decay": 1e-4,
    "scheduler.type": "cosine_annealing_with_warmup",
    "scheduler.num_warmup_steps": 200,
}


def imagenet_weights(folder: Path) -> Path:
    """A TORCH_HOME that holds torchvision's ResNet-18, taken from timm's copy on the Hub."""
    import timm
    import torch

    file = folder / "torch/hub/checkpoints/resnet18-f37072fd.pth"
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        torch.save(timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict(), file)
    return folder / "torch"


def lerobot_train(folder: Path, out: str, settings: dict) -> tuple[float, float]:
    """Its seconds, and the seconds of a step once it has warmed up."""
    data = {"dataset.repo_id": "local/data", "dataset.root": folder / "data", "output_dir": folder / out}
    flags = [f"--{name}={value}" for name, value in (data | settings).items()]
    environment = os.environ | {"TORCH_HOME": str(imagenet_weights(folder))}
    log, started = folder / f"{out}.log", time.monotonic()
    with log.open("w") as file:
        command = [Path(sys.executable).with_name("lerobot-train"), *flags]
        subprocess.run(command, env=environment, stdout=file, stderr=file, check=True)
    update, loading = (float(re.findall(rf"{name}_s:([\d.]+)", log.read_text())[-1]) for name in ("updt", "data"))
    return time.monotonic() - started, update + loading


def peer(folder: Path, minutes: float) -> dict:
    """The learning rate's cosine is fitted to the time, from a short trial that is not counted."""
    step = lerobot_train(folder, "trial", ACT | {"steps": 40, "log_freq": 20, "save_checkpoint": "false"})[1]
    steps = round(60 * minutes / step / CHECKPOINTS) * CHECKPOINTS
    seconds = lerobot_train(folder, "act", ACT | {"steps": steps, "save_freq": steps // CHECKPOINTS})[0]
    return {"steps": steps, "seconds": seconds}


def ours(folder: Path, minutes: float) -> dict:
    """The peer is given the best of its checkpoints on the very starts that are reported."""
    _, seconds, peak = run("train", "flow", "--data", folder / "data", "--out", folder / "flow", "--steps", 8000)
    checkpoints = sorted((folder / "act/checkpoints").glob("[0-9]*"))
    evaluation = run("eval", folder / "flow", *checkpoints, "--task", TASK, "--episodes", STARTS)[0]
    return {"seconds": seconds, "peak_mb": peak, "policies": summary(evaluation)}


def refine(folder: Path, minutes: float) -> dict:
    _, seconds, peak = run("refine", folder / "act", "--task", TASK, "--out", folder / "refined")
    evaluation = run("eval", folder / "act", folder / "refined", "--task", TASK, "--episodes", STARTS)[0]
    return {"seconds": seconds, "peak_mb": peak, "policies": summary(evaluation)}


def main() -> None:
    parts = {part.__name__: part for part in (peer, ours, refine)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if not (folder / "data").exists():
        run("collect", TASK, "--out", folder / "data", "--episodes", DEMONSTRATIONS)
    for name in arguments.parts:
        result = json.dumps({"part": name, **parts[name](folder, arguments.minutes)})
        (folder / f"{name}.json").write_text(result)
        print(result, flush=True)


if __name__ == "__main__":
    main()
