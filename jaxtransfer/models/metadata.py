"""The metadata that a model file stores beside its parameters: the model's card."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, Self

import jax
import pydantic

from jaxtransfer import envs
from jaxtransfer.config import Config, NetworkConfig, ProtocolConfig, games, user_code
from jaxtransfer.config.base import BaseConfig, PositiveCount
from jaxtransfer.config.env import get_legacy_protocol
from jaxtransfer.config.transfer import TuningConfig
from jaxtransfer.models.torsos import get_torso
from jaxtransfer.networks import Network, Torso
from jaxtransfer.storage.model_file import is_trained
from jaxtransfer.surgery.report import GraftSummary


@functools.lru_cache(maxsize=32)
def _build_cached_network(
    config: NetworkConfig, state_spec: jax.ShapeDtypeStruct, num_actions: int, torso: str | None
) -> Network:
    """Equal networks compile once, and their runs can share a stack."""
    return Network(config, state_spec, num_actions, get_torso(torso))


class ModelMetadata(BaseConfig):
    """A model's game, protocol and network, and the provenance of its parameters."""

    game: str
    action_names: tuple[str, ...]
    frame_shape: tuple[PositiveCount, ...]
    frame_dtype: Literal["uint8", "float32"]
    protocol: ProtocolConfig
    network: NetworkConfig
    steps: int = 0
    """Agent steps trained on this game."""
    parents: tuple[str, ...] = ()
    """The hashes of the models that the weights came from."""
    plan: dict[str, Any] | None = None
    """For a graft, its `Plan` as JSON."""
    graft: GraftSummary | None = None
    """For a graft, its options and a summary of each layer."""
    tuning: TuningConfig | None = None
    """For a graft, the defaults of `tuning` in a run that starts from it."""
    init_stream: int = 0
    """The highest `init_stream` among the random weights that this model descends from."""
    edited: bool = False
    """The weights were changed outside training and grafting, so no plan describes them."""
    weights_hash: str | None = pydantic.Field(default=None, exclude=True)
    """The hash of the model that this card describes, if it is known. It is not stored."""

    _resolve_game = pydantic.field_validator("game")(games.resolve_game)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _migrate_protocol(cls, table: Any) -> Any:
        """A file that lacks a key of the protocol gets the value that its release applied."""
        if not (isinstance(table, Mapping) and isinstance(table.get("protocol"), Mapping)):
            return table
        legacy_protocol = get_legacy_protocol(str(table.get("game")))
        return {**table, "protocol": legacy_protocol | dict(table["protocol"])}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Returns the metadata of an untrained model for a run with `config`."""
        protocol = config.env.protocol
        spec = envs.get_env_spec(config.game, protocol)
        return cls(
            game=config.game,
            action_names=spec.action_names,
            frame_shape=spec.frame_shape,
            frame_dtype=spec.frame_dtype,  # type: ignore[arg-type]
            protocol=protocol,
            network=config.network,
            init_stream=config.init_stream,
        )

    @property
    def is_new_graft(self) -> bool:
        return self.plan is not None and not self.steps

    @property
    def is_trained(self) -> bool:
        """Whether the weights have trained on this game."""
        return is_trained(dict(self))

    @property
    def state_spec(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of one state, `[stack, ...]`."""
        shape = (self.protocol.frame_stack, *self.frame_shape)
        return jax.ShapeDtypeStruct(shape, self.frame_dtype)

    @property
    def state_description(self) -> str:
        return f"{self.frame_dtype} states of shape {list(self.state_spec.shape)}"

    def build_network(self, torso: Torso | None = None) -> Network:
        reference = user_code.to_reference(torso)
        return _build_cached_network(
            self.network, self.state_spec, len(self.action_names), reference
        )
