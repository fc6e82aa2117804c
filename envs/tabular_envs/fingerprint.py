"""A digest of values and of the code that they reach: the same in every process, until one of them is edited."""

import copyreg
import dis
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher

#: What Python notes in a class, some of it only once the class has been used.
BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__annotations__", "__slotnames__", "__firstlineno__", "_abc_impl"}
#: The flag of a class that was made at run time.
HEAP_TYPE = 1 << 9


@lru_cache(1024)
def _mentions(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals that `code` reads, every name in it, and the modules that it imports."""
    instructions = list(dis.get_instructions(code))
    read = [one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imports = [  # The number of leading dots is loaded two instructions earlier.
        "." * instructions[place - 2].argval + one.argval
        for place, one in enumerate(instructions)
        if one.opname == "IMPORT_NAME" and isinstance(instructions[place - 2].argval, int)
    ]
    names = list(code.co_names)
    for inner in (_mentions(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        read, names, imports = read + inner[0], names + inner[1], imports + inner[2]
    return list(dict.fromkeys(read)), list(dict.fromkeys(names)), imports


class Fingerprints:
    """Follows functions into the globals that they read, classes into their bases, and objects into their state.

    :param release: for the name of a top-level package, what stands for all of its code, or None to look inside.
    :param stand_in: what to look at in place of a value; usually the value itself.
    """

    def __init__(self, release: Callable[[str], str | None], stand_in: Callable[[Any], Any]) -> None:
        self._release, self._stand_in = release, stand_in
        self._seen: dict[int, tuple[Any, str]] = {}  # Holding each value keeps its id from being reused.

    def of(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"a cycle to {getattr(value, '__name__', '') if callable(value) else ''}"
            digest = hashlib.sha256()
            for part in self._parts(self._stand_in(value)):
                digest.update(part if isinstance(part, bytes) else f"{part},".encode(errors="backslashreplace"))
            self._seen[id(value)] = value, digest.hexdigest()[:32]
        return self._seen[id(value)][1]

    def _release_of(self, module: Any) -> str | None:
        return self._release(str(module).partition(".")[0])

    def _used(self, value: Any, names: list[str], inside: tuple[ModuleType, ...] = ()) -> Any:
        """Of a module, only the attributes that a function names."""
        if not isinstance(value, ModuleType) or self._release_of(value.__name__):
            return value
        found = [] if value in inside else [name for name in names if name in vars(value)]
        return {name: self._used(vars(value)[name], names, (*inside, value)) for name in found}

    def _read_by(self, function: FunctionType) -> Iterator[Any]:
        (read, names, imports), scope = _mentions(function.__code__), function.__globals__
        yield from (self._used(scope.get(name), names) for name in read)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is still empty.
                yield self._used(cell.cell_contents, names)
        for name in imports:
            with suppress(ImportError):
                name = resolve_name(name, scope.get("__package__"))
                if release := self._release_of(name):
                    yield release
                    continue
                module = import_module(name)
                for inner in names if hasattr(module, "__path__") else ():
                    with suppress(ImportError):
                        import_module(f"{name}.{inner}")
                yield self._used(module, names)

    def _parts(self, value: Any) -> Iterator[str | bytes]:
        yield type(value).__name__
        if type(value) in (str, bytes):
            yield value
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            yield from (f"{value.dtype.descr}{value.shape}", value.tobytes())
        elif type(value) in (set, frozenset):
            yield from sorted(map(self.of, value))
        else:
            yield from map(self.of, self._contents(value))

    def _contents(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return value.items()
        if isinstance(value, CodeType):
            layout = value.co_varnames, value.co_argcount, value.co_kwonlyargcount, value.co_exceptiontable
            return value.co_code, value.co_consts, value.co_names, layout
        if isinstance(value, Dispatcher):
            return value.py_func, value.targetoptions, value.locals
        if isinstance(value, ModuleType):
            public = {name: part for name, part in vars(value).items() if not name.startswith("__")}
            return value.__name__, self._release_of(value.__name__) or public
        if isinstance(value, FunctionType):
            release = self._release_of(value.__globals__.get("__name__"))
            if release and "<" not in value.__code__.co_qualname:
                return value.__module__, value.__qualname__, release
            if release:  # What a library's decorator or factory returned.
                return value.__code__, release, [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, value.__kwdefaults__, list(self._read_by(value))
        if isinstance(value, type):
            # A class made by `exec` or `type(name, bases, body)` claims a module that does not hold it.
            module = getattr(value, "__module__", "builtins")  # An extension's class may name none.
            held = getattr(sys.modules.get(module), value.__name__, None) is value
            if (held or not value.__flags__ & HEAP_TYPE) and (release := self._release_of(module)):
                return module, value.__qualname__, release
            body = {name: part for name, part in vars(value).items() if name not in BOOKKEEPING}
            return value.__qualname__, value.__bases__, body
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, cached_property):
            return (value.func,)
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # A lock, an open file or the like.
            return type(value), dict(value) if isinstance(value, Mapping) else None
        if isinstance(recipe, str):
            return recipe, getattr(value, "__wrapped__", None)
        return getattr(value, "__func__", None), *recipe[:3], *(list(items or ()) for items in recipe[3:5])
