"""Simulator steps, frames, training samples and RL updates a second, beside their peers, on one core and on all.

Each figure comes from its own process. uv installs the peers that need other versions of our libraries. Linux only.

    python benchmarks/throughput.py [NAME ...]
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

TASK, SECONDS = "so101-pick-place", 3.0
CORES = len(os.sched_getaffinity(0))


def rate(work: Callable[[], int]) -> float:
    """`work` returns how many things it did."""
    work()
    started, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < SECONDS:
        done += work()
    return done / elapsed


def started_task(count: int, cameras: dict) -> tuple:
    from robopolicy_sims import make_task

    task, ids = make_task(TASK, count, cameras, threads=CORES), np.arange(count)
    task.reset(ids, ids)
    return task, ids


def steps(count: int = 256) -> float:
    """The arm holds its pose, and the cube lies on the table."""
    task, ids = started_task(count, {})
    pose = task.observe(ids).state[:, 0]
    return rate(lambda: len(task.step(ids, pose).reward))


def steps_with_ten_times_the_environments() -> float:
    return steps(2560)


def steps_grasping() -> float:
    """Whole episodes of the expert, with its inverse kinematics."""
    from robopolicy.evaluation.rollouts import run_episodes
    from robopolicy_sims import make_expert

    (task, ids), expert = started_task(256, {}), make_expert(TASK)
    return rate(lambda: sum(outcome.steps for outcome in run_episodes(task, expert, ids)))


def simulated_seconds(cameras: dict | None = None) -> float:
    """Through Gymnasium, replaying the expert's actions: about half of the steps have the cube in the jaws."""
    import gymnasium

    from robopolicy.contracts import Observation
    from robopolicy_sims import make_expert

    envs = gymnasium.make_vec(f"robopolicy/{TASK}-v0", num_envs=256, cameras=cameras or {}, threads=CORES)
    expert, seen, actions, ids = make_expert(TASK), envs.reset(seed=0)[0], [], np.arange(256)
    for step in range(80):
        frame = Observation(seen["state"][:, None], {}, seen["sim_state"], ids, np.full(256, step))
        actions.append(expert.sample(frame)[:, 0, 0])
        seen = envs.step(actions[-1])[0]

    def replay() -> int:
        envs.reset(seed=0)
        return sum(len(envs.step(action)[1]) for action in actions)

    return rate(replay) / 30


def simulated_seconds_camera() -> float:
    return simulated_seconds({"wrist": (96, 96)})


