"""Fitted Q evaluation (Le et al. 2019): exact where states recur, and with a network where they do not.

Both kinds fit to the episodes in given numbers, so that they can be bootstrapped.
"""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from scipy import sparse
from scipy.sparse.linalg import splu
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.common.observations import select
from sb3_ext.networks.network import Network
from sb3_ext.networks.optimizer import descend
from sb3_ext.networks.q_network import q_network
from sb3_ext.offline.logged_steps import CHUNK, LoggedSteps, chunks
from sb3_ext.ops.exploration import supported
from sb3_ext.ops.returns import discounted_sums, retrace_targets
from sb3_ext.ops.value_losses import choice_loss
from sb3_ext.value_based.policies import MlpPolicy, MultiInputPolicy

#: A table is used if the log visits a state this often, on average.
VISITS = 10
#: An action is not covered if the cloned logger takes it less than this share as often as its likeliest.
COVERED, CLONING_UPDATES = 0.01, 1500
#: A network's targets look ahead within windows of this many steps, and it learns returns at this size.
WINDOW, VALUE_SIZE = 8, 16.0
BATCH, LEARNING_RATE = 128, 3e-3


class Values(NamedTuple):
    taken: np.ndarray  #: [N], Q of each logged action
    expected: np.ndarray  #: [rows], E_π Q

    def errors(self, steps: LoggedSteps) -> np.ndarray:
        return steps.rewards + steps.discounts * self.expected[steps.successors] - self.taken


class Gaps(NamedTuple):
    uncovered: float  #: E[γ^t], where t is when the policy first takes an action that the logger does not
    variance: float  #: what the bootstrap misses


def recurring_states(steps: LoggedSteps) -> np.ndarray | None:
    """The number of each row's state, or None if too few of them recur. A state includes its mask."""
    seen, space = steps.observations, steps.model.observation_space
    parts = [*(seen.values() if isinstance(seen, dict) else [seen]), *([] if steps.masks is None else [steps.masks])]
    size, numbers = len(steps.policy), {}  # type: ignore[var-annotated]
    limit, states = size if isinstance(space, spaces.Discrete | spaces.Tuple) else size / VISITS, np.zeros(size, int)
    for rows in chunks(size):
        block = np.hstack([part[rows].reshape(len(states[rows]), -1).view(np.uint8) for part in parts])
        states[rows] = [numbers.setdefault(row.tobytes(), len(numbers)) for row in block]
        if len(numbers) > limit:
            return None
    return states


