"""Typed configs, presets and game names. This package does not import JAX."""

from jaxtransfer.config.env import ProtocolConfig
from jaxtransfer.config.network import HeadConfig, NetworkConfig
from jaxtransfer.config.run import Config

__all__ = ["Config", "HeadConfig", "NetworkConfig", "ProtocolConfig"]
