"""The result of planning an experiment. It can be pickled, and holds nothing of JAX."""

from typing import NamedTuple

from jaxtransfer.storage.manifests import Manifest
from jaxtransfer.storage.specs import Resources, RunSpec


class ExperimentPlan(NamedTuple):
    manifest: Manifest
    source_runs: list[RunSpec]
    target_runs: list[RunSpec]
    resources: dict[str, Resources]
    """By the key of an arm."""
    new_files: dict[str, bytes]
    """The models that the experiment's directory does not hold yet, by relative path."""
    notices: list[str]
    """The inputs that have changed since the last command, and what follows from that."""
    is_provisional: bool
    """Sources are not yet trained or measured, so `target_runs` are only likely ones."""
    worker_code: str = ""
    """From `serialize_worker_code`, if a subprocess has made the plan. It is never stored."""
