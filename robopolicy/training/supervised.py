"""The supervised loop: behaviour cloning."""

import math
import time
from typing import Annotated

import msgspec
import numpy as np
import torch

from robopolicy.errors import UserError
from robopolicy.frames import Frames
from robopolicy.policy.cloned import ClonedConfig, ClonedPolicy
from robopolicy.policy.compute import Precision, autocast, best_device
from robopolicy.policy.saving import SAMPLE_COUNT
from robopolicy.progress import progress
from robopolicy.recipes import Amount, Count, Rate, doc
from robopolicy.training.run import CHECKPOINT_SECONDS, Run
from robopolicy.training.windows import Windows

_LOG_EVERY = 50  # steps
_WARM_UP_SHARE = 0.03


class TrainRecipe(ClonedConfig, frozen=True, kw_only=True):
    pretrained: Annotated[bool, doc("Start a timm encoder from its published weights.")] = True
    cameras: Annotated[tuple[str, ...], doc("Cameras to use, by name; all of them if none is named.")] = ()
    failures: Annotated[bool, doc("Where some episodes are marked as successes, clone the others too.")] = False
    image_size: Annotated[
        int, msgspec.Meta(ge=16, le=1024), doc("Images are stretched to a square of this many pixels a side.")
    ] = 64
    steps: Annotated[Count, doc("Gradient steps.")] = 3000
    batch_size: Annotated[Count, doc("Observations in each step.")] = 32
    noise_draws: Annotated[Count, doc("Noises drawn for each observation in each step.")] = 4
    learning_rate: Annotated[Rate, doc("AdamW's peak rate; it warms up, then falls along a cosine.")] = 4e-3
    weight_decay: Annotated[Amount, doc("AdamW's weight decay.")] = 0.01
    feature_noise: Annotated[Amount, doc("Noise on the normalised state and keypoints, against memorising.")] = 0.2
    image_shift: Annotated[int, msgspec.Meta(ge=0), doc("Largest random shift of each image, in pixels.")] = 2
    precision: Annotated[Precision, doc("auto, bf16 or fp32; auto takes bf16 where the hardware has it.")] = "auto"


def new_policy(datasets: list[Frames], recipe: TrainRecipe, seed: int) -> tuple[ClonedPolicy, Windows]:
    """An untrained policy, normalised to the data, and the data's training windows."""
    torch.manual_seed(seed)
    windows = Windows(datasets, recipe.history, recipe.horizon)
    policy = ClonedPolicy(windows.spec, recipe, recipe.pretrained)
    policy.normalizer.fit(*map(policy.tensor, windows.for_statistics()))
    return policy.to(best_device()), windows


def clone(policy: ClonedPolicy, windows: Windows, recipe: TrainRecipe, run: Run, seed: int) -> float:
    """Train `policy` in place, from the run's checkpoint if it has one, and return the last logged loss."""
    optimizer = torch.optim.AdamW(policy.parameters(), betas=(0.9, 0.99), weight_decay=recipe.weight_decay, fused=True)
    saved = run.restore(policy, optimizer)
    first_step, loss_sum = int(saved.get("step", 0)), saved.get("loss_sum", torch.zeros(())).to(policy.device)
    mixed_precision = autocast(policy.device, recipe.precision)
    last_checkpoint, mean_loss = time.monotonic(), math.nan
    policy.train()
    with progress("Cloning", recipe.steps) as advance:
        for step in range(first_step + 1, recipe.steps + 1):
            # A step's batch depends on its number alone, so a resumed run sees the same ones.
            seen, chunks = windows.batch(np.random.default_rng([seed, step]), recipe.batch_size, recipe.image_shift)
            with mixed_precision:
                frames = {camera: policy.tensor(pixels) for camera, pixels in seen.images.items()}
                state = policy.tensor(seen.state)
                features = policy.jittered(policy.encode(state, frames), recipe.feature_noise)
                target = policy.normalizer.to_unit(policy.tensor(chunks), state)
                loss = policy.head.loss(features, target, recipe.noise_draws).mean()
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * _schedule(step / (recipe.steps + 1))
            optimizer.step()
            loss_sum += loss.detach()

            if step % _LOG_EVERY == 0 or step == recipe.steps:
                mean_loss = float(loss_sum) / ((step - 1) % _LOG_EVERY + 1)
                if not math.isfinite(mean_loss):
                    raise UserError(f"Training diverged by step {step}. Lower --learning-rate, with a new --out.")
                loss_sum.zero_()
                run.tracker.log(step, {"loss": mean_loss})
                advance(step, f"loss {mean_loss:.3f}")
            if time.monotonic() - last_checkpoint > CHECKPOINT_SECONDS and step < recipe.steps:
                run.save(policy, optimizer, {"step": torch.tensor(step), "loss_sum": loss_sum})
                last_checkpoint = time.monotonic()
    run.finish(policy.eval(), windows.batch(np.random.default_rng(seed), SAMPLE_COUNT)[0])
    return mean_loss


def _schedule(progress: float) -> float:
    return min(progress / _WARM_UP_SHARE, 1.0) * (1 + math.cos(math.pi * progress)) / 2
