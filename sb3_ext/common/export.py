"""A policy as an ONNX file: raw observations, and a mask, in; the deterministic action out."""

import logging
import warnings
from inspect import signature
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_ext.common.extras import import_extra
from sb3_ext.common.files import PathLike, atomic_writer
from sb3_ext.common.masks import KEY, choice_sizes, has_mask_key
from sb3_ext.networks.actor_critic import has_own_distribution
from sb3_ext.networks.modules import copy_of
from sb3_ext.networks.stock import overridden
from sb3_ext.networks.units import WHOLE
from sb3_ext.ops.joint_actions import combinations


def _parts(space: spaces.Space) -> dict[str, Any]:
    return dict(space.items()) if isinstance(space, spaces.Dict) else {WHOLE: space}


def _best(scores: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
    return (scores if masks is None else scores.masked_fill(~masks, -th.inf)).argmax(1)


class Deployed(nn.Module):
    """`predict(deterministic=True)` in torch alone, with what SB3's wrappers do to an observation before it."""

    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.policy, self.normalizer = copy_of(agent.policy).cpu().float(), agent.get_vec_normalize_env()
        self.policy.set_training_mode(False)
        self.sizes, self.seen = choice_sizes(agent.action_space), _parts(agent.observation_space)
        self.given = _parts(agent._raw_observation_space or agent.observation_space)
        self.reads_mask_key = bool(self.sizes) and agent.use_masks and has_mask_key(agent.observation_space)
        needs_mask = agent.use_masks and agent._mask_memory is not None and agent._mask_memory.met_illegal
        if needs_mask and not self.reads_mask_key:
            self.given[KEY] = spaces.Box(0, 1, (sum(self.sizes),), bool)
        self.is_masked = needs_mask or self.reads_mask_key

    def _prepared(self, key: str, part: th.Tensor) -> th.Tensor:
        if self.given[key].shape != self.seen[key].shape:
            part = part.permute(0, 3, 1, 2)
        moments = self.normalizer.obs_rms if self.normalizer is not None and self.normalizer.norm_obs else {}
        if (moments := moments.get(key) if isinstance(moments, dict) else moments) is not None:
            spread, limit = np.sqrt(moments.var + self.normalizer.epsilon), self.normalizer.clip_obs
            part = ((part - th.tensor(moments.mean)) / th.tensor(spread)).clamp(-limit, limit)
        return part.float()

    def forward(self, *inputs: th.Tensor) -> th.Tensor:
        given, policy = dict(zip(self.given, inputs, strict=True)), self.policy
        parts = {key: self._prepared(key, given[key]) for key in self.seen}
        observations = parts if isinstance(policy.observation_space, spaces.Dict) else parts[WHOLE]
        masks = given[KEY].float().flatten(1)[:, -sum(self.sizes) :] > 0 if self.is_masked else None
        actions = self._actions(observations, masks)
        if not isinstance(space := policy.action_space, spaces.Box):
            return actions.long()
        actions, low, high = (
            actions.reshape(-1, *space.shape),
            th.tensor(space.low).float(),
            th.tensor(space.high).float(),
        )
        return low + (actions + 1) / 2 * (high - low) if policy.squash_output else actions.clamp(low, high)

    def _actions(self, observations: Any, masks: th.Tensor | None) -> th.Tensor:
        policy, space = self.policy, self.policy.action_space
        if masks is None:
            return policy._predict(observations, deterministic=True)
        if not isinstance(policy, ActorCriticPolicy) and isinstance(space, spaces.MultiDiscrete):
            choices = th.tensor(combinations(tuple(self.sizes)))
            joint = masks[:, choices + th.tensor(np.cumsum([0, *self.sizes[:-1]]))].all(2)
            return choices[_best(policy.q_net(observations), joint)]
        if "action_masks" in signature(policy._predict).parameters:
            return policy._predict(observations, deterministic=True, action_masks=masks)
        if overridden(policy, ["_predict"]) or (isinstance(policy, ActorCriticPolicy) and has_own_distribution(policy)):
            raise ValueError(
                "The policy's own _predict or action_dist knows no masks, so it cannot be exported with them"
            )
        if not isinstance(policy, ActorCriticPolicy):
            return _best(policy.q_net(observations), masks)
        distribution: Any = policy.get_distribution(observations).distribution
        if isinstance(space, spaces.MultiBinary):
            return masks[:, 1::2] & (~masks[:, ::2] | (distribution.logits > 0))
        if isinstance(space, spaces.Discrete):
            return _best(distribution.logits, masks)
        return th.stack(list(map(_best, (one.logits for one in distribution), masks.split(self.sizes, 1))), 1)


def export(agent: Any, path: PathLike) -> None:
    if not hasattr(agent, "auto_scale"):
        raise ValueError("Only a deep agent can be exported. A tabular agent's policy is its table.")
    if names := overridden(agent, ["predict"]) + overridden(agent.policy, ["predict"]):
        raise ValueError(
            f"A {names[0]} of your own works on arrays, and cannot be exported. Override the policy's _predict."
        )
    if agent._saw_normalized and agent.get_vec_normalize_env() is None:
        raise ValueError(
            "This model learned under a VecNormalize, whose statistics belong in the file. Load it with "
            "env=VecNormalize.load(...)."
        )
    import_extra("onnxscript", "onnx")
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # It asks for torchvision.
    module, batch = Deployed(agent).eval(), th.export.Dim("batch")
    examples = tuple(th.from_numpy(np.zeros((3, *part.shape), part.dtype)) for part in module.given.values())
    module(*examples)  # So that an error is not wrapped in the exporter's report.
    # The checks of a distribution's arguments are branches on data, which a graph cannot hold.
    validates = th.distributions.Distribution._validate_args
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        with warnings.catch_warnings(action="ignore"):
            inputs = [f"{WHOLE}.{key}" if key == "action" else key for key in module.given]
            options: Any = {"input_names": inputs, "output_names": ["action"], "verbose": False}
            shapes = (tuple({0: batch} for _ in examples),)
            program: Any = th.onnx.export(module, examples, dynamo=True, dynamic_shapes=shapes, **options)
    finally:
        th.distributions.Distribution.set_default_validate_args(validates)
    with atomic_writer(path, ".onnx") as file:
        file.write(program.model_proto.SerializeToString())
