"""ResiP (arXiv 2407.16677): PPO learns a Gaussian correction, of fixed spread, for every control step."""

from torch import Tensor

from robopolicy.contracts import Observation
from robopolicy.policy.base import SteerablePolicy
from robopolicy.policy.layers import log_normal
from robopolicy.policy.stages import Tensors
from robopolicy.rl.method import Learners
from robopolicy.rl.on_policy import Ppo, PpoSettings, clipped
from robopolicy.rl.settings import Exploration, Kl, Reach, SmoothNoise
from robopolicy.rl.stepwise import Stepwise
from robopolicy.rl.transitions import Memo, Transitions


class Config(PpoSettings, frozen=True, kw_only=True):
    reach: Reach = 1.0
    exploration: Exploration = 0.15
    smooth_noise: SmoothNoise = True
    kl: Kl = 0.0


class Resip(Stepwise, Ppo):
    defaults = {
        "env_steps": 2_000_000,
        "batch_size": 512,
        "rounds": 8,
        "gae_lambda": 0.9,
        "epochs": 2,
        "warm_up": 0.03,
    }
    config: Config

    def build(self, base: SteerablePolicy) -> Learners:
        return [self.use_critic(self.use_reflex(base))], [self.policy.actor]

    def act(self, observation: Observation, encoded: Tensors) -> tuple[Tensor, Memo]:
        return self.act_with_noise(observation, encoded, self.config.exploration, self.config.smooth_noise)

    def appraise(self, rounds: Transitions) -> Tensors:
        """The action drawn is the mean and its noise, whatever the joints' limits then did to it."""
        drawn = self.policy.correction(rounds.memo["features"]) + rounds.memo["noise"]
        return super().appraise(rounds) | {"drawn": drawn}

    def actor_losses(self, rows: Memo) -> Tensors:
        config, mean = self.config, self.policy.correction(rows["features"])
        change = log_normal(rows["drawn"] - mean, config.exploration) - log_normal(rows["noise"], config.exploration)
        return clipped(change.sum(1), rows["advantage"], config.clip, config.clip) | {
            "kl_loss": config.kl * self.divergence_from_base(mean, config.exploration),
            "correction": mean.square().mean().sqrt(),
        }

    def cloning_errors(self, recorded: Transitions) -> Tensor:
        return self.distances(self.policy.correction(recorded.memo["features"]), recorded.action)
