"""A launch file: the TPU to create, the job to run on it, and the output location."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from jaxtransfer.config import tables
from jaxtransfer.config.base import BaseConfig, Count, check_condition
from jaxtransfer.errors import InputError, make_unknown_name_error


class TpuGeneration(NamedTuple):
    """The configurations that Google Cloud offers for one TPU generation."""

    count_per_chip: int
    """2 if the number in an accelerator type counts cores, and 1 if it counts chips."""
    cores_by_host_chips: dict[int, int]
    """The vCPUs of a host, for each number of chips that a single host can have."""
    chip_memory_gib: int
    topology_rank: int
    runtime_version: str | None = None
    """The software version for a queued resource, or `None` if the Cloud TPU API lacks the chip."""
    machine_series: str | None = None
    """The prefix of the machine type, or `None` if Compute Engine lacks the chip."""
    image_family: str = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
    devices_per_chip: int = 1
    """JAX's devices, which divide the chip's memory equally."""

    def list_type_counts(self) -> list[int]:
        """Returns each N for which the accelerator type `NAME-N` exists, in ascending order."""
        chip_counts = sorted({*self.cores_by_host_chips, *_POD_CHIP_COUNTS})
        return [chips * self.count_per_chip for chips in chip_counts]


GENERATIONS = {
    "v4": TpuGeneration(2, {4: 240}, 32, 3, "tpu-ubuntu2204-base"),
    "v5litepod": TpuGeneration(1, {1: 24, 4: 112, 8: 224}, 16, 2, "v2-alpha-tpuv5-lite"),
    "v5p": TpuGeneration(2, {4: 208}, 95, 3, "v2-alpha-tpuv5", "ct5p-hightpu"),
    "v6e": TpuGeneration(1, {1: 44, 4: 180, 8: 360}, 32, 2, "v2-alpha-tpuv6e", "ct6e-standard"),
    "tpu7x": TpuGeneration(
        2, {4: 224}, 192, 3, None, "tpu7x-standard", "ubuntu-accel-2404-amd64-tpu-tpu7x", 2
    ),
}
_POD_CHIP_COUNTS = (8, 16, 32, 64, 128, 256)
_CHIPS_PER_POD_HOST = 4
_MAX_HOURS = 120 * 24  # Compute Engine's longest time limit.
# The launch sets these to enforce `max_hours`, or they prevent a host from deleting its machine.
_RESERVED_FLAG = re.compile(
    r"--(metadata-from-file|metadata=.*startup-script|max-run-duration|termination-time"
    r"|instance-termination-action|valid-until-|no-service-account|no-scopes)"
)


def _require_pattern(pattern: str, description: str) -> AfterValidator:
    def check_pattern(text: str) -> str:
        check_condition(re.fullmatch(pattern, text.strip()), f"must be {description}")
        return text.strip()

    return AfterValidator(check_pattern)


def _reject_bool(value: Any) -> Any:
    check_condition(not isinstance(value, bool), "must be a number")
    return value


ResourceName = Annotated[
    str,
    _require_pattern(
        r"[a-z]([-a-z0-9]{0,48}[a-z0-9])?",
        "up to 50 lowercase letters, digits and inner hyphens, starting with a letter",
    ),
]
ProjectId = Annotated[
    str, _require_pattern(r"[a-z][-a-z0-9.:]+", "a project ID, such as my-project")
]
Zone = Annotated[str, _require_pattern(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", "a zone, such as us-east5-b")]
Flag = Annotated[
    str, _require_pattern(r"--[a-z][-a-z0-9]*(=.*)?", "one flag, such as --network=NAME")
]
# gcloud would parse * ? [ ] as wildcards, and # as the start of an object generation.
BucketUrl = Annotated[
    str,
    _require_pattern(
        r"gs://[a-z0-9][-a-z0-9_.]+(/[^/*?\[\]#\x00-\x1f]+)+/?",
        "gs://BUCKET/DIRECTORY, without any of * ? [ ] #. A TPU's local disk is deleted with it",
    ),
    AfterValidator(lambda url: url.rstrip("/")),
]


class LaunchConfig(BaseConfig):
    """The keys of a launch file."""

    name: ResourceName
    """The name of the machine's resources in the project."""
    project: ProjectId
    """The Google Cloud project that is billed."""
    zone: Zone
    """A zone that has the accelerator."""
    accelerator: str
    """The accelerator type, such as v5e-8 or v6e-16."""
    out: BucketUrl
    """The output directory of the run or the study."""
    spot: bool = False
    """Use spot capacity, which can be preempted at any time."""
    api: Literal["queued", "compute"] | None = None
    """Queued resources or Compute Engine; unset for Compute Engine where it has the chip."""
    max_hours: Annotated[float, Field(ge=0.5, le=_MAX_HOURS), BeforeValidator(_reject_bool)] = 24.0
    """The machine and its replacements are deleted within this time from the command's start."""
    allow_idle_chips: bool = False
    """Create the machine even if the job leaves more than half of its chips idle."""
    max_restarts: Count = 20
    """The maximum number of times that one command replaces a preempted or failed machine."""
    create_flags: tuple[Flag, ...] = ()
    """Extra flags for the gcloud command that creates the queued resource, instance or template."""
    ssh_flags: tuple[Flag, ...] = ()
    """Extra flags for gcloud's ssh and scp."""
    train: dict[str, Any] | None = None
    """One run: its `game`, a `preset` or a `config` file, `init`, and any of its settings."""
    study: Annotated[str, Field(min_length=1)] | None = None
    """The path of a study file."""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Reads and validates a TOML launch file."""
        table = tables.read_toml(path)
        if not table:
            raise InputError(f"{path} contains no settings.")
        if unknown_keys := table.keys() - cls.model_fields.keys():
            raise make_unknown_name_error("key", min(unknown_keys), cls.model_fields)
        train_table = table.get("train")
        if isinstance(train_table, dict):
            misplaced_keys = train_table.keys() & cls.model_fields.keys()
            if misplaced_keys:
                raise InputError(
                    f"{min(misplaced_keys)} is inside [train]. Move it above that line."
                )
        return cls.parse(table)

    def check_create_flags(self) -> None:
        """Rejects flags that defeat `max_hours`. An existing machine may have been given them."""
        for flag in filter(_RESERVED_FLAG.match, self.create_flags):
            raise InputError(
                f"create_flags cannot contain {flag}, which conflicts with the enforcement of "
                "max_hours. Remove it."
            )

    @property
    def region(self) -> str:
        return self.zone.rpartition("-")[0]

    @property
    def generation(self) -> TpuGeneration:
        return GENERATIONS[self.accelerator.partition("-")[0]]

    @property
    def chips(self) -> int:
        return int(self.accelerator.partition("-")[2]) // self.generation.count_per_chip

    @property
    def hosts(self) -> int:
        if self.chips in self.generation.cores_by_host_chips:
            return 1
        return self.chips // _CHIPS_PER_POD_HOST

    @property
    def chips_per_host(self) -> int:
        return self.chips // self.hosts

    @property
    def cores_per_host(self) -> int:
        return self.generation.cores_by_host_chips[self.chips_per_host]

    @property
    def topology(self) -> str:
        """The chip grid, such as `2x4x4`: powers of two that are as equal as possible."""
        log2_chips = self.chips.bit_length() - 1
        rank = self.generation.topology_rank
        return "x".join(str(2 ** ((log2_chips + axis) // rank)) for axis in range(rank))

    @property
    def is_queued(self) -> bool:
        return self.api == "queued" or not self.generation.machine_series

    @field_validator("accelerator")
    @classmethod
    def _normalize_accelerator(cls, text: str) -> str:
        name, _, count = text.strip().lower().replace("v5e", "v5litepod").partition("-")
        check_condition(name in GENERATIONS, "must start with v4-, v5e-, v5p-, v6e- or tpu7x-")
        counts = list(map(str, GENERATIONS[name].list_type_counts()))
        check_condition(count in counts, f"must end in a hyphen and one of {', '.join(counts)}")
        return f"{name}-{count}"

    @model_validator(mode="after")
    def _check_job_and_api(self) -> Self:
        check_condition(
            (self.train is None) != (self.study is None),
            'A launch needs one job: either a [train] table or study = "FILE"',
        )
        generation = self.generation
        supported = {"queued": generation.runtime_version, "compute": generation.machine_series}
        check_condition(
            self.api is None or supported[self.api],
            f'api="{self.api}" does not support accelerator="{self.accelerator}". Omit api',
        )
        return self