def nexus_alone(camera: bool) -> float:
    import gymnasium
    import so101_nexus.mujoco  # noqa: F401
    from so101_nexus import PickAndPlaceV2Config, observations

    config = PickAndPlaceV2Config()
    config.observations += [observations.WristCamera(width=96, height=96)] * camera
    environment = gymnasium.make("MuJoCoPickAndPlace-v2", config=config).unwrapped
    episode = np.load(Path(os.environ["ROBOPOLICY_CACHE"], "episode.npz"))
    goals, grasped = episode["goals"][np.arange(len(episode["goals"]) * 50 // 30) * 30 // 50], []
    environment.reset(seed=0)

    def step() -> int:
        number = len(grasped) % len(goals)
        if number == 0:  # Its arm and cube are put where ours were, without the cost of a reset.
            environment.data.qpos[:13], environment.data.qvel[:] = episode["start"], 0
        grasped.append(environment.step(goals[number])[4]["is_grasped"])
        return 1

    steps = rate(step)
    assert camera or np.mean(grasped) > 0.2, "It did not grasp the cube."
    return steps / 50


def save_episode(path: Path) -> None:
    """One of our expert's, in radians, for so101-nexus to replay."""
    from robopolicy.evaluation.recording import EpisodeRecorder
    from robopolicy.evaluation.rollouts import run_episodes
    from robopolicy_sims import make_expert
    from robopolicy_sims.so101.kinematics import to_radians

    task, ids = started_task(1, {})
    start, recorder = task.world.batch.qpos[0].copy(), EpisodeRecorder(task)
    list(run_episodes(task, make_expert(TASK), ids, recorder))
    goals = to_radians(np.concatenate([step.action for step in recorder.recordings[0].steps]))
    np.savez(path, start=start, goals=goals.astype(np.float32))


def simulated_seconds_nexus(camera: bool = False) -> float:
    """At its best: one process on each core with nothing sent between them."""
    with multiprocessing.Pool(CORES) as pool:
        return sum(pool.map(nexus_alone, [camera] * CORES))


def simulated_seconds_camera_nexus() -> float:
    return simulated_seconds_nexus(camera=True)


def frames() -> float:
    """96x96, from both cameras."""
    task, ids = started_task(64, {"front": (96, 96), "wrist": (96, 96)})
    return rate(lambda: 2 * len(task.observe(ids)))


def training_samples() -> float:
    """The `flow` recipe on two 96x96 cameras: the whole of `train`, with decoding and saving."""
    import robopolicy

    data, steps = Path(os.environ["ROBOPOLICY_CACHE"], "data"), 400
    with tempfile.TemporaryDirectory() as run:
        return (
            32
            * steps
            / robopolicy.train("flow", data=[data], out=run, steps=steps, image_size=96, batch_size=32).seconds
        )


def training_samples_lerobot() -> float:
    """A small ACT on the same data, in the loop of lerobot-train without workers, which is its fastest here."""
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.policies import make_policy, make_policy_config, make_pre_post_processors

    sizes = {"dim_model": 128, "dim_feedforward": 512, "n_encoder_layers": 2, "chunk_size": 16, "n_action_steps": 8}
    config = make_policy_config("act", device="cpu", pretrained_backbone_weights=None, use_vae=False, **sizes)
    root, times = Path(os.environ["ROBOPOLICY_CACHE"], "data"), {"action": [step / 30 for step in range(16)]}
    dataset = LeRobotDataset("local/data", root=root, video_backend="pyav", delta_timestamps=times)
    policy, (prepare, _) = (
        make_policy(config, ds_meta=dataset.meta),
        make_pre_post_processors(config, dataset_stats=dataset.meta.stats),
    )
    optimizer, batches = (
        torch.optim.AdamW(policy.parameters(), fused=True),
        iter(torch.utils.data.DataLoader(dataset, 32, shuffle=True)),
    )

    def step() -> int:
        optimizer.zero_grad()
        policy(prepare(next(batches)))[0].backward()
        optimizer.step()
        return 32

    return rate(step)


MEASURES = {
    function.__name__: function
    for function in (
        steps,
        steps_with_ten_times_the_environments,
        steps_grasping,
        simulated_seconds,
        simulated_seconds_nexus,
        simulated_seconds_camera,
        simulated_seconds_camera_nexus,
        frames,
        training_samples,
        training_samples_lerobot,
    )
}


def python_for(name: str) -> list[str]:
    import robopolicy

    if name.endswith("nexus"):
        return [robopolicy.setup("nexus").python]
    return [sys.executable]


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        figure, status = MEASURES[sys.argv[2]](), Path("/proc/self/status").read_text()  # ru_maxrss is inherited.
        print(json.dumps([figure, int(status.partition("VmHWM:")[2].split()[0]) / 1024]))
        return
    import robopolicy

    with tempfile.TemporaryDirectory() as scratch:
        robopolicy.collect(TASK, out=Path(scratch, "data"), episodes=30, image_size=96)
        save_episode(Path(scratch, "episode.npz"))
        print(f"{'a second':40}{'1 core':>10}{f'{CORES} cores':>10}{'peak MB':>10}")
        for name in sys.argv[1:] or MEASURES:
            figures = []
            for cores in (sorted(os.sched_getaffinity(0))[:1], os.sched_getaffinity(0)):
                command = [
                    "taskset",
                    "-c",
                    ",".join(map(str, cores)),
                    *python_for(name),
                    __file__,
                    "--child",
                    name,
                ]
                environment = os.environ | {
                    "ROBOPOLICY_CACHE": scratch,
                    "OMP_NUM_THREADS": str(len(cores)),
                    "MUJOCO_GL": "osmesa",
                }
                run = subprocess.run(command, env=environment, capture_output=True, text=True)
                if run.returncode:
                    sys.exit(f"{name} failed:\n{run.stderr[-2000:]}")
                figures.append(json.loads(run.stdout.splitlines()[-1]))
            print(f"{name:40}{figures[0][0]:10.5g}{figures[1][0]:10.5g}{figures[1][1]:10.0f}", flush=True)


if __name__ == "__main__":
    main()
