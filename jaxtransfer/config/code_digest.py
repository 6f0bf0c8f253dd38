"""Hashes a Python object by its behavior, with the same result in every process.

The user's functions and classes count with their bytecode, their defaults, their closures and the
globals that they read. Those of installed packages count with their names and closures, so that
`optax.adam(1e-3)` differs from `optax.adam(1e-4)`. A pickle would not do: it holds file names,
line numbers and random class ids.
"""

import contextlib
import dataclasses
import dis
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import pydantic

_LIBRARY_PREFIXES = (
    "<frozen",
    f"{sysconfig.get_path('stdlib')}/",
    f"{Path(pydantic.__file__).parents[1]}/",
    f"{Path(__file__).parents[1]}/",
)
_HASHED_SPECIAL_METHODS = ("__call__", "__init__", "__post_init__")


def compute_code_digest(value: object) -> str:
    """Returns a short hash of `value` and of the user's code and data that it refers to."""
    return _Hasher().hash_value(value)[:12]


def is_user_module(module: object) -> bool:
    """Returns whether `module` is the main module, or comes from outside the installed packages."""
    # `vars`, because `getattr` would make a lazy module import itself.
    return isinstance(module, types.ModuleType) and _is_user_namespace(vars(module))


def _is_user_namespace(names: Mapping[str, Any], default_path: str = "") -> bool:
    if names.get("__name__") == "__main__":
        return True
    path = str(names.get("__file__") or next(iter(names.get("__path__") or ()), default_path))
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return bool(path) and not (is_installed or path.startswith(_LIBRARY_PREFIXES))


def _get_library_name(value: Any) -> str | None:
    """Returns the name of an installed package's class or top-level function, or else None."""
    module_name = getattr(value, "__module__", None)
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    if module is None or is_user_module(module):
        return None
    name = str(getattr(value, "__name__", ""))
    if not (isinstance(value, type) or vars(module).get(name) is value):
        return None
    # Only the package, since an upgrade may move the definition to another private module.
    return f"{module.__name__.partition('.')[0]}.{name}"


def _iterate_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of `code` and of the functions that it defines."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, types.CodeType):
            yield from _iterate_instructions(instruction.argval)


def _select_attributes(value: Any, names: Set[str]) -> Any:
    """Replaces a user's module by its attributes in `names`, so that no other edit counts."""
    if not is_user_module(value):
        return value
    return {
        name: _select_attributes(getattr(value, name), names - {name})
        for name in sorted(names & vars(value).keys())
    }


class _Hasher:
    def __init__(self) -> None:
        self._hashes: dict[int, tuple[object, str]] = {}
        """By id. Each entry holds its object, so that the id is not reused."""

    def hash_value(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | complex | str | bytes):
            return hashlib.sha256(repr(value).encode()).hexdigest()
        if id(value) not in self._hashes:
            self._hashes[id(value)] = value, "cycle"
            text = " ".join(map(self.hash_value, self._list_parts(value)))
            self._hashes[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._hashes[id(value)][1]

    def _list_parts(self, value: Any) -> list[Any]:
        """Returns the objects that determine the behavior of `value`."""
        if callable(value) and (name := _get_library_name(value)):
            return [name]
        match value:
            case types.ModuleType():
                return [value.__name__]
            case types.CodeType():
                # Resolved arguments, since a docstring shifts the indices of the constants.
                instructions = [(step.opname, step.argval) for step in dis.get_instructions(value)]
                parameters = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
                return [parameters, *instructions]
            case types.FunctionType():
                return _list_function_parts(value)
            case types.MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case type():
                attributes = {
                    name: attribute
                    for name, attribute in sorted(vars(value).items())
                    if not name.startswith("__") or name in _HASHED_SPECIAL_METHODS
                }
                return [value.__bases__, attributes]
            case tuple() | list():
                return [type(value), *value]
            case Set():
                return sorted(map(self.hash_value, value))
            case Mapping():
                return list(value.items())
        return _list_instance_parts(value)


def _list_function_parts(function: types.FunctionType) -> list[Any]:
    code = function.__code__
    variables = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not assigned.
            variables.append(cell.cell_contents)
    defaults = [function.__defaults__, function.__kwdefaults__]
    if not _is_user_namespace(function.__globals__, code.co_filename):
        return [code.co_qualname, *defaults, *variables]
    instructions = list(_iterate_instructions(code))
    names = {step.argval for step in instructions if step.opcode in dis.hasname}
    global_names = {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
    variables += [function.__globals__.get(name) for name in sorted(global_names)]
    return [code, *defaults, *(_select_attributes(variable, names) for variable in variables)]


def _list_instance_parts(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(value):  # A Flax module's other attributes include a unique id.
        fields = dataclasses.fields(value)
        return [type(value), *(getattr(value, field.name, None) for field in fields)]
    if hasattr(value, "__array__") and hasattr(getattr(value, "dtype", None), "kind"):
        return _list_array_parts(value)  # Not a PRNG key, which has no NumPy dtype.
    if "__wrapped__" in getattr(value, "__dict__", ()):  # Such as `jax.jit` or `jax.custom_vjp`.
        attributes = sorted(vars(value).items())
        return [item for name, item in attributes if callable(item) and name != "__annotate__"]
    try:
        state = value.__reduce_ex__(2)
    except Exception:  # Such as a lock or an open file. Each class raises its own type.
        return [type(value)]
    if isinstance(state, str):
        return [state]
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def _list_array_parts(array: Any) -> list[Any]:
    import numpy as np

    values = np.asarray(array)
    if values.dtype == object:
        return [values.tolist()]
    return [str(values.dtype), values.shape, hashlib.sha256(values.tobytes()).hexdigest()]
