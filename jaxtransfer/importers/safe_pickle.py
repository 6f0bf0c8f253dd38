"""Reads containers and arrays from a pickle, without importing or calling the globals it names."""

import io
import pickle
from typing import Any, Self

import numpy as np


class RecordedCall:
    """A call that a pickle requests, recorded instead of executed.

    Each requested callable becomes a subclass with the same `__name__`.

    Attributes:
        args: The positional arguments of the call.
        state: The argument of `__setstate__`, if the pickle has one.
    """

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        call = super().__new__(cls)
        call.args = args
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _discard_item(self, *_: Any) -> None:
        """Ignores the items of custom containers, such as an optimizer's, which no reader uses."""

    __setitem__ = _discard_item
    append = _discard_item


class _RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[RecordedCall]:
        return type(name, (RecordedCall,), {})


def load_pickle(content: bytes) -> Any:
    """Unpickles built-in values, and substitutes a `RecordedCall` for every other object."""
    return _RecordingUnpickler(io.BytesIO(content), encoding="latin1").load()


def as_dict(value: Any) -> Any:
    """Returns the dictionary in a recorded Flax `FrozenDict`, and any other `value` unchanged."""
    if type(value).__name__ != "FrozenDict":
        return value
    if value.args:
        return value.args[0]
    # Older Flax versions pickle the instance's attributes instead of a constructor call.
    attributes = value.state[1] if isinstance(value.state, tuple) else value.state
    return attributes["_dict"]


def as_array(call: RecordedCall) -> np.ndarray:
    """Decodes a recorded NumPy or JAX array."""
    match type(call).__name__:
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = call.state
        case "_reconstruct_array" | "reconstruct_device_array":
            _, shape, dtype, is_fortran, data = call.args[2]
        case "_frombuffer":
            data, dtype, shape, order = call.args
            is_fortran = order == "F"
        case name:
            raise TypeError(f"{name} is not a known array constructor.")
    if isinstance(data, RecordedCall):  # Protocol 2 stores bytes as a call that encodes a string.
        data = data.args[0].encode("latin1")
    byte_order = dtype.state[1]
    type_code = dtype.args[0]
    values = np.frombuffer(data, byte_order + type_code)
    return values.reshape(shape, order="F" if is_fortran else "C")
