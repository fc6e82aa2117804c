"""A policy gradient that keeps the mean of `info["cost"]` under a limit, by dual ascent on the price of cost."""

from sb3_ext import REINFORCE, with_arguments


@with_arguments
class ConstrainedPG(REINFORCE):
    cost_limit: float = 0.1
    price: float = 0.0
    price_step: float = 0.1

    def extra_columns(self, step):
        return {"costs": [info["cost"] for info in step.infos]}

    def train(self):
        buffer = self.rollout_buffer
        buffer.rewards -= self.price * buffer.costs
        super().train()
        self.price = max(0.0, self.price + self.price_step * (buffer.costs.mean() - self.cost_limit))
