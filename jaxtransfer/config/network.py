"""The config of a network: one or more columns of layers, a join, and a head."""

import functools
import tomllib
from importlib import resources
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from jaxtransfer.config.base import (
    BaseConfig,
    Count,
    NonNegativeFloat,
    PositiveCount,
    PositiveFloat,
    check_condition,
)
from jaxtransfer.errors import make_unknown_name_error

Width = Annotated[PositiveCount, Field(le=65_536)]
Activation = Literal["relu", "tanh", "elu", "gelu", "leaky_relu", "mish", "selu", "sigmoid", "silu"]


class _LinearLayerConfig(BaseConfig):
    """The fields that convolutions and dense layers have in common."""

    units: Width
    norm: bool | tuple[PositiveCount, ...] = False
    """LayerNorm over the units; a list gives the sizes of separately normalized groups."""
    relu: bool = True
    """If false, the layer has no activation function."""
    activation: Activation = "relu"
    """The activation function, with the default constants of PyTorch."""

    @property
    def norm_groups(self) -> tuple[int, ...]:
        """The size of each LayerNorm group; empty without LayerNorm."""
        if isinstance(self.norm, bool):
            return (self.units,) if self.norm else ()
        return self.norm

    @model_validator(mode="after")
    def _validate_layer(self) -> Self:
        check_condition(
            self.relu or self.activation == "relu",
            f"relu=false disables activation={self.activation}. Unset one of them",
        )
        check_condition(
            sum(self.norm_groups) in (0, self.units),
            f"norm={list(self.norm_groups)} must sum to units={self.units}",
        )
        return self


class ConvConfig(_LinearLayerConfig):
    kind: Literal["conv"] = "conv"
    kernel: PositiveCount
    stride: PositiveCount = 1
    padding: Literal["valid", "same"] = "valid"


class DenseConfig(_LinearLayerConfig):
    kind: Literal["dense"] = "dense"


class ResidualConfig(BaseConfig):
    """IMPALA's residual block: two 3x3 convolutions, each after a ReLU, and a skip connection."""

    kind: Literal["residual"] = "residual"
    spectral_norm: bool = False
    relu: bool = False


class PoolConfig(BaseConfig):
    """Max-pooling with padding."""

    kind: Literal["pool"] = "pool"
    kernel: PositiveCount = 3
    stride: PositiveCount = 2


class AdaptivePoolConfig(BaseConfig):
    """Max-pooling to `size` x `size`, for any input size."""

    kind: Literal["adaptive_pool"] = "adaptive_pool"
    size: PositiveCount


class StripPoolConfig(BaseConfig):
    """Max-pooling of each feature map over every column, and then over every row."""

    kind: Literal["strip_pool"] = "strip_pool"


class StandardizeConfig(BaseConfig):
    """Flattens its input `x`, and computes `(x - mean) / std` with fixed statistics."""

    kind: Literal["standardize"] = "standardize"
    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
    clip: PositiveFloat
    """The maximum magnitude of an output."""


class CustomConfig(BaseConfig):
    """A placeholder for the user's Flax module, which is passed as `torso=`."""

    kind: Literal["custom"] = "custom"


LayerConfig = Annotated[
    ConvConfig
    | DenseConfig
    | ResidualConfig
    | PoolConfig
    | AdaptivePoolConfig
    | StripPoolConfig
    | StandardizeConfig
    | CustomConfig,
    Field(discriminator="kind"),
]


