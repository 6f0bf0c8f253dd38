"""State specs and networks for the tests of `jaxtransfer.networks`."""

import jax

from jaxtransfer.config.network import NetworkConfig, load_torsos
from jaxtransfer.networks import Network

ATARI_SPEC = jax.ShapeDtypeStruct((4, 84, 84), "uint8")
VECTOR_SPEC = jax.ShapeDtypeStruct((1, 3), "float32")


def build_network(state_spec, columns=((),), join=(), **head):
    config = NetworkConfig.parse({"columns": columns, "join": join, "head": head})
    return Network(config, state_spec, num_actions=6)


def build_two_tower_network():
    """Builds the two-source architecture of García-Ramírez et al. 2019."""
    tower = [layer | {"units": layer["units"] // 2} for layer in load_torsos()["nature-same"]]
    join = [{"kind": "conv", "units": 48, "kernel": 3, "padding": "same"}]
    return build_network(ATARI_SPEC, [tower, tower], join, hidden=384)
