"""`robopolicy refine`."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_type_hints

import msgspec
import torch

from robopolicy.cli.arguments import PathArgument, require_positive
from robopolicy.cli.policies import fetched, fingerprint, load_weights
from robopolicy.contracts import Task
from robopolicy.errors import UserError, look_up
from robopolicy.methods import METHODS
from robopolicy.policy.adapters.lerobot_checkpoint import Checkpoint
from robopolicy.policy.adapters.steered import Steered
from robopolicy.policy.base import SteerablePolicy
from robopolicy.progress import note
from robopolicy.recipes import decode, help_for
from robopolicy.seeds import require_seed
from robopolicy.spec import filled_in, require_match
from robopolicy.training import refinement
from robopolicy.training.run import open_run, require_startable
from robopolicy_sims import find_task, make_task

_FITTING_EPISODES = 16
_LOOK_EVERY = 16  # chunks


class Refined(refinement.Verdict):
    run: str
    method: str

    def __rich__(self) -> str:
        verdict = "The refined policy is in" if self.improved else "It did not beat the base, so the base is what is in"
        return (
            f"Base     {self.base}\nRefined  {self.refined}\n"
            f"Paired p = {self.comparison.p_value:.2g}, after {self.env_steps:,} steps in {self.seconds:.0f} s.\n"
            f"{verdict} {self.run}"
        )


def settings_help() -> dict[str, str]:
    texts: dict[str, str] = {}
    defaults: dict[str, list[str]] = {}
    for method in METHODS:
        schema = _classes(method)[1]
        texts |= help_for(schema)
        for field in msgspec.structs.fields(schema):
            defaults.setdefault(field.name, []).append(f"{method}: {field.default}")
    return {name: f"{text} ({', '.join(defaults[name])})" for name, text in texts.items()}


def refine(
    policy: PathArgument,
    /,
    *,
    task: str,
    out: PathArgument,
    method: str | None = None,
    minutes: float | None = None,
    check_episodes: int | None = None,
    look_every: int | None = None,
    seed: int = 0,
    resume: bool = False,
    wandb: str | None = None,
    **settings: object,
) -> Refined:
    """Improve a policy by RL in a simulated task. The result is the base itself unless a paired test shows a gain.

    Args:
        policy: a run or a LeRobot checkpoint.
        task: see `robopolicy list tasks`.
        out: the new run's folder, which must not exist yet.
        method: see `robopolicy list methods`; by default, the one that suits the task.
        minutes: learn for this long, instead of for --env-steps.
        check_episodes: episodes in each check of a checkpoint, and in the final test; 256, or 64 in an outside suite.
        look_every: in training, run the backbone of a policy with a side CNN once in this many chunks; 16.
        seed: sets the training starts, the first weights and the exploration.
        resume: continue an unfinished run in --out.
        wandb: also log to this Weights & Biases project.
    """
    require_positive(minutes=minutes, check_episodes=check_episodes, look_every=look_every)
    require_seed(seed)
    entry = find_task(task)[0]
    suited, check_episodes = entry.method, check_episodes or 2 * entry.num_envs
    method_class, schema = _classes(method or suited)
    config = decode(schema, entry.refining, settings)
    require_startable(Path(out), resume)
    offered = make_task(task, 1).spec
    source = load_weights(weights := fetched(policy), "Refining", None, offered)
    require_match(source.spec, str(policy), offered, task)

    def simulation(num_envs: int) -> Task:
        return make_task(task, num_envs, source.spec.cameras)

    if isinstance(source, Checkpoint):
        source.spec = filled_in(source.spec, str(policy), offered, task)
        base: SteerablePolicy = Steered(source)
        refinement.fit_to_rollouts(base, simulation(_FITTING_EPISODES), seed)
    else:
        assert isinstance(source, SteerablePolicy)
        base = source
    if look_every not in (None, 1) and not base.has_side_cnn:
        raise UserError(f"--look-every is for a policy with a side CNN. {policy} would be blind between its looks.")
    look_every = look_every or (_LOOK_EVERY if base.has_side_cnn else 1)
    if method is None:
        note(f"Method: {suited}, the default for {task}. {METHODS[suited].summary}")
    torch.manual_seed(seed)
    learner = method_class(base, config, len(offered.sim_state))
    request = {
        "command": "refine",
        "base": fingerprint(weights),
        "task": task,
        "method": method or suited,
        "minutes": minutes,
        "check_episodes": check_episodes,
        "look_every": look_every,
        "seed": seed,
        **msgspec.to_builtins(config),
    }
    with open_run(Path(out), request, resume, wandb, unstated={"look_every": 1}) as run:
        verdict = refinement.refine(
            base,
            learner,
            simulation,
            run,
            seed=seed,
            minutes=minutes,
            check_episodes=check_episodes,
            look_every=look_every,
        )
    return Refined(**msgspec.structs.asdict(verdict), run=str(out), method=method or suited)


def _classes(method: str) -> tuple[Any, type[msgspec.Struct]]:
    """A method's class, and the class of its config."""
    method_class = resolve_name(look_up("method", method, METHODS).method)
    return method_class, get_type_hints(method_class.__init__)["config"]
