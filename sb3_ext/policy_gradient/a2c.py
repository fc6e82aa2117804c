"""Synchronous advantage actor-critic."""

from dataclasses import KW_ONLY

import stable_baselines3 as sb3
from stable_baselines3.common.type_aliases import Schedule

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_number
from sb3_ext.policy_gradient.actor_critic import ActorCritic, n_step_update, rms_prop_kwargs
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.rollout import ESTIMATES, Rollout


@with_arguments
class A2C(PolicyGradientAlgorithm, sb3.A2C):
    """SB3's A2C: `ActorCritic(advantage="n_step")` with SB3's defaults.

    :param ent_coef: weight of the entropy bonus.
    """

    learning_rate: float | Schedule = 7e-4
    n_steps: int = 5
    gamma: float = 0.99
    gae_lambda: float = 1.0
    ent_coef: float = 0.0
    vf_coef: float = 0.5
    _: KW_ONLY
    max_grad_norm: float | None = 0.5  # type: ignore[assignment]
    rms_prop_eps: float = 1e-5
    use_rms_prop: bool = True
    normalize_advantage: bool = False

    TWIN, EDITABLE, LIKE, LOG_INTERVAL = sb3.A2C, ESTIMATES, ActorCritic, ActorCritic.LOG_INTERVAL
    INITIALIZERS = ActorCritic.INITIALIZERS
    BUILT_IN = *PolicyGradientAlgorithm.BUILT_IN, "use_rms_prop", "rms_prop_eps"
    _default_policy_kwargs = rms_prop_kwargs

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_number("rms_prop_eps", self.rms_prop_eps, 0, above=True)

    def _update(self, rollout: Rollout) -> None:
        outputs, advantages = n_step_update(self, rollout)
        log_probs = self._actor.distribution.log_prob(outputs, rollout.actions) - self._actor.log_volume
        unit = 1 if self.normalize_advantage else self.value_scale
        self.logger.record("train/policy_loss", -float(log_probs.dot(advantages)) / len(rollout) * unit)
