"""Munchausen DQN (Vieillard et al. 2020): soft targets, with the scaled log-policy added to the reward."""

import torch as th

from sb3_ext import DoubleDQN, with_arguments


@with_arguments
class MunchausenDQN(DoubleDQN):
    temperature: float = 0.03
    bonus: float = 0.9

    def td_targets(self, batch):
        tau = self.temperature * batch.value_scale
        now, then = batch.target_q_values / tau, batch.next_target_q_values / tau
        if batch.action_masks is not None:
            now, then = now.where(batch.action_masks, -th.inf), then.where(batch.next_action_masks, -th.inf)
        log_policy = now.log_softmax(1).gather(1, batch.actions.view(-1, 1))[:, 0]
        bonus = self.bonus * (tau * log_policy).clamp(min=-batch.value_scale)
        return batch.rewards + bonus + batch.discounts * tau * then.logsumexp(1)
