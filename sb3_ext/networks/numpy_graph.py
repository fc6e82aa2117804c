"""A layer made of layers whose results may branch, and be summed or joined again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.networks.numpy_layers import Layer

SUM, JOIN = "sum", "join"


class Node(NamedTuple):
    """`sources` are places in the list of results, where the graph's own inputs come first."""

    operation: Any  #: a `Layer`, `SUM` or `JOIN`
    sources: list[int]


class Columns(Layer):
    def __init__(self, columns: slice) -> None:
        self.columns = columns

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        return inputs[:, self.columns].copy()

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        whole = np.zeros_like(inputs)
        whole[:, self.columns] = gradient
        return whole


def _merged(operation: str, parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] + parts[1] if operation is SUM else np.concatenate(parts, axis=1)


class Graph(Layer):
    """Its outputs are those of its last node."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._results: list[Any] = [None]

    def with_noise(self) -> Layer:
        drawn = [
            node._replace(operation=node.operation.with_noise()) if isinstance(node.operation, Layer) else node
            for node in self._nodes
        ]
        return Graph(drawn)

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        results = [inputs]
        for operation, sources in self._nodes:
            if type(operation) is str:
                results.append(_merged(operation, [results[source] for source in sources]))
            else:
                results.append(operation.forward(results[sources[0]]))
        self._results = results
        return results[-1]

    def _results_of(self, inputs: np.ndarray) -> list[np.ndarray]:
        if self._results[0] is not inputs:
            self.forward(inputs)
        return self._results

    def _backward(self, inputs: np.ndarray, gradient: np.ndarray, visit: Callable[..., Any]) -> None:
        results, gradients = self._results_of(inputs), {len(self._nodes): gradient}
        for place in range(len(self._nodes), 0, -1):
            (operation, sources), gradient = self._nodes[place - 1], gradients.pop(place)
            if operation is SUM:
                shares = [gradient, gradient]
            elif operation is JOIN:
                cuts = np.cumsum([results[source].shape[1] for source in sources[:-1]])
                shares = [part.copy() for part in np.split(gradient, cuts, axis=1)]
            else:
                visit(operation, results[sources[0]], gradient)
                shares = [operation.input_gradient(results[sources[0]], results[place], gradient)]
            for source, share in zip(sources, shares, strict=True):
                gradients[source] = gradients[source] + share if source in gradients else share
        self._input_gradient = gradients[0]

    def store_weight_gradient(self, inputs: np.ndarray, gradient: np.ndarray) -> None:
        self._backward(inputs, gradient, lambda layer, *arrays: layer.store_weight_gradient(*arrays))

    def squared_gradient_norms(self, inputs: np.ndarray, gradient: np.ndarray) -> np.ndarray | float:
        norms: list[Any] = []
        self._backward(inputs, gradient, lambda layer, *arrays: norms.append(layer.squared_gradient_norms(*arrays)))
        return sum(norms)

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """A tape has just called one of the two methods above, which worked it out."""
        return self._input_gradient

    def push_forward(
        self, inputs: np.ndarray, outputs: np.ndarray, change: np.ndarray | None, direction: np.ndarray
    ) -> np.ndarray:
        results, changes = self._results_of(inputs), [np.zeros_like(inputs) if change is None else change]
        for (operation, sources), result in zip(self._nodes, results[1:], strict=True):
            if type(operation) is str:
                changes.append(_merged(operation, [changes[source] for source in sources]))
            else:
                changes.append(operation.push_forward(results[sources[0]], result, changes[sources[0]], direction))
        return changes[-1]
