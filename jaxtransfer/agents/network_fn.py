"""The forward pass that the actor, the learner and the objectives share."""

from collections.abc import Callable

import jax

from jaxtransfer.agents.prng import fold_in_device_index
from jaxtransfer.networks import Network, NetworkOutput
from jaxtransfer.networks.precision import cast_to_bfloat16
from jaxtransfer.pytrees import Params

type NetworkFn = Callable[[Params, jax.Array, jax.Array], NetworkOutput]
"""Maps `(params, states, key)` to outputs. `key` is the same on every device."""


def make_network_fn(network: Network, bfloat16: bool = False) -> NetworkFn:
    """Returns the stochastic forward pass of `network`, in mixed precision if `bfloat16`."""

    def network_fn(params: Params, states: jax.Array, key: jax.Array) -> NetworkOutput:
        # Devices share the parameter noise. Quantile fractions are per sample, so they differ.
        noise_key, fractions_key = jax.random.split(key)
        fractions_key = fold_in_device_index(fractions_key)
        if bfloat16:
            params = cast_to_bfloat16(params)
        return network.apply(params, states, noise=noise_key, fractions=fractions_key)

    return network_fn
