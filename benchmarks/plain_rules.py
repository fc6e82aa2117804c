"""The book's pseudocode in plain Python and NumPy, as a student would write it. Each takes so many steps of an env."""

import heapq
from collections import defaultdict, deque

import numpy as np

ALPHA, GAMMA, EPSILON = 0.1, 0.95, 0.1
rng = np.random.default_rng(0)


def table(env):
    return np.zeros((env.observation_space.n, env.action_space.n))


def act(row):
    return rng.integers(len(row)) if rng.random() < EPSILON else rng.choice(np.flatnonzero(row == row.max()))


def chances(row, epsilon=EPSILON):
    best = row == row.max()
    return epsilon / len(row) + (1 - epsilon) * best / best.sum()


def steps(env, choose, count, explores=False):
    """Yields (state, action, reward, next state, next action, terminated, over)."""
    over, floor = True, np.flatnonzero(env.unwrapped.grid.playable) if explores else None
    for _ in range(count):
        if over:
            state, _ = env.reset(options={"state": rng.choice(floor)} if explores else None)
            action = rng.integers(env.action_space.n) if explores else choose(state)
        reached, reward, terminated, truncated, _ = env.step(action)
        following, over = choose(reached), terminated or truncated
        yield state, action, reward, reached, following, terminated, over
        state, action = reached, following


def n_step(env, count, n_steps, kind):
    q, values, window = table(env), np.zeros(env.observation_space.n), deque()
    choose = (lambda _: rng.integers(q.shape[1])) if kind == "td" else lambda state: act(q[state])
    for *step, reached, following, terminated, over in steps(env, choose, count):
        window.append(step)
        while window and (over or len(window) == n_steps):
            if kind == "td":
                rest = values[reached]
            else:
                rest = q[reached, following] if kind == "sarsa" else chances(q[reached]) @ q[reached]
            target = sum(GAMMA**k * reward for k, (_, _, reward) in enumerate(window))
            target += GAMMA ** len(window) * rest * (not terminated)
            state, action, _ = window.popleft()
            q[state, action] += ALPHA * (target - q[state, action])
            if kind == "td":
                values[state] += ALPHA * (target - values[state])


def retrace(env, count, n_steps):
    q, window = table(env), deque()
    for state, action, reward, reached, _, terminated, over in steps(env, lambda state: act(q[state]), count):
        window.append((state, action, reward, chances(q[state])[action]))
        while window and (over or len(window) == n_steps):
            rest = 0 if terminated else chances(q[reached]) @ q[reached]
            for state, action, reward, behavior in reversed(window):
                target, policy = reward + GAMMA * rest, chances(q[state])
                rest = policy @ q[state] + min(1, policy[action] / behavior) * (target - q[state, action])
            q[state, action] += ALPHA * (target - q[state, action])
            window.popleft()


def dyna(env, count, planning_steps, bonus=0.0):
    q, model, pairs = table(env), {}, []
    for now, (state, action, reward, reached, _, ends, _) in enumerate(steps(env, lambda state: act(q[state]), count)):
        q[state, action] += ALPHA * (reward + GAMMA * q[reached].max() * (not ends) - q[state, action])
        if (state, action) not in model:
            pairs.append((state, action))
        model[state, action] = reward, reached, ends, now
        for _ in range(planning_steps):
            reward, reached, ends, then = model[pair := pairs[rng.integers(len(pairs))]]
            reward += bonus * np.sqrt(now - then) if bonus else 0
            q[pair] += ALPHA * (reward + GAMMA * q[reached].max() * (not ends) - q[pair])


def prioritized_sweeping(env, count, planning_steps, threshold):
    q, model, before, queue = table(env), {}, defaultdict(set), []

    def error(pair):
        reward, reached, ends = model[pair]
        return reward + GAMMA * q[reached].max() * (not ends) - q[pair]

    def consider(pair):
        if (priority := abs(error(pair))) > threshold:
            heapq.heappush(queue, (-priority, pair))

    for state, action, reward, reached, _, ends, _ in steps(env, lambda state: act(q[state]), count):
        model[state, action] = reward, reached, ends
        before[reached].add((state, action))
        consider((state, action))
        for _ in range(planning_steps):
            if not queue:
                break
            pair = heapq.heappop(queue)[1]
            q[pair] += ALPHA * error(pair)
            for earlier in before[pair[0]]:
                consider(earlier)


def monte_carlo(env, count, off_policy):
    """With exploring starts, unless it is off-policy."""
    q, weights, episode = table(env), table(env), []
    for state, action, reward, *_, over in steps(env, lambda state: act(q[state]), count, explores=not off_policy):
        episode.append(((state, action), reward, chances(q[state])[action] if off_policy else 1))
        if over:
            first = {} if off_policy else {step[0]: time for time, step in reversed(list(enumerate(episode)))}
            total, ratio = 0.0, 1.0
            for time, (pair, reward, behavior) in reversed(list(enumerate(episode))):
                total = reward + GAMMA * total
                if off_policy or first[pair] == time:
                    weights[pair] += ratio
                    q[pair] += ratio / weights[pair] * (total - q[pair])
                if off_policy and not (ratio := ratio * chances(q[pair[0]], 0)[pair[1]] / behavior):
                    break
            episode = []
