"""The config of a transfer: measurement, weight initialization, and subsequent training."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxtransfer.config.base import (
    BaseConfig,
    Count,
    Duration,
    Fraction,
    NonNegativeFloat,
    PositiveCount,
    PositiveFloat,
    check_condition,
)
from jaxtransfer.config.user_code import make_reference_validator

MAX_STATES = 100_000

AUTO: Final = "auto"


def _split_patterns(patterns: Any) -> Any:
    return [part.strip() for part in patterns.split(",")] if isinstance(patterns, str) else patterns


def _list_indices(indices: Any) -> Any:
    """Converts an array to a list, in which a boolean mask fails validation."""
    return indices.tolist() if hasattr(indices, "tolist") else indices


def _list_layer_indices(table: Any) -> Any:
    return list(table.items()) if isinstance(table, Mapping) else table


def _list_source_indices(table: Any) -> Any:
    """Converts `{layer: {source: indices}}` to triples, which are hashable and keep their order."""
    if not isinstance(table, Mapping):
        return table
    triples = []
    for layer, by_source in table.items():
        check_condition(
            isinstance(by_source, Mapping) and by_source,
            f'{layer} must map sources to indices, such as {{"zoo:Pong": [0, 1]}}',
        )
        triples += [(layer, source, indices) for source, indices in by_source.items()]
    return triples


Indices = Annotated[tuple[Count, ...], Field(min_length=1), BeforeValidator(_list_indices)]
LayerIndices = Annotated[tuple[tuple[str, Indices], ...], BeforeValidator(_list_layer_indices)]
SourceIndices = Annotated[
    tuple[tuple[str, str, Indices], ...], BeforeValidator(_list_source_indices)
]
CodeReference = Annotated[str, make_reference_validator()]
ScoreName = Annotated[
    str, make_reference_validator("entropy", "lowest_entropy", "weight_norm", "random")
]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_split_patterns)]
StateCount = Annotated[Count, Field(ge=2, le=MAX_STATES)]


class ProbeConfig(BaseConfig):
    states: StateCount = 2_000
    """Number of states of each game on which the feature distance is measured."""
    layer: str | None = None
    """The hidden layer for the feature distance and for auto's linear probe, such as dense_2; unset
    for the last."""
    target: str | None = None
    """The origin of the target's states: a model whose policy plays, or a .npy file of recorded
    frames; unset for random play."""
    steps: Annotated[StateCount, Field(ge=200)] = 4_000
    """auto: agent steps of random play on which the linear probes are fitted."""
    feature_distance: CodeReference | None = None
    """Your own feature distance, as module:function; unset for the paper's."""
    action_distance: CodeReference | None = None
    """Your own action distance, as module:function; unset for the paper's."""


class GraftConfig(BaseConfig):
    strategy: str = "finetune"
    """auto, finetune, select, refresh, mix or towers; or a baseline: distil, mimic, kickstart or
    progressive. A transfer that is given no alpha and no key of graft or tuning uses auto."""
    keep: Annotated[float, Field(gt=0, le=1)] | None = None
    """Fraction of each layer's units to keep; unset for 0.5 with select, refresh, towers and
    distil, and for 1 otherwise."""
    score: ScoreName = "entropy"
    """Unit importance measure: entropy; a control: lowest_entropy, weight_norm or random; or your
    own, as module:function."""
    states: StateCount | None = None
    """Number of target states for unit importance and refitting; unset for 5,000 with select,
    refresh, mix and towers, and for probe.states otherwise."""
    nearest: Count = 0
    """Maximum number of sources for a multi-source strategy, nearest first; 0 for all."""
    shares: tuple[tuple[str, NonNegativeFloat], ...] = ()
    """mix: pairs of source name and mixing weight; empty to derive the weights from distances."""
    wide: bool = False
    """mix: concatenate the sources in a wider network, instead of keeping the nearest's width."""
    repair: bool | None = None
    """Refit by least squares the units that lost inputs; unset for true, except with select,
    refresh and towers."""
    layers: Patterns = ("*",)
    """Glob patterns of the layers to transfer, such as conv_*."""
    outputs: bool = False
    """Also transfer the output units of the actions that the nearest source and the target have
    in common."""
    redraw_dormant: bool = False
    """Reinitialize the units that are dormant on the target's states."""
    shrink: Fraction = 1.0
    """Shrink-and-perturb: multiplier for the transferred weights."""
    perturb: NonNegativeFloat = 0.0
    """Shrink-and-perturb: multiplier for the randomly initialized weights that are added."""
    rescale: bool = False
    """Scale each layer's transferred units to the activation magnitude of a randomly initialized
    network."""
    distil_updates: Annotated[PositiveCount, Field(le=10_000_000)] = 2_000
    """Gradient updates of each distillation, with batches of 32 states."""
    teacher_states: StateCount = 10_000
    """distil and mimic: number of states sampled with each teacher's policy."""
    units: SourceIndices = ()
    """mix: the units to transfer by layer, source and index, such as {conv_0 = {"zoo:Pong" = [0,
    1]}}. The other units of those layers are randomly initialized."""

    @model_validator(mode="after")
    def _validate_shares(self) -> Self:
        names = [name for name, _ in self.shares]
        weights = [weight for _, weight in self.shares]
        check_condition(
            not weights or any(weights), f"shares={dict(self.shares)} must not be all zero"
        )
        check_condition(len(set(names)) == len(names), f"shares names a source twice: {names}")
        return self


class TuningConfig(BaseConfig):
    freeze_layers: Patterns = ()
    """Glob patterns of the layers to freeze, such as conv_*."""
    freeze_units: Patterns = ()
    """Glob patterns of the layers in which only the transferred units are frozen."""
    thaw_steps: Duration = 0
    """Agent steps after which all units are unfrozen, or a fraction of the budget; 0 for never."""
    moved_rate: PositiveFloat = 1.0
    """Multiplier for the learning rate of transferred units."""
    explore: Fraction = 1.0
    """Multiplier for the decaying part of epsilon. Warm-up actions stay random."""
    teacher_weight: NonNegativeFloat = 1.0
    """kickstart: initial weight of the distillation loss toward the teacher's policy."""
    teacher_steps: Duration = 100_000
    """kickstart: agent steps over which that weight decays to 0, or a fraction of the budget."""
    teacher_temperature: PositiveFloat = 0.03
    """kickstart, distil and mimic: softmax temperature that converts Q-values to a policy."""
    freeze_indices: LayerIndices = ()
    """The units to freeze by layer and index, such as {conv_0 = [0, 1]}."""

    @property
    def has_update_masks(self) -> bool:
        is_frozen = self.freeze_layers or self.freeze_units or self.freeze_indices
        return bool(is_frozen or self.moved_rate != 1)