class HeadConfig(BaseConfig):
    kind: Literal["scalar", "categorical", "histogram", "quantile", "implicit", "policy"] = "scalar"
    """The output type for each action: scalar, categorical (C51), histogram (HL-Gauss),
    quantile (QR-DQN), implicit (IQN) or policy."""
    hidden: Annotated[Count, Field(le=65_536)] = 512
    """Units in the hidden layer of each stream; 0 for none."""
    norm: bool | tuple[PositiveCount, ...] = False
    """LayerNorm on the hidden layer."""
    atoms: Annotated[PositiveCount, Field(le=1024)] = 1
    """Per action: atoms (categorical, histogram), quantiles, or sampled fractions (implicit)."""
    v_min: float = -10.0
    """The lowest atom of a categorical or histogram head."""
    v_max: float = 10.0
    """The highest atom of a categorical or histogram head."""
    cosines: Width = 64
    """Size of the cosine basis that embeds an implicit head's fractions."""
    dueling: bool = False
    """Use separate streams for the state value and the action advantages."""
    baseline: bool = False
    """Add a state-value stream to a policy head."""
    noise: NonNegativeFloat = 0.0
    """Initial scale of the factorized noise in the head's layers; 0 for deterministic layers."""
    output_gain: PositiveFloat = 1.0
    """Multiplier for the initial weights of the output layer."""

    @property
    def hidden_layer(self) -> DenseConfig | None:
        return DenseConfig(units=self.hidden, norm=self.norm) if self.hidden else None

    @property
    def has_support(self) -> bool:
        """Whether the outputs are logits over a fixed support of returns."""
        return self.kind in ("categorical", "histogram")

    @property
    def outputs_per_action(self) -> int:
        """An implicit head has one, since it is evaluated once per sampled fraction."""
        return 1 if self.kind == "implicit" else self.atoms

    @model_validator(mode="after")
    def _validate_head(self) -> Self:
        if self.kind in ("scalar", "policy"):
            check_condition(self.atoms == 1, f"atoms={self.atoms} must be 1 for kind={self.kind}")
        else:
            check_condition(
                self.atoms > 1, f"atoms={self.atoms} must be at least 2 for kind={self.kind}"
            )
        if self.kind == "policy":
            check_condition(
                not self.dueling, "dueling=true decomposes Q-values, and kind=policy has none"
            )
            check_condition(
                not self.noise,
                f"noise={self.noise} must be 0 for kind=policy, which explores by sampling",
            )
        else:
            check_condition(
                not self.baseline, f"baseline=true requires kind=policy, but kind={self.kind}"
            )
        check_condition(
            self.v_min < self.v_max, f"v_min={self.v_min} must be less than v_max={self.v_max}"
        )
        if isinstance(self.norm, tuple):
            check_condition(
                sum(self.norm) == self.hidden,
                f"norm={list(self.norm)} must sum to hidden={self.hidden}",
            )
        return self


class NetworkConfig(BaseConfig):
    columns: Annotated[tuple[tuple[LayerConfig, ...], ...], Field(min_length=1)]
    """Parallel layer stacks that each read the state. Each is a list of layers or a torso's name:
    nature, nature-same, nature-norm, strips, small, der, impala, btr or mlp."""
    join: tuple[LayerConfig, ...] = ()
    """Layers applied to the columns' concatenated outputs, before the head."""
    head: HeadConfig = HeadConfig()
    centre: bool | tuple[bool, ...] = False
    """Subtract the newest frame's mean brightness from the state; a list sets it per column."""
    input_gain: PositiveFloat = 1.0
    """Multiplier for the input, after pixels are scaled to [0, 1] and centered."""
    init: Literal["lecun", "he", "xavier", "uniform", "dopamine"] = "uniform"
    """The weight initializer: lecun, he, xavier, uniform (within 1/sqrt(fan-in)) or dopamine."""

    @property
    def centers(self) -> tuple[bool, ...]:
        """Whether each column centers its input."""
        return (self.centre,) * len(self.columns) if isinstance(self.centre, bool) else self.centre

    @property
    def is_custom(self) -> bool:
        layers = [layer for stack in (*self.columns, self.join) for layer in stack]
        return any(isinstance(layer, CustomConfig) for layer in layers)

    @property
    def forward_signature(self) -> tuple[object, ...]:
        """All that determines the outputs for given weights, so without initialization settings."""
        init_keys: Any = {"init": True, "head": {"noise", "output_gain"}}
        return self.model_dump(exclude=init_keys), self.head.noise > 0

    @field_validator("columns", mode="before")
    @classmethod
    def _expand_torso_names(cls, columns: Any) -> Any:
        if isinstance(columns, str):
            columns = [columns]
        if not isinstance(columns, list | tuple):
            return columns
        return [_get_torso(column) if isinstance(column, str) else column for column in columns]

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        column_count = len(self.columns)
        check_condition(
            len(self.centers) == column_count,
            f"centre={list(self.centers)} must have one entry for each of {column_count} columns",
        )
        if column_count > 1 and self.join:
            check_condition(
                isinstance(self.join[0], ConvConfig | DenseConfig),
                f"join.0.kind={self.join[0].kind} must be conv or dense with several columns",
            )
        return self


@functools.cache
def load_torsos() -> dict[str, list[dict[str, Any]]]:
    """Returns the layers of each named torso."""
    return tomllib.loads(resources.files(__package__).joinpath("torsos.toml").read_text())


def _get_torso(name: str) -> list[dict[str, Any]]:
    torsos = load_torsos()
    if name not in torsos:
        raise make_unknown_name_error("torso", name, torsos)
    return torsos[name]
