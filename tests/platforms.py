"""Traces functions as for an accelerator, on a machine without one."""

from unittest import mock

import jax

from jaxtransfer.agents import DEVICE_AXIS
from jaxtransfer.runtime import accelerators

_DEVICES = {
    "cuda": jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu"),
    "tpu": jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu"),
}


def make_abstract_mesh(platform):
    """Returns a mesh of one `cuda` or `tpu` device, for which functions can be lowered."""
    return jax.sharding.AbstractMesh((1,), (DEVICE_AXIS,), abstract_device=_DEVICES[platform])


def patch_platform(platform):
    """Returns a context in which functions take their forms for a `cpu`, `gpu` or `tpu`."""
    return mock.patch.object(accelerators, "get_traced_platform", return_value=platform)


def run_as_platform(platform, function, *args):
    """Runs `function` on the CPU, in its form for `platform`."""
    with patch_platform(platform):
        # A new function object, because the patch is not part of the key of JAX's trace cache.
        return jax.jit(lambda *args: function(*args))(*args)