class TableFit:
    """The policy's exact values in the MDP that the log's frequencies make.

    An action that a state never had counts as the logger's average one there, and a state that was never left as the
    log's average step.
    """

    n_fits = 200

    def __init__(self, steps: LoggedSteps, states: np.ndarray) -> None:
        self.steps, self.states, self.n_states = steps, states, states.max() + 1
        self.policy = np.zeros((self.n_states, steps.policy.shape[1]))
        self.policy[states] = steps.policy
        self.origins, self.reached = states[: len(steps.actions)], states[steps.successors]
        self.pairs = self.origins * self.policy.shape[1] + steps.actions
        # At γ = 1, a policy that never ends gets a huge value in place of a singular matrix.
        self.discounts = np.minimum(steps.discounts, 1 - 1e-12)

    def _system(self, shares: np.ndarray) -> Any:
        """Solves V(s) = rewards(s) + Σ shares·γ·V(s′), where the sum is over the steps from s."""
        used, shape = shares.nonzero()[0], (self.n_states, self.n_states)
        chain = sparse.csc_array(((shares * self.discounts)[used], (self.origins[used], self.reached[used])), shape)
        return splu(sparse.eye_array(self.n_states, format="csc") - chain)

    def _shares(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The visits of each pair; each step's share in its state's value; and each state's share without a step."""
        visits = np.bincount(self.pairs, weights, self.policy.size)
        shares = weights * (self.policy.ravel() / np.maximum(visits, 1))[self.pairs]
        return visits, shares, (self.policy * (visits.reshape(self.policy.shape) == 0)).sum(1)

    def values(self, counts: np.ndarray) -> Values:
        weights, rewards = counts[self.steps.episodes].astype(float), self.steps.rewards
        visits, shares, missing = self._shares(weights)
        departures = visits.reshape(self.policy.shape).sum(1)
        shares += weights * (missing / np.maximum(departures, 1))[self.origins]
        earned = np.bincount(self.origins, shares * rewards, self.n_states)
        known, unknown = self._system(shares).solve(np.c_[earned, departures == 0]).T
        # The value of a state that was never left is the mean target, which depends on it in turn.
        onward = weights * self.discounts
        average = (weights @ rewards + onward @ known[self.reached]) / (weights.sum() - onward @ unknown[self.reached])
        expected = known + average * unknown
        totals = np.bincount(self.pairs, weights * rewards + onward * expected[self.reached], self.policy.size)
        q_values = np.where(visits > 0, totals / np.maximum(visits, 1), expected.repeat(self.policy.shape[1]))
        return Values(q_values[self.pairs], expected[self.states])

    def gaps(self, values: Values) -> Gaps:
        steps, (visits, shares, missing) = self.steps, self._shares(np.ones(len(self.pairs)))
        starts = np.bincount(self.origins[steps.firsts], minlength=self.n_states) / steps.n_episodes
        occupancy = self._system(shares).solve(starts, "T")
        # A bootstrap cannot draw a rare outcome that a pair has not had yet, so each is allowed two of the worst size.
        leverage = (occupancy[:, None] * self.policy).ravel() / (visits + 1)
        return Gaps(
            float(occupancy @ missing), float(2 * np.square(values.errors(steps)).max() * (leverage @ leverage))
        )


class NetworkFit:
    """Regresses Q(s,a) on r + γE_π Q(s′,·), carried along the log for as long as it agrees with π (tree backup)."""

    n_fits = 5

    def __init__(self, steps: LoggedSteps, n_updates: int, rng: np.random.Generator) -> None:
        self.steps, self.n_updates, self.rng = steps, n_updates, rng
        self.scale = (steps.return_size or 1.0) / VALUE_SIZE
        # Every return lies between these, and extrapolation must too.
        returns = steps.rewards / np.maximum(1 - steps.discounts, 1e-6) / self.scale
        self.limits = returns.min(), returns.max()

    def _new_network(self) -> tuple[Network, th.optim.Optimizer]:
        steps, space = self.steps, self.steps.model.observation_space
        options: dict[str, Any] = {"auto_scale": True}
        if any(map(is_image_space, space.values() if isinstance(space, spaces.Dict) else [space])):
            theirs = getattr(steps.model, "policy", steps.model)
            options |= {
                name: getattr(theirs, name) for name in ("features_extractor_class", "features_extractor_kwargs")
            }
        kind = MultiInputPolicy if isinstance(space, spaces.Dict) else MlpPolicy
        with th.random.fork_rng([]):
            th.default_generator.manual_seed(int(self.rng.integers(2**31)))
            policy: Any = kind(space, spaces.Discrete(steps.policy.shape[1]), lambda _: LEARNING_RATE, **options)
        for rows in chunks(len(steps.policy)):
            policy.units.observe(select(steps.observations, rows), clips=False)
        return q_network(policy.to(steps.model.device).q_net, policy)[0], policy.optimizer

    def _outputs(self, network: Network) -> np.ndarray:
        return np.concatenate(
            [network(select(self.steps.observations, rows)) for rows in chunks(len(self.steps.policy))]
        )

    def _targets(self, q_values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """For windows of steps, end to end, from the Q-values of the states that they reached."""
        steps, following = self.steps, (rows + 1) % len(self.steps.actions)
        chances, next_taken = steps.policy[steps.successors[rows]], (np.arange(len(rows)), steps.actions[following])
        expected = np.einsum("na,na->n", q_values, chances) * (steps.discounts[rows] > 0)
        parts = [
            steps.rewards[rows] / self.scale,
            expected,
            q_values[next_taken],
            chances[next_taken] * ~steps.ends[rows],
        ]
        rewards, expected, next_q_values, traces = np.reshape(parts, (4, -1, WINDOW))
        lengths, ended = np.full(len(rewards), WINDOW), np.zeros(len(rewards), bool)
        return retrace_targets(rewards, expected, next_q_values, traces, lengths, ended, steps.gamma).ravel()

    def values(self, counts: np.ndarray) -> Values:
        steps, (network, optimizer) = self.steps, self._new_network()
        # The drawn episodes end to end, in a ring, so that every step is as likely to lie in a window.
        ring = np.concatenate([(counts[steps.episodes] > copy).nonzero()[0] for copy in range(counts.max())])
        # Values are learned as offsets from the logger's mean, which bootstrapping would take long to reach.
        offset = steps.rewards[ring].sum() / self.scale / max(len(ring) - steps.discounts[ring].sum(), 1)
        # Targets are renewed only as often as the horizon needs, since each renewal compounds the fit's errors.
        horizon = 1 / (1 - steps.gamma) if steps.gamma < 1 else steps.times.max() + 1
        a_round = int(np.clip(self.n_updates / (3 * horizon), 1, CHUNK // BATCH))
        for done in range(0, self.n_updates, a_round):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / self.n_updates)
            starts = self.rng.integers(len(ring), size=(a_round * BATCH // WINDOW, 1))
            rows = ring[(starts + np.arange(WINDOW)) % len(ring)].ravel()
            reached = network(select(steps.observations, steps.successors[rows])) + offset
            targets = self._targets(reached.clip(*self.limits), rows) - offset
            for batch in self.rng.permutation(len(rows)).reshape(-1, BATCH):
                tape = network.record(select(steps.observations, rows[batch]))
                taken, gradient = (np.arange(BATCH), steps.actions[rows[batch]]), np.zeros_like(tape.outputs)
                gradient[taken] = (tape.outputs[taken] - targets[batch]) / BATCH
                tape.backward(gradient)
                descend(optimizer, [tape.parameters], None)
        q_values = (self._outputs(network).astype(np.float64) + offset).clip(*self.limits) * self.scale
        return Values(steps.taken(q_values), np.einsum("na,na->n", q_values, steps.policy))

    def gaps(self, values: Values) -> Gaps:
        """Along the logged episodes, with a clone of the logger to say what it never does."""
        steps, (network, optimizer), n_updates = self.steps, self._new_network(), min(self.n_updates, CLONING_UPDATES)
        for done in range(n_updates):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / n_updates)
            rows = self.rng.integers(len(steps.actions), size=BATCH)
            tape = network.record(select(steps.observations, rows))
            masks = None if steps.masks is None else steps.masks[rows]
            tape.backward(choice_loss(tape.outputs, steps.actions[rows], masks)[1] / BATCH)
            descend(optimizer, [tape.parameters], None)
        covered = supported(self._outputs(network), steps.masks, COVERED)
        covered[np.arange(len(steps.actions)), steps.actions] = True
        leaving = (steps.policy * ~covered).sum(1)[: len(steps.actions)]
        staying = np.log(np.maximum(1 - leaving, 1e-30))
        onward = discounted_sums(staying, steps.ends, 1.0)
        stayed = np.exp(onward[steps.firsts][steps.episodes] - onward)
        return Gaps(float((steps.gamma**steps.times * stayed) @ leaving / steps.n_episodes), 0.0)
