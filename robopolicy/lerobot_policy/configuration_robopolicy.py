"""Tells LeRobot what one of our policies observes and commands."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig

from robopolicy.cli.policies import load
from robopolicy.contracts import Policy
from robopolicy.errors import UserError
from robopolicy.progress import note


@cache
def loaded(path: Path | None) -> Policy:
    if path is None:
        raise UserError("Give a run or a bundle as --policy.pretrained_path.")
    policy = load(path)
    note(f"{path} expects {policy.spec.fps} steps a second, in {policy.spec.units or 'the units of its data'}.")
    return policy


@PreTrainedConfig.register_subclass("robopolicy")
@dataclass
class RobopolicyConfig(PreTrainedConfig):  # type: ignore[misc]
    device: str | None = "cpu"  # of the tensors that LeRobot hands over; a run chooses its own
    push_to_hub: bool = False
    action_feature_names: list[str] | None = None  # by which LeRobot puts a robot's joints in the policy's order

    def __post_init__(self) -> None:
        super().__post_init__()
        policy = loaded(self.pretrained_path)
        spec = policy.spec
        self.n_obs_steps, self.chunk_size, self.n_action_steps = 1, policy.timing.horizon, policy.timing.execute
        self.input_features = {"observation.state": PolicyFeature(FeatureType.STATE, (len(spec.state),))} | {
            f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, *size))
            for name, size in spec.cameras.items()
        }
        self.output_features = {"action": PolicyFeature(FeatureType.ACTION, (len(spec.action),))}
        self.action_feature_names = list(spec.action) if all(spec.action) else None

    # The rest concerns training, which is `robopolicy train`'s job.
    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def get_optimizer_preset(self) -> None:
        raise UserError("LeRobot can run this policy but not train it. Use `robopolicy train --init`.")

    def get_scheduler_preset(self) -> None:
        pass

    def validate_features(self) -> None:
        pass
