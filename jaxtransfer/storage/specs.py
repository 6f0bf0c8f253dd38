"""The immutable specs of an experiment (a transfer or a study), of its arms and of its runs."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from jaxtransfer.config import Config, tables
from jaxtransfer.config.base import BaseConfig
from jaxtransfer.selection.alpha import Alpha

SCRATCH = "scratch"
SOURCE = "source"
"""The strategy of a run that trains a source for its study."""

RUNS = "runs"
STARTS = "starts"
SOURCES = "sources"
FAILURES = "failures"
EARLIER = "earlier"


class Variant(BaseConfig):
    """One target at one point of the grid."""

    config: Config
    """Its durations may be fractions of the budget."""
    grid: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """The values of the swept settings, by dotted key."""


class ExperimentSpec(BaseConfig):
    variants: tuple[Variant, ...]
    seeds: tuple[int, ...] = ()
    sources: tuple[str, ...] = ()
    """The requested names. `zoo` or a directory resolves to several models."""
    trained_sources: tuple[Config, ...] = ()
    same_game: bool = True
    alphas: tuple[Alpha, ...] = ()
    every_source: bool = False
    strategies: tuple[str, ...] = ()
    input_hashes: dict[str, str] = {}  # noqa: RUF012
    """Of the other inputs that the arms depend on, such as recordings and trained sources."""

    @property
    def configs(self) -> tuple[Config, ...]:
        return (*self.trained_sources, *(variant.config for variant in self.variants))

    def has_same_arms(self, other: Self) -> bool:
        return self.to_dict() | {"seeds": ()} == other.to_dict() | {"seeds": ()}


class SourceRecord(BaseConfig):
    """One model that a name in `ExperimentSpec.sources` resolved to when it was first used."""

    name: str
    game: str
    hash: str


class ArmSpec(BaseConfig):
    """The runs that differ only in their seed."""

    key: str
    """Arms with the same key have the same results, and share their runs."""
    game: str
    strategy: str
    """A strategy's name, `auto`, `scratch` or `source`."""
    sources: tuple[str, ...] = ()
    """The names of the models that it starts from, nearest first."""
    source_hashes: tuple[str, ...] = ()
    mixing_weights: tuple[float, ...] = ()
    input_hashes: dict[str, str] = {}  # noqa: RUF012
    """Of the target states that its grafts use, if any were given."""
    alphas: tuple[Alpha, ...] = ()
    """The experiment's alphas that select its sources."""
    grid: dict[str, Any] = {}  # noqa: RUF012
    baseline: str | None = None
    """The key of the scratch arm that it is compared with."""
    selection_steps: int = 0
    """Agent steps of the game that selecting its sources and grafting them take."""
    steps: int = 0
    eval_episodes: int = 0
    config: Config | None = None
    """Fully resolved, apart from the seed. Format 1 kept it only in the runs' directories."""


class RunSpec(BaseConfig):
    """The definition of one run. Workers, `status` and reports all read it."""

    id: str
    seed: int
    arm: ArmSpec
    directory: str
    """Relative to the experiment's directory, like `initial_model`."""
    initial_model: str
    baseline: str | None = None
    """The id of the scratch run with the same seed."""

    @property
    def config(self) -> Config:
        assert self.arm.config
        return self.arm.config.model_copy(update={"seed": self.seed})

    @property
    def label(self) -> str:
        """A readable name, which is unique within an experiment."""
        arm = self.arm
        words = [self.id, arm.game, arm.strategy]
        if arm.sources:
            words.append(f"from {' + '.join(arm.sources)}")
        if arm.grid:
            words.append(f"({', '.join(f'{key}={value}' for key, value in arm.grid.items())})")
        return f"{' '.join(words)}, seed {self.seed}"

    @property
    def failure_file(self) -> str:
        """Holds the end of the run's output, if its last attempt failed."""
        return f"{FAILURES}/{self.id.replace('/', '-')}.txt"

    def summary(self) -> dict[str, Any]:
        """Returns the fields that describe the run in JSON."""
        fields = {"game", "strategy", "sources", "alphas", "grid", "selection_steps"}
        arm = self.arm.model_dump(mode="json", include=fields | {"steps", "eval_episodes"})
        return {"id": self.id, "seed": self.seed, "baseline": self.baseline} | arm


class Resources(NamedTuple):
    """The estimated resource requirements of one run."""

    parameters: int
    devices: int
    replay_bytes: int
    memory_bytes: int
    disk_bytes: int


def estimate_batch_bytes(run_bytes: Sequence[int]) -> int:
    """Returns the memory of runs that train at once. A stack copies a run to save or restore it."""
    return sum(run_bytes) + (max(run_bytes) if len(run_bytes) > 1 else 0)


class Layout(enum.Enum):
    """How an experiment's directory is organized. The value is the name of its manifest."""

    STUDY = "study.json"
    TRANSFER = "transfer.json"

    def make_run_spec(self, arm: ArmSpec, seed: int, stored_id: str | None = None) -> RunSpec:
        """A study names its runs by a hash, and a transfer by their arm and seed."""
        if self is Layout.STUDY:
            run_id = stored_id or tables.compute_digest([arm.key, seed])
            directory = f"{RUNS}/{run_id}"
            model_name = run_id
        else:
            is_scratch = arm.strategy == SCRATCH or arm.baseline == arm.key
            run_id = directory = f"{SCRATCH if is_scratch else 'transfer'}/seed-{seed}"
            model_name = f"seed-{seed}"
        initial_model = f"{STARTS}/{model_name}.safetensors"
        return RunSpec(
            id=run_id, seed=seed, arm=arm, directory=directory, initial_model=initial_model
        )


def get_source_file(model_hash: str) -> str:
    """Returns the path of an experiment's copy of a source, which every worker can reach."""
    return f"{SOURCES}/{model_hash}.safetensors"
