"""Goes on cloning, on what is in replay."""

from typing import Annotated

from torch import Tensor

from robopolicy.policy.cloned import blurred
from robopolicy.policy.draws import Draws
from robopolicy.policy.wrappers.tuned import Tuned
from robopolicy.recipes import Amount, doc
from robopolicy.rl.method import weighted_mean
from robopolicy.rl.transitions import Transitions

Failures = Annotated[bool, doc("Imitate failed episodes too, as the papers do.")]
FeatureNoise = Annotated[Amount, doc("Noise on the features that imitation sees, against memorising.")]


def imitation_errors(policy: Tuned, batch: Transitions, feature_noise: float) -> Tensor:
    """The head's own loss for each row. The memos must keep context and plans."""
    memo = batch.memo
    draws = Draws(len(batch.reward), slice(None), batch.reward.device)
    features = blurred(memo["features"], policy.normalizer.state_size, feature_noise, draws)
    return policy.head.loss(memo | {"features": features}, memo["plan"], draws)


def imitation_loss(policy: Tuned, batch: Transitions, feature_noise: float, failures: bool) -> Tensor:
    return weighted_mean(imitation_errors(policy, batch, feature_noise), (batch.returns > 0) | failures)
