"""Updates a second and returns on Pendulum-v1, beside Stable-Baselines3 and d3rlpy.

python benchmarks/updates.py speed      # on one core and on all
python benchmarks/updates.py returns [--seeds 0 1 2]

All have two critics, networks of 2 x 256 and batches of 256, drawn from replay. Ours have layer norms, so the peers
are timed with them, and also `plain`, as they come. Their returns are those of the plain ones.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch

SAC_STEPS, IQL_UPDATES, EPISODES, LENGTH = 8000, 4000, 50, 200
PEERS = {"sb3": "stable-baselines3", "d3rlpy": "d3rlpy"}
EQUAL = {"critics": 2, "actor_every": 1, "warm_up": 0, "patience": 0, "num_envs": 1, "updates_per_chunk": 1}
PLAIN = {"from_scratch": True, "bounded": False, "reach": 1.6, "target_rate": 0.005, "actor_rate": 1e-3}
OURS = {
    "sac": ("rlpd", {"entropy_backup": True, "temperature": 1}),
    "iql": ("iql", {"greed": 3}),
    "calql": ("calql", {"samples": 10}),
}


class Pendulum:
    """As one of our tasks."""

    instruction, num_envs, max_steps, action_limits = "", 1, LENGTH, np.float32([[-2], [2]])

    def __init__(self) -> None:
        from robopolicy.spec import Spec

        self.spec, self._env = Spec(state=("",) * 3, action=("",), fps=20), gymnasium.make("Pendulum-v1")

    def reset(self, ids, seeds) -> None:
        self._state = self._env.reset(seed=int(seeds[0]))[0]

    def step(self, ids, actions):
        from robopolicy.contracts import Step

        actions, never = actions.clip(-2, 2), np.zeros(1, bool)
        self._state, reward, _, over, _ = self._env.step(actions[0])
        return Step(actions, np.float32([reward]), never, never, np.array([over]), np.zeros(1), never)

    def observe(self, ids, images=True):
        from robopolicy.contracts import Observation

        return Observation(self._state[None, None])


def mean_return(act) -> float:
    env, total = gymnasium.make("Pendulum-v1"), 0.0
    for episode in range(EPISODES):
        state = env.reset(seed=10**6 + episode)[0]
        for _ in range(LENGTH):
            state, reward, *_ = env.step(act(state))
            total += float(reward)
    return total / EPISODES


def mixed_data(episodes: int = 100) -> tuple[np.ndarray, ...]:
    """States, actions and rewards (episodes, LENGTH + 1, ...) of a swing-up rule that acts at random half the time."""
    env, random, rows = gymnasium.make("Pendulum-v1").unwrapped, np.random.default_rng(0), []
    for episode in range(episodes):
        state = env.reset(seed=episode)[0]
        for _ in range(LENGTH + 1):
            cosine, sine, speed = state
            pump = np.sign(speed * (15 * (1 - cosine) - speed**2 / 2))
            torque = -10 * sine - 2 * speed if cosine > 0.85 else 2 * pump
            action = np.float32([random.uniform(-2, 2) if random.random() < 0.5 else np.clip(torque, -2, 2)])
            after, reward, *_ = env.step(action)
            rows.append((state, action, reward))
            state = after
    return tuple(np.float32(each).reshape(episodes, LENGTH + 1, -1) for each in zip(*rows, strict=True))


def ours(name: str, seed: int, compiled: bool):
    """Functions that learn, that update once, and that act."""
    from robopolicy.cli.method_choice import classes
    from robopolicy.contracts import Observation
    from robopolicy.policy.cloned import ClonedPolicy
    from robopolicy.policy.compute import autocast, keep_freed_memory
    from robopolicy.policy.config import ClonedConfig
    from robopolicy.policy.encoders.published import Publisher
    from robopolicy.recipes import decode
    from robopolicy.rl.transitions import Transitions
    from robopolicy.training.collector import Collector
    from robopolicy.training.off_policy import OffPolicyLoop

    torch.manual_seed(seed)
    keep_freed_memory()
    task, (method_class, schema) = Pendulum(), classes(OURS[name][0])
    unused = ClonedPolicy(task.spec, ClonedConfig(horizon=1, execute=1), Publisher(False), None)
    config = decode(schema, method_class.defaults, EQUAL, PLAIN, OURS[name][1], {"batch_size": 256})
    method = method_class(unused, config, 0)
    loop, collector = OffPolicyLoop(method), Collector(task, method, seed)
    if compiled:
        method.compile_updates()
    states, actions, rewards = map(torch.tensor, mixed_data())
    now, after = (
        {"features": each.flatten(0, 1), "chunks": torch.zeros(100 * LENGTH, 1, 1)}
        for each in (states[:, :-1], states[:, 1:])
    )
    step = torch.arange(100 * LENGTH)
    data = Transitions(
        now,
        actions[:, :-1].reshape(-1, 1, 1),
        rewards[:, :-1].flatten(),
        torch.full(step.shape, 0.99),
        step % LENGTH == LENGTH - 1,
        after,
        step // LENGTH,
    )

    def learn() -> None:
        if name != "sac":
            loop.recorded.record(data)
        while (spent := collector.env_steps / SAC_STEPS if name == "sac" else int(method.updates) / IQL_UPDATES) < 1:
            method.progress.fill_(spent)
            loop.iterate(collector if name == "sac" else None)

    def update() -> int:
        if not len(loop.replay):
            loop.replay.record(data)
        with autocast(unused.device, "auto"):
            for _ in range(20):
                method.update(loop.batch())
        return 20

    return learn, update, lambda state: method.policy.sample(Observation(state[None, None]))[0, 0, 0]


def sb3(name: str, seed: int, other: bool):
    """With the learning rate that its maintainers tuned for this task."""
    from stable_baselines3 import SAC

    normed = {"activation_fn": lambda: torch.nn.Sequential(torch.nn.LayerNorm(256), torch.nn.ReLU())} if other else {}
    learner = SAC("MlpPolicy", "Pendulum-v1", 1e-3, learning_starts=1024, policy_kwargs=normed, device="cpu", seed=seed)

    def update() -> int:
        if not learner.num_timesteps:
            learner.learn(1024)
        learner.train(20, 256)
        return 20

    return lambda: learner.learn(SAC_STEPS), update, lambda state: learner.predict(state, deterministic=True)[0]


def d3rlpy(name: str, seed: int, other: bool):
    import d3rlpy as library

    library.seed(seed)
    states, actions, rewards = (each.reshape(-1, each.shape[2]) for each in mixed_data())
    last = np.arange(len(states)) % (LENGTH + 1) == LENGTH
    data = library.dataset.MDPDataset(states, actions / 2, rewards, np.zeros(len(states)), last)
    rates = {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3, "batch_size": 256}
    parts = ("actor", "critic", "value")[: 3 if name == "iql" else 2]
    rates |= {f"{part}_encoder_factory": library.models.VectorEncoderFactory(use_layer_norm=other) for part in parts}
    # Without its Lagrange multiplier, which would double the cost of its penalty.
    config = (
        library.algos.IQLConfig(**rates) if name == "iql" else library.algos.CalQLConfig(**rates, alpha_learning_rate=0)
    )
    learner = config.create()
    learner.build_with_dataset(data)

    def update(count: int = 20) -> int:
        for _ in range(count):
            learner.update(data.sample_transition_batch(256))
        return count

    return lambda: update(IQL_UPDATES), update, lambda state: 2 * learner.predict(state[None])[0]


def measure(job: str, tool: str, name: str, seed: str, other: str) -> float:
    """The `other` form of ours is compiled, and that of a peer has layer norms."""
    learn, update, act = globals()[tool](name, int(seed), other == "True")
    if job == "returns":
        learn()
        return mean_return(act)
    update()
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < 3:
        count += update()
    return count / (time.perf_counter() - started)


def in_its_own_process(cores: list[int], job: str, tool: str, name: str, seed: int = 0, other: bool = False) -> list:
    python = ["uv", "run", "-q", "--no-sync", "--with", PEERS[tool], "python"] if tool in PEERS else [sys.executable]
    with tempfile.NamedTemporaryFile() as result:
        pinned = ["env", f"OMP_NUM_THREADS={len(cores)}", "taskset", "-c", ",".join(map(str, cores))]
        words = map(str, (job, tool, name, seed, other))
        subprocess.run(
            [*pinned, *python, __file__, "--child", result.name, *words], check=True, stdout=subprocess.DEVNULL
        )
        return json.load(result)


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        figure, status = measure(*sys.argv[3:]), Path("/proc/self/status").read_text()
        Path(sys.argv[2]).write_text(
            json.dumps([round(figure, 1), int(status.partition("VmHWM:")[2].split()[0]) // 1024])
        )
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["speed", "returns"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, every = parser.parse_args(), sorted(os.sched_getaffinity(0))
    print("Each is [figure, peak MB].")
    for name, peer in {"sac": "sb3", "iql": "d3rlpy", "calql": "d3rlpy"}.items():
        if arguments.job == "speed":
            for cores in [every[:1], every][: len(every)]:
                kinds = {
                    "ours": ("ours", name),
                    "compiled": ("ours", name, 0, True),
                    peer: (peer, name, 0, True),
                    "plain": (peer, name),
                }
                figures = {kind: in_its_own_process(cores, "speed", *words) for kind, words in kinds.items()}
                print(name, f"on {len(cores)}:", figures, flush=True)
        elif name != "calql":
            for tool in ("ours", peer):
                print(
                    name,
                    tool,
                    [in_its_own_process(every[:1], "returns", tool, name, seed) for seed in arguments.seeds],
                    flush=True,
                )


if __name__ == "__main__":
    main()
