"""The bridge from a loss term written in torch to gradients that were derived by hand."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch as th

from sb3_ext.common.lazy import Batch, Recipes
from sb3_ext.networks.optimizer import descend
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.networks.torch_network import as_tensors
from sb3_ext.networks.units import value_scale


def batch_recipes(agent: Any, arrays: dict[str, Any]) -> Recipes:
    """Tensors of these arrays, or of what these functions return, and `value_scale`."""

    def tensor_of(given: Any) -> Callable[[], Any]:
        def make() -> Any:
            array = given() if callable(given) else given
            return None if array is None else as_tensors(array, agent.device)

        return make

    return {name: tensor_of(given) for name, given in arrays.items()} | {
        "value_scale": lambda: value_scale(agent.policy)
    }


class NoExtraLoss:
    """The step of an agent without the hook."""

    value = 0.0

    def joined(self, name: str, gradient: np.ndarray) -> np.ndarray:
        """The agent's own gradient in the outputs that were offered as `name`, plus the term's."""
        return gradient

    def add_to(self, vectors: Sequence[ParameterVector]) -> None:
        """After the backward pass, add the gradient of what the term read of the weights themselves."""

    def descend(self, optimizer: th.optim.Optimizer, vectors: Sequence[ParameterVector], max_norm: Any) -> float:
        return descend(optimizer, vectors, max_norm)


NO_EXTRA_LOSS = NoExtraLoss()


class ExtraLoss(NoExtraLoss):
    """One call of `agent.extra_loss`. Autograd runs from the networks' outputs only, unless the term reads weights.

    Where actor and critic step apart, each step calls the hook and takes its own share of the gradient.
    """

    def __init__(self, agent: Any, arrays: dict[str, Any]) -> None:
        self._agent, self._recipes = agent, batch_recipes(agent, arrays)
        self._batch = Batch(self._recipes)
        self._leaves: dict[str, th.Tensor] = {}

    def offer(
        self, name: str, outputs: np.ndarray | Callable[[], np.ndarray], meaning: Callable[[th.Tensor], Any]
    ) -> None:
        """`batch.<name>` is `meaning` of these outputs, which are in scaled units."""

        def make() -> Any:
            array = outputs() if callable(outputs) else outputs
            leaf = self._leaves[name] = th.tensor(array, device=self._agent.device, requires_grad=True)
            return meaning(leaf)

        self._recipes[name] = make

    def offer_values(self, name: str, outputs: np.ndarray | Callable[[], np.ndarray]) -> None:
        self.offer(name, outputs, lambda leaf: leaf * value_scale(self._agent.policy))

    def derive(self, name: str, recipe: Callable[[Batch], Any]) -> None:
        self._recipes[name] = lambda: recipe(self._batch)

    def run(self, trained: Sequence[ParameterVector], *optimizers: th.optim.Optimizer) -> Self:
        """:param trained: all the vectors that the agent steps, now or at other times."""
        self._trained = trained
        self._weights = [weight for one in optimizers for group in one.param_groups for weight in group["params"]]
        for weight in self._weights:
            weight.grad = None
        with th.enable_grad():
            loss = self._agent.extra_loss(self._batch)
            if not (isinstance(loss, int | float) or (isinstance(loss, th.Tensor) and loss.numel() == 1)):
                found = f"the shape {tuple(loss.shape)}" if isinstance(loss, th.Tensor) else type(loss).__name__
                raise ValueError(f"extra_loss must return a scalar tensor, not {found}")
            if isinstance(loss, th.Tensor) and loss.requires_grad:
                loss.backward()
            elif loss != 0:
                raise ValueError(
                    "extra_loss returned a value without a gradient. Is there a .detach() or .item() in it?"
                )
        self._in_weights = {id(weight): weight.grad for weight in self._weights if weight.grad is not None}
        self.value = loss.item() if isinstance(loss, th.Tensor) else 0.0
        self._agent.logger.record("train/extra_loss", self.value)
        return self

    def joined(self, name: str, gradient: np.ndarray) -> np.ndarray:
        leaf = self._leaves.get(name)
        return gradient if leaf is None or leaf.grad is None else gradient + leaf.grad.cpu().numpy()

    def add_to(self, vectors: Sequence[ParameterVector]) -> None:
        for vector in vectors if self._in_weights else ():
            for weight, view in zip(vector.tensors, vector.gradient_views, strict=True):
                if id(weight) in self._in_weights:
                    view += self._in_weights[id(weight)]

    def descend(self, optimizer: th.optim.Optimizer, vectors: Sequence[ParameterVector], max_norm: Any) -> float:
        """Weights that only the term trains, such as an auxiliary head's, step too."""
        self.add_to(vectors)
        known = {id(weight) for vector in self._trained for weight in vector.tensors} if self._in_weights else ()
        strays = {one: self._in_weights[id(one)] for one in self._weights if id(one) in self._in_weights.keys() - known}
        return descend(optimizer, vectors, max_norm, strays)


def actor_extra_loss(agent: Any, outputs: Any, observations: Any, actions: np.ndarray, **arrays: Any) -> ExtraLoss:
    """With the batch of an agent that has an actor. `actions` are in scaled units."""
    actor = agent._actor
    extra = ExtraLoss(agent, {"observations": observations, "actions": lambda: actor.unscaled(actions)} | arrays)
    extra.offer("distribution", outputs, actor.as_torch)
    return extra
