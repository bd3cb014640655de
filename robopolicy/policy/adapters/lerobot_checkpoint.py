"""LeRobot's ACT and diffusion checkpoints as stateless policies. LeRobot's own code normalises and samples."""

import contextlib
import sys
from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robopolicy.arrays import Floats
from robopolicy.contracts import Observation, Timing
from robopolicy.engines import FED_BACK
from robopolicy.errors import UserError, import_extra
from robopolicy.files import read_json
from robopolicy.policy.compute import best_device
from robopolicy.policy.stages import Stage, TorchPolicy
from robopolicy.seeds import sampler_noise, step_keys
from robopolicy.spec import Spec

_STATE, _ACTION = "observation.state", "action"
_CONSTANT = 1e-5  # a spread under which a joint never moved; LeRobot would turn one tick of it into millions


class Checkpoint(TorchPolicy):
    """A checkpoint records shapes alone, so its spec has no names or units, and whatever rate it is given."""

    constant: Tensor
    typical: Tensor

    def __init__(self, folder: Path, fps: int) -> None:
        super().__init__()
        policies = import_extra("lerobot.policies", "lerobot")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                self.settings = settings = import_extra("lerobot.configs", "lerobot").PreTrainedConfig.from_pretrained(
                    folder
                )
                # The checkpoint holds the backbone's weights, which LeRobot would download only to overwrite them.
                settings.device, settings.pretrained_backbone_weights, settings.compile_model = "cpu", None, False
                self.policy = policies.get_policy_class(settings.type).from_pretrained(
                    folder, config=settings, strict=True
                )
                self._pre, self._post = policies.make_pre_post_processors(
                    settings, pretrained_path=folder, preprocessor_overrides={"device_processor": {"device": "cpu"}}
                )
        except Exception as error:  # LeRobot and the libraries under it each raise their own kinds.
            raise UserError(
                f"Cannot load the LeRobot checkpoint in {folder}: {' '.join(str(error).split())}"
            ) from error
        if settings.robot_state_feature is None or settings.env_state_feature or not settings.image_features:
            raise UserError(
                f"{folder} takes {', '.join(settings.input_features)}. Only {_STATE} with cameras is supported."
            )

        self._image_keys = list(settings.image_features)
        self.spec = Spec(
            state=("",) * settings.robot_state_feature.shape[0],
            action=("",) * settings.action_feature.shape[0],
            fps=fps,
            cameras={
                key.removeprefix("observation.").removeprefix("images."): (feature.shape[1], feature.shape[2])
                for key, feature in settings.image_features.items()
            },
        )
        for key in self._image_keys if settings.normalization_mapping.get("VISUAL") != "IDENTITY" else ():
            _statistics(self._pre, key, folder)
        typical, spread = _statistics(self._pre, _STATE, folder)
        self.register_buffer("typical", typical.reshape(-1))
        self.register_buffer("constant", spread.reshape(-1) < _CONSTANT)
        self.state_spread, self._action_spread = spread.numpy(), _statistics(self._post, _ACTION, folder)[1].numpy()

    def motion_scale(self) -> Floats:
        """Half of the spread of the actions in its dataset, since a checkpoint says nothing of motion."""
        return np.maximum(self._action_spread, np.median(self._action_spread) / 10) / 2  # type: ignore[no-any-return]

    @torch.no_grad()
    def sample(self, observation: Observation, n: int = 1) -> Floats:
        observation = observation.prepared_for(self.spec, self.timing)
        batch = {_STATE: self._unit_state(torch.tensor(observation.state))}
        batch |= self._unit_images(*map(torch.tensor, observation.images.values()))
        device = next(self.policy.parameters()).device
        chunks = self._predict({key: values.to(device) for key, values in batch.items()}, observation, n).cpu()
        return self._post(chunks.flatten(0, 1)).unflatten(0, (-1, n)).numpy()  # type: ignore[no-any-return]

    @abstractmethod
    def _predict(self, batch: dict[str, Tensor], observation: Observation, n: int) -> Tensor:
        """Normalised chunks (B, n, H, A), from normalised inputs with a time axis."""

    def _unit_state(self, state: Tensor) -> Tensor:
        return self._pre({_STATE: torch.where(self.constant, self.typical, state)})[_STATE]  # type: ignore[no-any-return]

    def _unit_images(self, *images: Tensor) -> dict[str, Tensor]:
        """uint8 (B, T, height, width, 3) to normalised (B, T, 3, height, width), by LeRobot's key."""
        batch = self._pre(
            {key: frames.movedim(-1, -3) / 255 for key, frames in zip(self._image_keys, images, strict=True)}
        )
        return {key: batch[key] for key in self._image_keys}


