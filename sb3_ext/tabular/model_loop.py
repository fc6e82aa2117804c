"""Takes the steps that nobody looks at in the compiled loop, on the envs' model, and puts the envs where it ends."""

import math
import time
from typing import TYPE_CHECKING

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.common.quiet_callbacks import count_skipped, quiet_steps
from sb3_ext.tabular.known_envs import KnownEnvs, recognize
from sb3_ext.tabular.loops import Dynamics, Finished

if TYPE_CHECKING:
    from sb3_ext.tabular.learner import Learner

#: Shorter runs are not worth bringing the envs in step for.
MIN_STEPS = 8
#: A run is this long at most, so that Ctrl-C and progress bars stay lively.
MAX_STEPS, MAX_EPISODES, MAX_SECONDS = 2**20, 2**16, 0.2


class ModelLoop:
    """Lasts for one `learn`. `envs` is None unless they are known to follow their model."""

    def __init__(self, agent: "Learner") -> None:
        self._agent, self._quiet_until, self._chunk = agent, 0, 2**14
        self._generator: np.ndarray | None = None
        self.look()

    def look(self) -> None:
        """Read the envs' model as it is now. The policy then knows all of its masks."""
        agent, policy = self._agent, self._agent.policy
        assert agent.env is not None
        self.envs = recognize(agent.env, agent._read_model)
        #: Set it to None if the envs may have changed.
        self.dynamics: Dynamics | None = None
        if self.envs and (self.envs.mdp.n_states, self.envs.mdp.n_actions) != (policy.n_states, policy.n_actions):
            self.envs = None
        if self.envs:
            policy.set_masks(self.envs.mdp.action_masks if agent.use_masks else None)

    def play(self, callback: BaseCallback) -> bool:
        """Returns False if the next step must be a real one. The clock sets how many are taken, but not which."""
        agent, now, n_envs = self._agent, self._agent.num_timesteps, self._agent.n_envs
        if self.envs is None or agent._last_obs is None or agent._stepper.env is not agent.env:
            return False
        if now >= self._quiet_until:
            left = math.ceil((agent._total_timesteps - now) / n_envs)
            if min(quiet := quiet_steps(callback, now, n_envs), left) < MIN_STEPS:
                return False
            self._quiet_until = now + int(min(quiet, left - agent._closes_episode())) * n_envs
        if self.dynamics is None:
            if agent._watched:
                self.look()
            if self.envs is None:
                return False
            if self._generator is None:  # Seeded by the env's own, it goes on, and is saved, as that does.
                self._generator = self.envs.rng.integers(2**63, size=1, dtype=np.uint64)
            self.dynamics = self.envs.dynamics(self._generator, agent._start_states())

        parts = 100 if agent.verbose or agent.tensorboard_log or agent._custom_logger else 1  # So a log makes a curve.
        part = (agent._total_timesteps - agent._num_timesteps_at_start) // parts
        n_steps = max(min(self._quiet_until - now, self._chunk, part) // n_envs, 1)
        n_steps = min(n_steps, agent._make_room(n_steps * n_envs) // n_envs)
        n_episodes = int(min(agent._pace.episodes_ahead(parts), MAX_EPISODES))
        count_skipped(callback, self._run(self.envs, n_steps, n_episodes), n_envs)
        return True

    def _run(self, envs: KnownEnvs, n_steps: int, n_episodes: int) -> int:
        """At most that many steps of each env, and until that many episodes have ended. Returns the steps taken."""
        agent, n_envs = self._agent, self._agent.n_envs
        binding, playing, legal = agent._binding, agent._playing, agent.policy.table("legal")
        finished = Finished(*(np.empty(n_episodes + n_envs - 1, kind) for kind in (np.int64, np.int64, np.float64)))
        envs.read(playing)
        tables, binding.tables.latest[0] = binding.tables._replace(latest=np.zeros(0)), -1
        run = agent._pace.stages(n_steps), agent._age, binding.visits, legal, self.dynamics, playing, finished
        usual = (n_envs, legal.shape[1]) == (1, 4)
        loop = binding.loops.learn_from_usual_model if usual else binding.loops.learn_from_model
        agent._step_pending, began = True, time.time()
        taken, n_ended = binding.call(loop, tables, binding.settings, float(agent.gamma), *run)
        seconds, finished = max(time.time() - began, 1e-9), Finished(*(column[:n_ended] for column in finished))
        self._chunk = max(int(min(MAX_STEPS, 8 * self._chunk, MAX_SECONDS * taken / seconds)), 64)

        agent.num_timesteps, agent._age = agent.num_timesteps + taken, agent._age + taken
        agent._count_episodes(finished.returns, finished.lengths)
        times = began + (finished.moments + 1) * (seconds / taken)
        if envs.write(playing, finished, times, taken // n_envs) and agent.ep_info_buffer is not None:
            columns = finished.returns, finished.lengths, times - agent.start_time / 1e9
            recent = zip(*(column[-agent._stats_window_size :].round(6).tolist() for column in columns), strict=True)
            agent.ep_info_buffer.extend({"r": total, "l": length, "t": moment} for total, length, moment in recent)
        agent._stand_at(legal[playing.states])
        agent._last_episode_starts, agent._step_pending, agent._placed = playing.lengths == 0, False, True
        return taken // n_envs
