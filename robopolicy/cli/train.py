"""`robopolicy train`."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from robopolicy.cli.arguments import PathArgument
from robopolicy.errors import UserError
from robopolicy.frames import Frames
from robopolicy.recipes import decode, help_for, read_recipe
from robopolicy.seeds import require_seed
from robopolicy.spec import require_match
from robopolicy.training.run import open_run, require_startable
from robopolicy.training.supervised import TrainRecipe, clone, new_policy
from robopolicy_datasets.cache import load_frames


class Trained(msgspec.Struct):
    run: str
    steps: int
    loss: float
    seconds: float

    def __rich__(self) -> str:
        return f"Trained for {self.steps} steps in {self.seconds:.0f} s, to a loss of {self.loss:.3f}. Run: {self.run}"


def settings_help() -> dict[str, str]:
    return help_for(TrainRecipe)


def train(
    recipe: PathArgument,
    /,
    *,
    data: Sequence[PathArgument],
    out: PathArgument,
    seed: int = 0,
    resume: bool = False,
    wandb: str | None = None,
    **settings: object,
) -> Trained:
    """Clone a policy from demonstrations. Each field of the recipe has a flag, which overrides it.

    Args:
        recipe: a name from `robopolicy list recipes`, or a YAML file.
        data: LeRobot datasets of the same robot.
        out: the run's folder, which must not exist yet.
        seed: sets the first weights, the batches and the noise.
        resume: continue an unfinished run in --out, to exactly the weights it would have reached.
        wandb: also log to this Weights & Biases project.
    """
    started = time.monotonic()
    require_seed(seed)
    config = decode(TrainRecipe, read_recipe(recipe), settings)
    require_startable(Path(out), resume)
    datasets = _load([data] if isinstance(data, str | Path) else data, config)
    policy, windows = new_policy(datasets, config, seed)
    request = {
        "command": "train",
        "seed": seed,
        "data": list(map(_fingerprint, datasets)),
        **msgspec.to_builtins(config),
    }
    with open_run(Path(out), request, resume, wandb) as run:
        loss = clone(policy, windows, config, run, seed)
    return Trained(str(out), config.steps, loss, time.monotonic() - started)


def _load(paths: Sequence[Path | str], config: TrainRecipe) -> list[Frames]:
    """Every dataset, with the cameras of the first."""
    if not paths:
        raise UserError("--data needs at least one dataset.")
    cameras = () if config.encoder == "state" else config.cameras or None
    size = (config.image_size, config.image_size)
    datasets: list[Frames] = []
    for path in paths:
        frames = load_frames(Path(path), cameras=cameras, image_size=size, failures=config.failures)
        if not frames.spec.state:
            raise UserError(f"{path} has no observation.state. `robopolicy data convert` can map columns to it.")
        for other_path, other in zip(paths, datasets, strict=False):
            require_match(msgspec.structs.replace(other.spec, sim_state=()), str(other_path), frames.spec, str(path))
        datasets.append(frames)
        cameras = tuple(frames.spec.cameras)
    return datasets


def _fingerprint(frames: Frames) -> str:
    """Tells a resumed run whether its data is the same, wherever that has been moved."""
    digest = hashlib.sha256(frames.state.tobytes() + frames.action.tobytes()).hexdigest()[:12]
    return f"{len(frames.episode_ends)} episodes, {len(frames.state)} frames, {digest}"