class Act(Checkpoint):
    noise_shape, temperature = (1,), 0.0

    def __init__(self, folder: Path, fps: int) -> None:
        super().__init__(folder, fps)
        self.timing = Timing(1, self.settings.chunk_size, self.settings.n_action_steps)

    def _predict(self, batch: dict[str, Tensor], observation: Observation, n: int) -> Tensor:
        chunks: Tensor = self.policy.predict_action_chunk({key: values[:, 0] for key, values in batch.items()})
        return chunks[:, None].expand(-1, n, -1, -1)

    def stages(self) -> list[Stage]:
        model = self.policy.model

        def encode(*images: Tensor) -> Tensor:
            """Tokens (N, B, D) of all cameras. LeRobot lists them one by one, which makes a slow graph."""
            maps = [model.backbone(frames[:, 0])["feature_map"] for frames in self._unit_images(*images).values()]
            self._maps = [feature_map.shape for feature_map in maps]
            return torch.cat([_tokens(model.encoder_img_feat_input_proj(feature_map)) for feature_map in maps])

        def predict(state: Tensor, features: Tensor) -> Tensor:
            latent = model.encoder_latent_input_proj.bias[None, None]  # of the zero latent that inference uses
            tokens = torch.cat([latent, model.encoder_robot_state_input_proj(state), features])
            places = [_tokens(model.encoder_cam_feat_pos_embed(torch.zeros(shape))) for shape in self._maps]
            place = torch.cat([model.encoder_1d_feature_pos_embed.weight[:, None], *places])
            queries = model.decoder_pos_embed.weight[:, None]
            memory = model.encoder(tokens, pos_embed=place)
            decoded = model.decoder(
                torch.zeros_like(queries), memory, encoder_pos_embed=place, decoder_pos_embed=queries
            )
            return model.action_head(decoded.transpose(0, 1))  # type: ignore[no-any-return]

        return [
            Stage("state", self._unit_state, ("state",), ("unit_state",)),
            Stage("encoder", encode, self.image_names(), ("features",)),
            Stage("head", predict, ("unit_state", "features"), ("chunks",)),
            Stage("actions", self._post, ("chunks",), ("actions",)),
        ]


