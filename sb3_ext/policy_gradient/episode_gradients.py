"""REINFORCE's estimator, on-policy or reweighted: the mean over episodes of Σ_t score_t·(W_t − b)."""

from typing import Any

import numpy as np

from sb3_ext.common.checks import check_choice, check_count
from sb3_ext.common.observations import select
from sb3_ext.ops import baselines
from sb3_ext.ops.returns import discounted_sums, first_steps
from sb3_ext.policy_gradient.episodic import EpisodeQuota
from sb3_ext.policy_gradient.rollout import Rollout

CONSTANTS = "optimal", "optimal_per_parameter"
BASELINES = (*CONSTANTS, "optimal_timestep", "optimal_state", "mean", "timestep", "value", "none")
CRITIC_BATCH_SIZE = 64
CRITIC_EPOCHS = 3
#: Without `n_episodes`, a batch is as many episodes as earlier ones suggest will take this many steps.
BATCH_STEPS = 500
FEWEST_EPISODES, MOST_EPISODES = 2, 64


class EpisodeGradients:
    """Reads its settings from the agent, and keeps its statistics there, where they are saved.

    :param memory: the share of a batch's baseline statistics that lasts into the next batch.
    """

    def __init__(self, agent: Any, memory: float) -> None:
        self._agent, self._memory = agent, memory
        vars(agent).setdefault("_baseline_sums", {})
        vars(agent).setdefault("_episode_length", None)
        vars(agent).setdefault("_time_limit", None)
        if hasattr(agent.policy, "log_std"):
            agent.policy.log_std.requires_grad_(agent.learn_std)

    @staticmethod
    def check_arguments(agent: Any) -> None:
        if agent.n_episodes is not None:
            check_count("n_episodes", agent.n_episodes)
        check_count("max_episode_steps", agent.max_episode_steps)
        check_choice("baseline", agent.baseline, BASELINES)

    def quota(self) -> EpisodeQuota:
        """The number is fixed before the batch begins, so that no episode's own length decides whether it counts."""
        agent = self._agent
        fitting = round(BATCH_STEPS / (agent._episode_length or BATCH_STEPS))
        n_episodes = agent.n_episodes or min(max(fitting, FEWEST_EPISODES), MOST_EPISODES)
        return EpisodeQuota(agent.rollout_buffer, n_episodes, agent.max_episode_steps)

    def rewards(self, rollout: Rollout) -> np.ndarray:
        """With a critic, the last reward of an episode that was cut includes the value of what would have followed."""
        agent = self._agent
        return rollout.rewards + agent.gamma * agent._final_values(rollout) if agent.has_critic else rollout.rewards

    def weights(self, rollout: Rollout) -> np.ndarray:
        """W_t."""
        returns = discounted_sums(self.rewards(rollout), rollout.ends, self._agent.gamma)
        return returns if self._agent.reward_to_go else returns[first_steps(rollout.ends)]

    def squared_scores(self, rollout: Rollout) -> np.ndarray:
        """`[N]`: ‖∇log π(a_t|s_t)‖² over all the actor's weights."""
        actor = self._agent._actor
        scores = actor.distribution.score(actor(rollout.observations, rollout.masks()), rollout.actions)
        return actor.network.squared_gradient_norms(rollout.observations, scores)

    def __call__(self, rollout: Rollout, weights: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """`[episodes, P]`: each episode's u − b·g, with u = Σ_t score_t·weight_t and g = Σ_t score_t·multiplier_t."""
        agent, episodes = self._agent, rollout.stretches()
        used = self._step_baselines(rollout, weights, multipliers)
        advantages = weights - used * multipliers

        actor, distribution = agent._actor, agent._actor.distribution
        weighted_scores, scores, bonuses, outputs = [], [], [], []
        for steps in episodes:
            tape = actor.record(select(rollout.observations, steps), rollout.masks(steps))
            score = distribution.score(tape.outputs, rollout.actions[steps])
            weighted_scores.append(tape.pull_back(score * advantages[steps, None]))
            if agent.baseline in CONSTANTS:
                scores.append(tape.pull_back(score * multipliers[steps, None]))
            if agent.ent_coef:
                bonuses.append(tape.pull_back(distribution.entropy_gradient(tape.outputs) * multipliers[steps, None]))
            outputs.append(tape.outputs)

        gradients = np.array(weighted_scores)
        if agent.baseline in CONSTANTS:
            terms = baselines.optimal_terms(np.array(scores), gradients, agent.baseline == "optimal_per_parameter")
            used = self._from_other_episodes(terms).astype(np.float32)
            gradients -= used.reshape(len(episodes), -1) * scores
        if agent.normalize_advantage and (spread := weights.std()) > 1e-8:
            gradients /= spread
        agent.logger.record("train/baseline", float(used.mean()) * agent.value_scale)
        agent._log_entropy(np.concatenate(outputs))
        return gradients + agent.ent_coef * np.array(bonuses) if agent.ent_coef else gradients

    def _step_baselines(self, rollout: Rollout, weights: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """`[N]`: the baselines that need no episode's whole gradient, and 0 for the others."""
        baseline = self._agent.baseline
        if baseline in ("value", "optimal_state"):
            values = self._agent._critic(rollout.observations)[:, 0]
            return values if baseline == "value" else values * self._horizon_left(rollout)
        if baseline not in ("mean", "timestep", "optimal_timestep"):
            return np.zeros(len(rollout))
        counts = self.squared_scores(rollout) * multipliers if baseline == "optimal_timestep" else 1
        by_episode = ([steps[one] for one in rollout.stretches()] for steps in (counts * weights, counts * multipliers))
        terms = baselines.mean_terms if baseline == "mean" else baselines.timestep_terms
        table = self._from_other_episodes(terms(*by_episode))
        episodes, times = rollout.ends.cumsum() - rollout.ends, np.arange(len(rollout)) - first_steps(rollout.ends)
        return table[episodes] if baseline == "mean" else table[episodes, times]

    def _horizon_left(self, rollout: Rollout) -> np.ndarray:
        """`[N]`: the share of an episode's discounted length that lies ahead, if earlier ones met a time limit.

        W_t shrinks as the limit nears, which the state does not show. So the network's output is multiplied by this.
        """
        agent, times = self._agent, np.arange(len(rollout)) - first_steps(rollout.ends)
        if agent._time_limit is None or not agent.reward_to_go:
            return np.ones(len(rollout))
        lengths = np.cumsum(float(agent.gamma) ** np.arange(agent._time_limit))
        return lengths[np.maximum(agent._time_limit - 1 - times, 0)] / lengths[-1]

    def _from_other_episodes(self, terms: np.ndarray) -> np.ndarray:
        """Each episode's baseline from the rest of its batch and, fading, from earlier batches."""
        agent, earlier = self._agent, np.zeros_like(terms[:, 0])
        if (sums := agent._baseline_sums.get(agent.baseline)) is not None:
            # The longest episode differs from batch to batch.
            shared = tuple(map(slice, np.minimum(sums.shape, earlier.shape)))
            earlier[shared] = sums[shared]
        agent._baseline_sums = {agent.baseline: self._memory * (earlier + terms.sum(1))}
        return baselines.leave_one_out(terms, earlier)

    def ascend(self, rollout: Rollout, gradients: np.ndarray) -> None:
        agent, gradient = self._agent, -gradients.mean(0)
        actor, extra, scale = agent._actor, agent._extra(rollout), agent.value_scale
        if agent._has_extra_loss:
            tape = actor.record(rollout.observations)
            gradient += tape.pull_back(extra.joined("distribution", np.zeros_like(tape.outputs)))
        actor.parameters.set_gradient(gradient)
        norm = extra.descend(agent.policy.optimizer, [actor.parameters], agent.max_grad_norm)
        agent.logger.record("train/gradient_norm", norm * scale)
        if len(gradients) > 1:
            variance = float(gradients.var(0, ddof=1, dtype=np.float64).sum())
            agent.logger.record("train/gradient_variance", variance * scale**2)

    def fit_baseline(self, rollout: Rollout) -> None:
        """After the actor's step, so that the baseline has not seen the episodes that it was applied to."""
        agent = self._agent
        agent._episode_length = len(rollout) / int(rollout.ends.sum())
        if len(rollout.cuts):
            agent._time_limit = max(agent._time_limit or 0, *(one.stop - one.start for one in rollout.stretches()))
        if agent.baseline == "value":
            returns = discounted_sums(self.rewards(rollout), rollout.ends, agent.gamma)
            agent._fit_critic(rollout, returns, CRITIC_EPOCHS, CRITIC_BATCH_SIZE)
        elif agent.baseline == "optimal_state" and (counts := self.squared_scores(rollout)).any():
            # Least squares with these weights gives b(s) = E[‖score‖²·W | s] / E[‖score‖² | s].
            left = self._horizon_left(rollout)
            targets, counts = self.weights(rollout) / left, counts * left**2
            agent._fit_critic(rollout, targets, CRITIC_EPOCHS, CRITIC_BATCH_SIZE, counts / counts.mean())
