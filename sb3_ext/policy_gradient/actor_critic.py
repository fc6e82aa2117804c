"""Actor-critic, with each of the textbook's choices of weight."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.checks import check_choice
from sb3_ext.networks.optimizer import descend
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.episodic import EpisodicAlgorithm
from sb3_ext.policy_gradient.networks import JointTape
from sb3_ext.policy_gradient.q_critic import WithQCritic
from sb3_ext.policy_gradient.rollout import Rollout

ADVANTAGES = ("td", "n_step", "return", "q", "advantage")
#: A constant rate keeps knocking a good policy over.
LEARNING_RATE = LinearSchedule(2e-3, 2e-5, 1.0)


class ActorCritic(WithQCritic, EpisodicAlgorithm):
    """One step for each rollout on −weight·log π − ent_coef·entropy + vf_coef·(V − target)², averaged over its steps.

    :param advantage: the weight. `"td"`: r + γV(s′) − V(s). `"n_step"`: the same up to the end of the rollout.
        `"return"`: G − V(s), from one whole episode an env in place of `n_steps`. `"q"`: a learned Q(s,a).
        `"advantage"`: Q(s,a) − V(s). Q and V learn from the same n-step targets.
    :param max_episode_steps: where `"return"` cuts an episode, as if by a time limit.

    The other arguments are those of SB3's `A2C`; `gae_lambda` shortens the n-step targets.
    """

    LOG_INTERVAL = 100
    n_episodes = 1

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = LEARNING_RATE,
        n_steps: int = 32,
        gamma: float = 0.99,
        *,
        advantage: str = "n_step",
        ent_coef: float = 0.01,
        max_grad_norm: float | None = 0.5,
        normalize_advantage: bool = False,
        max_episode_steps: int = 10_000,
        **kwargs: Any,
    ) -> None:
        self.advantage = advantage
        self.normalize_advantage = normalize_advantage
        self.max_episode_steps = max_episode_steps
        self._idle_since = {}
        kwargs |= {"n_steps": n_steps, "gamma": gamma, "ent_coef": ent_coef, "max_grad_norm": max_grad_norm}
        super().__init__(policy, env, learning_rate=learning_rate, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("advantage", self.advantage, ADVANTAGES)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._playing_since = {}
        if self.advantage in ("q", "advantage"):
            self._setup_q_critic()

    def _fill_buffer(self, env: VecEnv, callback: BaseCallback) -> bool:
        kind = EpisodicAlgorithm if self.advantage == "return" else PolicyGradientAlgorithm
        return kind._fill_buffer(self, env, callback)

    def _update(self, rollout: Rollout) -> None:
        tape, distribution = JointTape(self.policy, self._actor, self._critic, rollout.observations), self._distribution
        decay = {"td": 0.0, "return": 1.0}.get(self.advantage, self.gae_lambda)
        weights, targets = self._advantages(rollout, decay, tape.values)
        if self.q_net is not None:
            inputs, taken = self._q_inputs(rollout.observations, rollout.actions)
            q_tape = self._q.record(inputs)
            weights = self._normalized(q_tape.outputs[taken] - (tape.values if self.advantage == "advantage" else 0))
            self.logger.record("train/q_loss", self._fit_q(q_tape, taken, targets))

        ascent = distribution.score(tape.outputs, rollout.actions) * weights[:, None]
        if self.ent_coef:
            ascent += self.ent_coef * distribution.entropy_gradient(tape.outputs)
        errors = tape.values - targets
        tape.backward(ascent / -len(rollout), errors * (2 * self.vf_coef / len(rollout)))
        self._apply_gradients(tape.vectors)
        self.logger.record("train/value_loss", errors.dot(errors) / len(rollout))
        self.logger.record("train/entropy_loss", -float(distribution.entropy(tape.outputs).sum()) / len(rollout))

    def _apply_gradients(self, vectors: list[ParameterVector]) -> None:
        descend(self.policy.optimizer, vectors, self.max_grad_norm)