class Diffusion(Checkpoint):
    temperature = 1.0

    def __init__(self, folder: Path, fps: int) -> None:
        super().__init__(folder, fps)
        settings, self.model = self.settings, self.policy.diffusion
        self.noise_shape = (settings.horizon, len(self.spec.action))
        self._now = settings.n_obs_steps - 1  # Its trajectories begin at the oldest frame.
        self.timing = Timing(settings.n_obs_steps, settings.horizon - self._now, settings.n_action_steps)

    def use_ddim(self, steps: int) -> None:
        """Sample in `steps` DDIM steps from now on. Unlike DDPM's, their result is a function of the first noise."""
        from diffusers.schedulers.scheduling_ddim import DDIMScheduler

        if steps > self.settings.num_train_timesteps:
            raise UserError(
                f"--sampler-steps cannot exceed the {self.settings.num_train_timesteps} it was trained with."
            )
        self.model.noise_scheduler = DDIMScheduler.from_config(self.model.noise_scheduler.config)
        self.model.num_inference_steps = steps

    def _predict(self, batch: dict[str, Tensor], observation: Observation, n: int) -> Tensor:
        features = self._features(batch[_STATE], [batch[key] for key in self._image_keys])
        noise = torch.from_numpy(sampler_noise(observation, n, self.noise_shape, self.temperature))
        generators = [torch.Generator().manual_seed(int(key)) for key in step_keys(observation)]
        draws = [
            self.model.conditional_sample(len(features), features, generators, noise[:, draw]) for draw in range(n)
        ]
        return torch.stack(draws, dim=1)[:, :, self._now :]

    def _features(self, state: Tensor, images: list[Tensor]) -> Tensor:
        batch = {_STATE: state, "observation.images": torch.stack(images, dim=2)}
        return self.model._prepare_global_conditioning(batch)  # type: ignore[no-any-return]

    def stages(self) -> list[Stage]:
        """Call `use_ddim` first. diffusers' own step cannot be traced with the step's number as an input."""
        scheduler, steps = self.model.noise_scheduler, self.model.num_inference_steps
        scheduler.set_timesteps(steps)
        times = scheduler.timesteps
        signal = torch.cat([scheduler.alphas_cumprod[times], torch.ones(1)])  # its share of the variance, at each step
        levels = torch.stack([signal.sqrt(), (1 - signal).sqrt()], dim=1)

        def encode(state: Tensor, *images: Tensor) -> tuple[Tensor, Tensor]:
            return self._features(state, [*self._unit_images(*images).values()]), torch.zeros(1, dtype=torch.int32)

        def denoise(features: Tensor, point: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
            (kept, added), (next_kept, next_added) = (levels.index_select(0, at)[0].unbind() for at in (step, step + 1))
            output = self.model.unet(point, times.index_select(0, step), global_cond=features)
            if self.settings.prediction_type == "epsilon":
                clean, noise = (point - added * output) / kept, output
            else:
                clean, noise = output, (point - kept * output) / added
            if self.settings.clip_sample:
                clean = clean.clamp(-self.settings.clip_sample_range, self.settings.clip_sample_range)
            return next_kept * clean + next_added * noise, step + 1

        return [
            Stage("state", self._unit_state, ("state",), ("unit_state",)),
            Stage("encoder", encode, ("unit_state", *self.image_names()), ("features", "step")),
            Stage("head", denoise, ("features", "noise", "step"), (f"{FED_BACK}noise", f"{FED_BACK}step"), steps),
            Stage("actions", lambda point: self._post(point[:, self._now :]), ("noise",), ("actions",)),
        ]


def load_checkpoint(folder: Path, fps: int) -> Checkpoint:
    kind = read_json(folder / "config.json", dict[str, Any]).get("type")
    if kind not in ("act", "diffusion"):
        raise UserError(
            f"{folder} holds a policy of type '{kind}'. Of LeRobot's, robopolicy runs 'act' and 'diffusion'."
        )
    if not any(folder.glob("model*.safetensors")):
        raise UserError(f"{folder} has a config.json but no weights (model.safetensors). Copy the whole folder.")
    checkpoint = (Act if kind == "act" else Diffusion)(folder, fps).eval()
    checkpoint.policy.to(best_device())
    return checkpoint


def _statistics(processor: Any, key: str, folder: Path) -> tuple[Tensor, Tensor]:
    """A feature's centre and spread. Without them, LeRobot would pass its values through unscaled."""
    for step in processor.steps:
        found = {name.removeprefix(f"{key}."): values.float() for name, values in step.state_dict().items()}
        if {"mean", "std"} <= found.keys():
            return found["mean"], found["std"]
        if {"min", "max"} <= found.keys():
            return (found["min"] + found["max"]) / 2, (found["max"] - found["min"]) / 4
    raise UserError(f"The checkpoint in {folder} has no statistics for '{key}', so its values cannot be normalised.")


def _tokens(feature_map: Tensor) -> Tensor:
    """(B, D, rows, columns) to (rows * columns, B, D)."""
    return feature_map.flatten(2).permute(2, 0, 1)
