"""The table of strategies. Each entry builds a network, and plans where its units come from.

To add a strategy, write its planner and give it an entry in `STRATEGIES`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxtransfer import surgery
from jaxtransfer.config import Config, NetworkConfig
from jaxtransfer.config.transfer import AUTO, GraftConfig
from jaxtransfer.errors import InputError, make_unknown_name_error
from jaxtransfer.surgery import architectures
from jaxtransfer.surgery.planners import GroupImportanceFn
from jaxtransfer.wiring import Wiring

if TYPE_CHECKING:  # A sweep checks its strategies' names without importing JAX.
    from jaxtransfer.models.model import Model


class PlannerInputs(NamedTuple):
    target: Wiring
    sources: Sequence["Model"]
    """Nearest first."""
    mixing_weights: Sequence[float]
    scores: GroupImportanceFn
    keep: float
    """The fraction of units to transfer."""
    layers: Sequence[str]
    """The target's layers that match `graft.layers`."""

    @property
    def source_wirings(self) -> list[Wiring]:
        return [source.wiring for source in self.sources]


def plan_fill(inputs: PlannerInputs) -> surgery.Plan:
    """Fills the fraction `keep` of each layer with the sources' highest-scoring units."""
    return surgery.fill(
        inputs.target,
        inputs.source_wirings,
        inputs.scores,
        shares=inputs.mixing_weights,
        keep=inputs.keep,
        transferable_layers=inputs.layers,
    )


def plan_complete_fill(inputs: PlannerInputs) -> surgery.Plan:
    """Fills every unit of a network that `keep` has already narrowed."""
    return plan_fill(inputs._replace(keep=1.0))


def plan_side_by_side(inputs: PlannerInputs) -> surgery.Plan:
    """Concatenates the sources' units in each layer, or in columns if their layers differ."""
    if not _have_equal_layers(inputs.sources):
        return plan_columns(inputs)
    layers_by_source = [inputs.layers] * len(inputs.sources)
    return _plan_concatenation(inputs, layers_by_source)


def plan_columns(inputs: PlannerInputs) -> surgery.Plan:
    """Gives each column of each source a column of the target."""
    layers_by_source = []
    first_index = 0
    for source in inputs.sources:
        end_index = first_index + len(source.card.network.columns)
        prefixes = tuple(f"column_{index}/" for index in range(first_index, end_index))
        layers_by_source.append([path for path in inputs.layers if path.startswith(prefixes)])
        first_index = end_index
    return _plan_concatenation(inputs, layers_by_source)


def plan_no_transfer(inputs: PlannerInputs) -> surgery.Plan:
    return surgery.Plan({}, {})


def _plan_concatenation(inputs: PlannerInputs, layers: Sequence[Sequence[str]]) -> surgery.Plan:
    return surgery.side_by_side(
        inputs.target,
        inputs.source_wirings,
        inputs.scores,
        keep=inputs.keep,
        transferable_layers=layers,
    )


def get_nearest_network(sources: Sequence["Model"], keep: float) -> NetworkConfig:
    return sources[0].card.network


def build_merged_network(sources: Sequence["Model"], keep: float) -> NetworkConfig:
    return architectures.merge_networks(_get_networks(sources), keep)


def build_wide_network(sources: Sequence["Model"], keep: float) -> NetworkConfig:
    if _have_equal_layers(sources):
        return build_merged_network(sources, keep)
    networks = _get_networks(sources)
    if any(architectures.get_sequential_layers(network) is None for network in networks):
        raise InputError(
            "graft.wide=true cannot concatenate a source with several columns and a source with "
            "other layers. Unset graft.wide."
        )
    return architectures.stack_as_columns(networks, keep)


def build_towers_network(sources: Sequence["Model"], keep: float) -> NetworkConfig:
    map_sizes = [size for source in sources for size in _get_feature_map_sizes(source)]
    return architectures.build_towers(_get_networks(sources), keep, map_sizes)


def build_progressive_network(sources: Sequence["Model"], keep: float) -> NetworkConfig:
    if not _have_equal_layers(sources):
        raise InputError(
            "graft.strategy=progressive requires sources with equal layers. "
            "Set graft.nearest=1, or use mix."
        )
    return build_merged_network([*sources, sources[0]], keep)


def _get_networks(sources: Sequence["Model"]) -> list[NetworkConfig]:
    return [source.card.network for source in sources]


def _have_equal_layers(sources: Sequence["Model"]) -> bool:
    return len(set(map(architectures.get_layer_signature, _get_networks(sources)))) == 1


