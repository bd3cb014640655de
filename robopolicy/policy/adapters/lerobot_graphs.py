"""LeRobot's ACT and diffusion policies, cut into stages that encode once and can be exported."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robopolicy.arrays import Floats
from robopolicy.contracts import Observation, Timing
from robopolicy.errors import UserError
from robopolicy.files import read_json
from robopolicy.policy.adapters.lerobot_checkpoint import IMAGES, STATE, Checkpoint
from robopolicy.policy.base import CONTEXT
from robopolicy.policy.compute import best_device
from robopolicy.policy.stages import Stage, Tensors, run_stages
from robopolicy.seeds import sampler_noise, step_keys

SAMPLER_STEPS = 10
_ENCODED = f"{CONTEXT}encoded"


class _Exportable(Checkpoint):
    def require_exportable(self) -> None:
        pass

    def _unit_state(self, given: Tensors) -> Tensors:
        return {"unit_state": self.pre({STATE: self.steady(given["state"])})[STATE].to(self.device)}

    def _unit_images(self, given: Tensors) -> list[Tensor]:
        batch = self.pre(self.lerobot_images(given))
        return [batch[key].to(self.device) for key in self.image_keys]

    def _actions(self, chunks: Tensor) -> Tensors:
        return {"actions": self.post(chunks.float()).to(self.device)}


class Act(_Exportable):
    def encoding_stages(self) -> list[Stage]:
        """It takes no noise, so all of it is done here."""
        model = self.policy.model

        def encode(given: Tensors) -> Tensors:
            """Tokens (N, B, D) of all cameras. LeRobot lists them one by one, which makes a slow graph."""
            maps = [model.backbone(frames[:, 0])["feature_map"] for frames in self._unit_images(given)]
            self._maps = [(1, *feature_map.shape[1:]) for feature_map in maps]
            return {"tokens": torch.cat([_tokens(model.encoder_img_feat_input_proj(each)) for each in maps])}

        def predict(given: Tensors) -> Tensors:
            state = model.encoder_robot_state_input_proj(given["unit_state"]).transpose(0, 1)
            latent = model.encoder_latent_input_proj.bias.expand_as(state)  # of the zero latent that inference uses
            tokens = torch.cat([latent, state, given["tokens"]])
            places = [_tokens(model.encoder_cam_feat_pos_embed(latent.new_zeros(shape))) for shape in self._maps]
            place = torch.cat([model.encoder_1d_feature_pos_embed.weight[:, None], *places])
            queries = model.decoder_pos_embed.weight[:, None]
            memory = model.encoder(tokens, pos_embed=place)
            start = queries.new_zeros(len(queries), *state.shape[1:])
            decoded = model.decoder(start, memory, encoder_pos_embed=place, decoder_pos_embed=queries)
            return {_ENCODED: model.action_head(decoded.transpose(0, 1))}

        return [Stage("state", self._unit_state), Stage("encoder", encode), Stage("head", predict)]

    def decoding_stages(self) -> list[Stage]:
        return [Stage("actions", lambda given: self._actions(given[_ENCODED]))]

    def _find_timing(self) -> Timing:
        return Timing(1, self.settings.chunk_size, self.settings.n_action_steps)


class Diffusion(_Exportable):
    temperature = 1.0

    def __init__(self, folder: Path, fps: int) -> None:
        super().__init__(folder, fps)
        self.model = self.policy.diffusion
        self.noise_shape = (self.settings.horizon, len(self.spec.action))
        self._now = self.settings.n_obs_steps - 1  # Its trajectories begin at the oldest frame.

    def use_ddim(self, steps: int | None) -> None:
        """Sample in `steps` DDIM steps from now on. Unlike DDPM's, their result is a function of the first noise."""
        from diffusers.schedulers.scheduling_ddim import DDIMScheduler

        steps = steps or min(self.model.num_inference_steps, SAMPLER_STEPS)
        if steps > self.settings.num_train_timesteps:
            raise UserError(
                f"--sampler-steps cannot exceed the {self.settings.num_train_timesteps} it was trained with."
            )
        self.model.noise_scheduler = DDIMScheduler.from_config(self.model.noise_scheduler.config)
        self.model.num_inference_steps = steps

    @torch.no_grad()
    def sample(self, observation: Observation, n: int = 1) -> Floats:
        """With its own scheduler. Each row has its own generator, so that its batch does not matter."""
        features = run_stages(self.encoding_stages(), self.inputs(observation.prepared_for(self.spec, self.timing)))[
            _ENCODED
        ]
        noise = self.tensor(sampler_noise(observation, n, self.noise_shape, self.temperature))
        generators = [torch.Generator().manual_seed(int(key)) for key in step_keys(observation)]
        draws = [self.model.conditional_sample(len(features), features, generators, each) for each in noise.unbind(1)]
        return torch.stack([self._actions(each[:, self._now :])["actions"] for each in draws], dim=1).cpu().numpy()

    def encoding_stages(self) -> list[Stage]:
        def encode(given: Tensors) -> Tensors:
            batch = {STATE: given["unit_state"], IMAGES: torch.stack(self._unit_images(given), dim=2)}
            return {_ENCODED: self.model._prepare_global_conditioning(batch)}

        return [Stage("state", self._unit_state), Stage("encoder", encode)]

    def decoding_stages(self) -> list[Stage]:
        """Call `use_ddim` first. diffusers' own step cannot be traced with the step's number as an input."""
        scheduler, steps = self.model.noise_scheduler, self.model.num_inference_steps
        scheduler.set_timesteps(steps)
        signal = torch.cat([scheduler.alphas_cumprod[scheduler.timesteps], torch.ones(1)])  # its share of the variance
        levels = torch.stack([signal.sqrt(), (1 - signal).sqrt()], dim=1).to(self.device)
        times = scheduler.timesteps.to(self.device)

        def denoise(given: Tensors) -> Tensors:
            point, step = given["noise"], given["step"]
            (kept, added), (next_kept, next_added) = (levels.index_select(0, at)[0].unbind() for at in (step, step + 1))
            output = self.model.unet(point, times.index_select(0, step).expand(len(point)), global_cond=given[_ENCODED])
            if self.settings.prediction_type == "epsilon":
                clean, noise = (point - added * output) / kept, output
            else:
                clean, noise = output, (point - kept * output) / added
            if self.settings.clip_sample:
                clean = clean.clamp(-self.settings.clip_sample_range, self.settings.clip_sample_range)
            return {"noise": next_kept * clean + next_added * noise, "step": step + 1}

        return [
            Stage("start", lambda given: {"step": given["noise"].new_zeros(1, dtype=torch.int32)}),
            Stage("head", denoise, steps),
            Stage("actions", lambda given: self._actions(given["noise"][:, self._now :])),
        ]

    def _find_timing(self) -> Timing:
        settings = self.settings
        return Timing(settings.n_obs_steps, settings.horizon - settings.n_obs_steps + 1, settings.n_action_steps)


def load_checkpoint(folder: Path, fps: int) -> Checkpoint:
    kind = read_json(folder / "config.json", dict[str, Any]).get("type")
    if not isinstance(kind, str):
        raise UserError(f"{folder} is not a LeRobot checkpoint: its config.json has no policy type.")
    if not any(folder.glob("*model*.safetensors")):
        raise UserError(f"{folder} has a config.json but no weights (model.safetensors). Copy the whole folder.")
    return {"act": Act, "diffusion": Diffusion}.get(kind, Checkpoint)(folder, fps).eval().to(best_device())


def _tokens(feature_map: Tensor) -> Tensor:
    """(B, D, rows, columns) to (rows * columns, B, D)."""
    return feature_map.flatten(2).permute(2, 0, 1)
