"""REINFORCE (Williams 1992), with the baseline of least variance."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ext.common.checks import check_choice
from sb3_ext.common.observations import select
from sb3_ext.networks.optimizer import descend
from sb3_ext.ops import baselines
from sb3_ext.ops.returns import discounted_sums
from sb3_ext.policy_gradient.episodic import EpisodicAlgorithm
from sb3_ext.policy_gradient.rollout import Rollout

BASELINES = ("optimal", "optimal_per_parameter", "mean", "timestep", "value", "none")
#: The share of a batch's baseline statistics that lasts into the next batch.
BASELINE_MEMORY = 0.5
CRITIC_BATCH_SIZE = 64


class REINFORCE(EpisodicAlgorithm):
    """One gradient step for each batch of whole episodes, along the mean over episodes of Σ_t score_t·(W_t − b).

    :param n_episodes: episodes an update; raised to the number of envs if that is larger.
    :param baseline: `"optimal"`, `"optimal_per_parameter"`, `"mean"`, `"timestep"`, `"value"` or `"none"`.
    :param reward_to_go: whether W_t is the return from step t, or that of the whole episode.
    :param normalize_advantage: divide W − b by the batch's standard deviation of W. No mean is subtracted.
    :param learn_std: whether a Gaussian policy learns its standard deviation.
    :param ent_coef: weight of the entropy, summed over each episode's steps.
    :param max_grad_norm: clip the gradient to this norm; None does not clip.
    :param max_episode_steps: an episode that lasts this long is cut, as if by a time limit.

    The other arguments are SB3's.
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 3e-3,
        n_episodes: int = 4,
        gamma: float = 0.99,
        baseline: str = "optimal",
        reward_to_go: bool = True,
        normalize_advantage: bool = False,
        learn_std: bool = True,
        ent_coef: float = 0.0,
        max_grad_norm: float | None = None,
        max_episode_steps: int = 10_000,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.n_episodes = n_episodes
        self.baseline = baseline
        self.reward_to_go = reward_to_go
        self.normalize_advantage = normalize_advantage
        self.learn_std = learn_std
        self.max_episode_steps = max_episode_steps
        self._baseline_sums: dict[str, np.ndarray] = {}
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            gamma=gamma,
            ent_coef=ent_coef,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("baseline", self.baseline, BASELINES)

    def _setup_model(self) -> None:
        super()._setup_model()
        if hasattr(self.policy, "log_std"):
            self.policy.log_std.requires_grad_(self.learn_std)

    def _update(self, rollout: Rollout) -> None:
        rewards = rollout.rewards
        if self.baseline == "value":
            rewards = rewards + self.gamma * self._final_values(rollout)
        returns = discounted_sums(rewards, rollout.ends, self.gamma)

        gradients = self._episode_gradients(rollout, returns)
        actor = self._actor
        actor.parameters.set_gradient(-gradients.mean(0))
        self.logger.record(
            "train/gradient_norm", descend(self.policy.optimizer, [actor.parameters], self.max_grad_norm)
        )
        if len(gradients) > 1:
            self.logger.record("train/gradient_variance", float(gradients.var(0, ddof=1).sum()))
        if self.baseline == "value":
            # Only now, so that the baseline has not seen the episodes that it was applied to.
            self._fit_critic(rollout.observations, returns, n_epochs=1, batch_size=CRITIC_BATCH_SIZE)

    def _episode_gradients(self, rollout: Rollout, returns: np.ndarray) -> np.ndarray:
        """`[episodes, P]`: each episode's estimate u − b·g of the policy gradient."""
        episodes = rollout.stretches()
        weights = [
            returns[steps] if self.reward_to_go else np.full_like(returns[steps], returns[steps.start])
            for steps in episodes
        ]
        scale = float(np.concatenate(weights).std()) if self.normalize_advantage else 1.0
        scale = scale if scale > 1e-8 else 1.0
        step_baselines = self._step_baselines(rollout, weights)
        needs_scores = self.baseline.startswith("optimal")

        actor, distribution = self._actor, self._distribution
        weighted_scores, scores, bonuses, entropy = [], [], [], 0.0
        for steps, weight, baseline in zip(episodes, weights, step_baselines, strict=True):
            tape = actor.record(select(rollout.observations, steps))
            score = distribution.score(tape.outputs, rollout.actions[steps])
            weighted_scores.append(tape.pull_back(score * (weight - baseline)[:, None]))
            if needs_scores:
                scores.append(tape.pull_back(score))
            if self.ent_coef:
                bonuses.append(tape.pull_back(distribution.entropy_gradient(tape.outputs)))
            entropy += float(distribution.entropy(tape.outputs).sum())
        self.logger.record("train/entropy_loss", -entropy / len(rollout))

        gradients = np.array(weighted_scores)
        if needs_scores:
            terms = baselines.optimal_terms(np.array(scores), gradients, self.baseline == "optimal_per_parameter")
            step_baselines = list(self._from_other_episodes(terms))
            gradients -= np.reshape(step_baselines, (len(episodes), -1)) * scores
        self.logger.record("train/baseline", float(np.mean([np.mean(baseline) for baseline in step_baselines])))
        return gradients / scale + (self.ent_coef * np.array(bonuses) if self.ent_coef else 0.0)

    def _step_baselines(self, rollout: Rollout, weights: list[np.ndarray]) -> list[Any]:
        """For each episode, the baselines that need no gradient: one number, or one a step."""
        match self.baseline:
            case "mean":
                return list(self._from_other_episodes(baselines.mean_terms(weights)))
            case "timestep":
                table = self._from_other_episodes(baselines.timestep_terms(weights))
                return [row[: len(weight)] for row, weight in zip(table, weights, strict=True)]
            case "value":
                values = self._critic(rollout.observations)[:, 0]
                return [values[steps] for steps in rollout.stretches()]
        return [0.0] * len(weights)

    def _from_other_episodes(self, terms: np.ndarray) -> np.ndarray:
        """Each episode's baseline from the rest of its batch and, fading, from earlier batches."""
        earlier = np.zeros_like(terms[:, 0])
        if (sums := self._baseline_sums.get(self.baseline)) is not None:
            # The longest episode differs from batch to batch.
            shared = tuple(map(slice, np.minimum(sums.shape, earlier.shape)))
            earlier[shared] = sums[shared]
        self._baseline_sums = {self.baseline: BASELINE_MEMORY * (earlier + terms.sum(1))}
        return baselines.leave_one_out(terms, earlier)
