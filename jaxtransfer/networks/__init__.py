"""The network and its `Wiring`. This is the only package that imports Flax."""

from jaxtransfer.networks.heads import NetworkOutput, get_support
from jaxtransfer.networks.network import Network, Torso
from jaxtransfer.networks.wiring_builder import build_wiring

__all__ = ["Network", "NetworkOutput", "Torso", "build_wiring", "get_support"]
