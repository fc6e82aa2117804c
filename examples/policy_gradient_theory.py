"""Three facts behind policy gradients, computed exactly on a gridworld, with no sampling."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import softmax

from options import parse_options
from sb3_ext.tabular import policy_evaluation, value_iteration


class Exact:
    def __init__(self, env_id="Grid/FourRooms-v0", gamma=0.95):
        self.mdp, self.gamma = gym.make(env_id).unwrapped.mdp, gamma
        mdp, self.shape = self.mdp, (self.mdp.n_states, self.mdp.n_actions)
        rows = np.repeat(np.arange(np.prod(self.shape)), np.diff(mdp.offsets))
        moves = np.zeros((rows[-1] + 1, mdp.n_states))
        np.add.at(moves, (rows, mdp.next_states), mdp.probabilities)  # The goal absorbs, and pays nothing more.
        self.moves = moves.reshape(*self.shape, -1)
        self.rewards = np.bincount(rows, mdp.probabilities * mdp.rewards).reshape(self.shape)

    def performance(self, policy):
        return self.mdp.initial_distribution @ policy_evaluation(self.mdp, policy, self.gamma)

    def advantages(self, policy):
        values = policy_evaluation(self.mdp, policy, self.gamma)
        return self.rewards + self.gamma * self.moves @ values - values[:, None]

    def chain(self, policy):
        return np.einsum("sa,san->sn", policy, self.moves)

    def visits(self, policy):
        """Σ_t γ^t P(s_t = s)."""
        return np.linalg.solve(np.eye(self.shape[0]) - self.gamma * self.chain(policy).T, self.mdp.initial_distribution)

    def expected_advantage(self, visitor, new, old):
        """Σ_t γ^t E[A^old(s, a)], with states from `visitor` and actions from `new`."""
        return self.visits(visitor) @ (new * self.advantages(old)).sum(1)

    def state_distances(self, first, second, horizon):
        """The L1 distance between the two policies' state distributions at each step."""
        chains, states, distances = (self.chain(first), self.chain(second)), [self.mdp.initial_distribution] * 2, []
        for _ in range(horizon):
            distances.append(np.abs(states[0] - states[1]).sum())
            states = [state @ chain for state, chain in zip(states, chains, strict=True)]
        return np.array(distances)

    def gradient(self, logits):
        policy = softmax(logits, axis=1)
        return self.visits(policy)[:, None] * policy * self.advantages(policy)

    def ascend(self, natural, n_steps, rate=10.0):
        """For a tabular softmax, the natural gradient is the advantage."""
        logits, curve = np.zeros(self.shape), []
        for _ in range(n_steps):
            curve.append(self.performance(softmax(logits, axis=1)))
            direction = self.advantages(softmax(logits, axis=1)) if natural else self.gradient(logits)
            logits += rate * direction
        return curve


def main():
    options, exact = parse_options(__doc__), Exact()
    best = value_iteration(exact.mdp, exact.gamma)
    uniform, optimal = np.full(exact.shape, 0.25), np.eye(4)[best.policy]
    figure, (identity, bound, ascent) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")

    shares = np.linspace(0, 1, 11)
    mixtures = [uniform + share * (optimal - uniform) for share in shares]
    identity.plot(
        shares, [exact.performance(new) - exact.performance(uniform) for new in mixtures], label="J(π′) − J(π)"
    )
    identity.plot(
        shares, [exact.expected_advantage(new, new, uniform) for new in mixtures], "o", label="advantage along π′"
    )
    identity.plot(
        shares, [exact.expected_advantage(uniform, new, uniform) for new in mixtures], "--", label="on π's states"
    )
    identity.set(title="The performance-difference identity", xlabel="share of the optimal policy in π′")

    for color, share in (("C0", 0.02), ("C1", 0.1)):
        epsilon = 0.75 * share  # The total variation between the two policies, in every state.
        bound.plot(
            exact.state_distances(uniform, uniform + share * (optimal - uniform), 30), color, label=f"ε = {epsilon:.3f}"
        )
        bound.plot(2 * epsilon * np.arange(30), f"{color}--", label="its bound, 2εt")
    bound.set(title="Close policies visit close states", xlabel="step t", ylabel="L1 distance", ylim=(0, 1))

    for natural, label in ((False, "plain"), (True, "natural")):
        ascent.plot(exact.ascend(natural, 5 if options.quick else 200), label=label)
    ascent.axhline(exact.performance(optimal), color="grey", linestyle=":", label="optimum")
    ascent.set(title="Gradient ascent at one learning rate", xlabel="step", ylabel="J(π)")
    for panel in figure.axes:
        panel.legend()
    figure.savefig(options.output / "policy_gradient_theory.png", dpi=100)


if __name__ == "__main__":
    main()
