"""Reads a user's own module with `torch.fx`, if its code does nothing that a traced graph would leave out."""

import dis
import operator
from collections.abc import Callable, Iterator
from itertools import filterfalse
from types import CodeType, EllipsisType, ModuleType
from typing import Any

import numpy as np
import torch as th
from torch import fx, nn
from torch.nn import functional

from sb3_ext.networks.live import SETTINGS
from sb3_ext.networks.numpy_graph import JOIN, SUM, Columns, Graph, Node
from sb3_ext.networks.numpy_layers import Activation, Layer
from sb3_ext.networks.stock import is_library_module, is_stock

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}
_FUNCTIONS = {getattr(home, name): name for home in (th, functional) for name in _ACTIVATIONS if hasattr(home, name)}
_FUNCTIONS |= dict.fromkeys([th.cat, th.concat], "cat") | dict.fromkeys([th.add, operator.add], "add")
_FUNCTIONS |= {th.flatten: "flatten", operator.getitem: "getitem", operator.mul: "mul", operator.truediv: "div"}
#: Beside a module's own layers, methods and settings, the only names that its code may use.
_NAMES = {*_FUNCTIONS.values(), "concat", "float", "nn", "functional", "items", "keys", "values", "append"}
_NAMES |= {"view", "reshape", "size", "shape"}
_BUILTINS = {"range", "len", "enumerate", "zip", "list", "tuple"}


class UnknownError(Exception):
    """Something that the fast path does not recognise."""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _only_computes(module: nn.Module, method: str, seen: frozenset[str] = frozenset()) -> bool:
    """Whether a method stores nothing, and reads nothing that might change unnoticed."""
    function = getattr(getattr(module, method), "__func__", None)
    if function is None or function.__closure__ or method in vars(module):
        return False
    for step in _instructions(function.__code__):
        name = step.argval
        if step.opname == "LOAD_GLOBAL":
            found = function.__globals__.get(name)
            known = (
                name in _BUILTINS if found is None else isinstance(found, ModuleType) and found in (th, nn, functional)
            )
        elif step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            known = step.opcode not in dis.hasname and step.opname not in (
                "STORE_SUBSCR",
                "STORE_SLICE",
                "RAISE_VARARGS",
            )
        elif name in vars(module):
            known = name != "training" and type(vars(module)[name]) in SETTINGS
        elif callable(getattr(type(module), name, None)) and not is_stock(module, name):
            known = name in seen or _only_computes(module, name, seen | {name})
        else:
            known = name in _NAMES or name in module._modules
        if not known:
            return False
    return True


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if not (is_library_module(module) or _only_computes(module, "forward")):
            raise UnknownError
        return is_library_module(module) and type(module) is not nn.Sequential


def _scaling(factor: Any) -> Layer:
    if type(factor) not in (int, float):
        raise UnknownError
    return Activation(lambda x: x * np.float32(factor), lambda x, y, v: v * np.float32(factor))


def _operations(node: fx.Node, root: nn.Module, convert: Callable[[nn.Module], list[Layer]], keys: Any) -> list[Any]:
    if node.op == "call_module" and len(node.args) == 1 and not node.kwargs:
        return convert(root.get_submodule(str(node.target)))
    name = (
        node.target if node.op == "call_method" else _FUNCTIONS.get(node.target) if node.op == "call_function" else None
    )
    rest: Any = [*node.args[1:], *(value for key, value in node.kwargs.items() if key != "inplace")]
    match name, rest:
        case ("float", []) | ("flatten", [1]) | ("view" | "reshape", [_, -1] | [-1, _]):
            return []
        case ("cat", [1 | -1]):
            return [JOIN]
        case ("add", [fx.Node()]) if isinstance(node.args[0], fx.Node):
            return [SUM]
        case ("mul", [factor]):
            return [_scaling(node.args[0] if isinstance(factor, fx.Node) else factor)]
        case ("div", [int() | float() as divisor]):
            return [_scaling(1 / divisor)]
        case ("getitem", [str() as key]):
            return [Columns(keys[key])]
        case ("getitem", [(slice(start=None, stop=None, step=None) | EllipsisType(), slice() as columns)]):
            return [Columns(columns)]
        case ("leaky_relu", [float() as slope]):
            return convert(nn.LeakyReLU(slope))
        case (str(), []) if name in _ACTIVATIONS:
            return convert(_ACTIVATIONS[name]())
    raise UnknownError


def _is_size(node: Any) -> bool:
    """Whether it reads an array's shape, and not its values."""
    reads = (node.op, node.target) in (("call_method", "size"), ("call_function", getattr))
    return reads or (node.target is operator.getitem and _is_size(node.args[0]))


def trace(root: nn.Module, method: str, convert: Callable[[nn.Module], list[Layer]], keys: dict[str, slice]) -> Graph:
    """Raises `UnknownError` unless every operation is one that we know, on `[N, K]` arrays.

    :param convert: gives the counterparts of a library's layer.
    :param keys: the columns of the input that hold each part of a Dict observation.
    """
    tracer = _Tracer()
    tracer.traced_func_name = method
    if not _only_computes(root, method):
        raise UnknownError
    try:
        first, *steps, last = tracer.trace(root).nodes
    except Exception as error:  # Such as a branch on the data. If it is a real fault, autograd will report it.
        raise UnknownError from error
    nodes, places = list[Node](), {first: 0}
    for step in filterfalse(_is_size, steps):
        operations = _operations(step, root, convert, keys)
        inputs: Any = step.args[0] if operations == [JOIN] else step.args
        if operations not in ([JOIN], [SUM]):
            inputs = step.all_input_nodes[: None if operations else 1]
        if not step.users or not all(isinstance(one, fx.Node) and one in places for one in inputs):
            raise UnknownError
        sources = [places[one] for one in inputs]
        for operation in operations:
            nodes.append(Node(operation, sources))
            sources = [len(nodes)]
        places[step] = sources[0]
    if not isinstance(result := last.args[0], fx.Node) or places.get(result) != len(nodes):
        raise UnknownError
    return Graph(nodes)
