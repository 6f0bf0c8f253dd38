"""PRNG keys as functions of a run's root key and its counters, so no key is carried forward."""

import enum

import jax

DEVICE_AXIS = "devices"
"""The name of the mapped axis under which the agent's functions run, once per device."""


class Stream(enum.IntEnum):
    """The independent consumers of a run's root key."""

    ACTING = 0
    SAMPLING = 1
    LEARNING = 2


def derive_key(root_key: jax.Array, stream: Stream, counter: jax.Array) -> jax.Array:
    """Returns the key of `stream` at `counter`, which is the same on every device."""
    return jax.random.fold_in(jax.random.fold_in(root_key, stream), counter)


def fold_in_device_index(key: jax.Array) -> jax.Array:
    """Returns a key that differs between the devices of `DEVICE_AXIS`."""
    return jax.random.fold_in(key, jax.lax.axis_index(DEVICE_AXIS))
