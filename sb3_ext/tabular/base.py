"""What planners and learners share as SB3 algorithms."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ext.common.checks import check_number
from sb3_ext.common.legacy import Agent
from sb3_ext.tabular.policy import TabularPolicy


class TabularAlgorithm(Agent):
    """`device` is accepted for SB3's sake; tables always live on the CPU."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TabularPolicy": TabularPolicy}
    policy: TabularPolicy
    exploration_rate = 0.0

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        gamma: float = 0.99,
        learning_rate: float | Schedule | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "cpu",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,  # type: ignore[arg-type]
            policy_kwargs,
            stats_window_size,
            tensorboard_log,
            verbose,
            "cpu",
            support_multi_env=True,
            seed=seed,
            supported_action_spaces=(spaces.Discrete,),
        )
        self.gamma = gamma
        if _init_setup_model:
            self._setup_model()

    def _check_arguments(self) -> None:
        check_number("gamma", self.gamma, 0, 1)

    def _policy_options(self) -> dict[str, Any]:
        return {"prescribed": True}

    def _setup_model(self) -> None:
        self._prepare_setup()
        self.set_random_seed(self.seed)
        self.policy = self.policy_class(
            self.observation_space, self.action_space, **self._policy_options() | self.policy_kwargs
        )  # type: ignore[assignment]

    @property
    def q_table(self) -> np.ndarray:
        """`[S, A]`. Masked actions have entries too, which mean nothing."""
        return self.policy.q_rows()

    @property
    def values(self) -> np.ndarray:
        """`[S]`. For a control learner, the best legal entry of each row of `q_table`."""
        if self.policy.prescribed:
            return self.policy.table("state_values")
        return np.max(self.q_table, axis=1, where=self.policy.table("legal"), initial=-np.inf)

    def q_values(self, observation: Any) -> np.ndarray:
        """`[A]` for one observation, `[N, A]` for a batch."""
        states, is_batch = self.policy.states_of(observation)
        return self.policy.q_rows(states)[slice(None) if is_batch else 0]

    def action_probabilities(self, observation: Any, action_masks: np.ndarray | None = None) -> np.ndarray:
        """What `predict` draws from: `[A]` for one observation, `[N, A]` for a batch."""
        states, is_batch = self.policy.states_of(observation)
        return self.policy.chances(states, action_masks, self.exploration_rate)[slice(None) if is_batch else 0]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """Without `action_masks`, the masks of the model, or those last seen in training, apply."""
        return self.policy.predict(
            observation, state, episode_start, deterministic, action_masks, self.exploration_rate
        )

    def dump_logs(self) -> None:
        self._dump_progress()
