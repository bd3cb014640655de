"""lerobot-train for an hour against `robopolicy train`, on one dataset and the same cores. Then `refine` on its ACT.

python benchmarks/cloning.py FOLDER [--parts peer ours act_parity refine]

Each part writes FOLDER/<part>.json. Pin the cores with taskset.
"""

from pathlib import Path

from learning import run, run_parts, summary
from lerobot_peer import largest_difference, lerobot_train

TASK, DEMONSTRATIONS, STARTS = "so101-pick-place", 200, 500
SECONDS, CHECKPOINTS = 3600, 4
# ACT is LeRobot's fastest policy on a CPU. These settings are faster than its defaults, and suit a short run.
ACT = {
    "policy.type": "act",
    "policy.chunk_size": 16,
    "policy.n_action_steps": 8,
    "policy.dim_model": 128,
    "policy.dim_feedforward": 512,
    "policy.n_encoder_layers": 2,
    "policy.use_vae": "false",
    "policy.dropout": 0,
    "batch_size": 32,
    "use_policy_training_preset": "false",
    "optimizer.type": "adamw",
    "optimizer.lr": 3e-4,
    "optimizer.weight_decay": 1e-4,
    "scheduler.type": "cosine_annealing_with_warmup",
    "scheduler.num_warmup_steps": 200,
}


def peer(folder: Path) -> dict:
    """The learning rate's cosine is fitted to the time, from a short trial that is not counted."""
    step = lerobot_train(folder, "trial", ACT | {"steps": 40, "log_freq": 20, "save_checkpoint": "false"})[1]
    steps = round(SECONDS / step / CHECKPOINTS) * CHECKPOINTS
    seconds = lerobot_train(folder, "act", ACT | {"steps": steps, "save_freq": steps // CHECKPOINTS})[0]
    return {"steps": steps, "seconds": seconds}


def ours(folder: Path) -> dict:
    """The peer is given the best of its checkpoints on the very starts that are reported."""
    _, seconds, peak = run("train", "flow", "--data", folder / "data", "--out", folder / "flow", "--steps", 8000)
    checkpoints = sorted((folder / "act/checkpoints").glob("[0-9]*"))
    evaluation = run("eval", folder / "flow", *checkpoints, "--task", TASK, "--episodes", STARTS)[0]
    return {"seconds": seconds, "peak_mb": peak, "policies": summary(evaluation)}


def refine(folder: Path) -> dict:
    _, seconds, peak = run("refine", folder / "act", "--task", TASK, "--out", folder / "refined")
    evaluation = run("eval", folder / "act", folder / "refined", "--task", TASK, "--episodes", STARTS)[0]
    return {"seconds": seconds, "peak_mb": peak, "policies": summary(evaluation)}


def act_parity(folder: Path) -> dict:
    """How far our adapter's actions are from those of LeRobot's own code."""
    return {"largest_difference": largest_difference(folder / "act", folder / "data")}


if __name__ == "__main__":
    run_parts(__doc__, [peer, ours, act_parity, refine], TASK, DEMONSTRATIONS)