def _get_feature_map_sizes(source: "Model") -> list[int]:
    """Returns the side of the last feature map in each column, or 0 if it has none."""
    from jaxtransfer.networks.network import get_layer_name

    sizes = []
    for index, column in enumerate(source.card.network.columns):
        layers = architectures.get_image_layers(column)
        if not layers:
            sizes.append(0)
            continue
        path = f"column_{index}/{get_layer_name(layers[-1], len(layers) - 1)}"
        sizes.append(min(source.network.activation_shapes[path][1:3]))
    return sizes


@dataclasses.dataclass(frozen=True)
class Strategy:
    """A method of transferring weights.

    Attributes:
        planner: Returns the origin of each unit of the target.
        build_network: Returns the target's network, given the sources and `graft.keep`.
        defaults: Values for the keys of `graft` that are unset.
        uses_several_sources: It takes the `graft.nearest` nearest sources, and not just one.
        uses_mixing_weights: Those sources are weighted by `graft.shares`, or by their distances.
        side_by_side: The network holds all the sources, so the baseline gets that network too.
        accepts_custom_torso: It needs no knowledge of the layers inside a source's torso.
        freezes_transferred_units: `tuning.freeze_units` defaults to all hidden layers.
        distills_policy: The planner's one source is a student of the sources' policies.
        distills_features: That student also learns their features.
        keeps_teacher: The nearest source is stored with the model, for the kickstarting loss.
        wide_variant: The strategy that replaces it if `graft.wide` is set.
    """

    planner: Callable[[PlannerInputs], surgery.Plan]
    build_network: Callable[[Sequence["Model"], float], NetworkConfig] = get_nearest_network
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    uses_several_sources: bool = False
    uses_mixing_weights: bool = False
    side_by_side: bool = False
    accepts_custom_torso: bool = False
    freezes_transferred_units: bool = False
    distills_policy: bool = False
    distills_features: bool = False
    keeps_teacher: bool = False
    wide_variant: "Strategy | None" = None

    @property
    def reshapes_network(self) -> bool:
        return self.build_network is not get_nearest_network


_PUBLISHED_DEFAULTS = {"keep": 0.5, "states": 5_000, "repair": False}

STRATEGIES: dict[str, Strategy] = {
    "finetune": Strategy(plan_fill, accepts_custom_torso=True),
    "select": Strategy(plan_complete_fill, build_merged_network, _PUBLISHED_DEFAULTS),
    "refresh": Strategy(plan_fill, defaults=_PUBLISHED_DEFAULTS),
    "mix": Strategy(
        plan_fill,
        defaults={"states": 5_000},
        uses_several_sources=True,
        uses_mixing_weights=True,
        wide_variant=Strategy(
            plan_side_by_side,
            build_wide_network,
            {"states": 5_000},
            uses_several_sources=True,
            side_by_side=True,
        ),
    ),
    "towers": Strategy(
        plan_columns,
        build_towers_network,
        _PUBLISHED_DEFAULTS,
        uses_several_sources=True,
        side_by_side=True,
    ),
    "distil": Strategy(
        plan_complete_fill, build_merged_network, {"keep": 0.5}, distills_policy=True
    ),
    "mimic": Strategy(
        plan_complete_fill, uses_several_sources=True, distills_policy=True, distills_features=True
    ),
    "kickstart": Strategy(plan_no_transfer, accepts_custom_torso=True, keeps_teacher=True),
    "progressive": Strategy(
        plan_side_by_side,
        build_progressive_network,
        uses_several_sources=True,
        side_by_side=True,
        freezes_transferred_units=True,
    ),
}
"""`auto` has no entry: source selection turns it into `finetune`, or into a run from scratch."""


def check_strategy_name(name: str) -> None:
    if name != AUTO and name not in STRATEGIES:
        raise make_unknown_name_error("strategy", name, [AUTO, *STRATEGIES])


def get_strategy(options: GraftConfig) -> Strategy:
    check_strategy_name(options.strategy)
    if options.strategy == AUTO:
        raise InputError(
            "graft.strategy=auto selects a source, but this run has an initial model. Use graft or "
            "transfer, or set graft.strategy=finetune."
        )
    strategy = STRATEGIES[options.strategy]
    return strategy.wide_variant if options.wide and strategy.wide_variant else strategy


def resolve_options(config: Config) -> GraftConfig:
    """Returns `config.graft` with its strategy's defaults in place of the unset keys."""
    defaults = {"keep": 1.0, "states": config.probe.states, "repair": True}
    defaults |= get_strategy(config.graft).defaults
    unset = {key: defaults[key] for key in defaults if getattr(config.graft, key) is None}
    return config.graft.model_copy(update=unset)
