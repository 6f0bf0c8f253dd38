"""Imports checkpoints of other libraries: `read_checkpoint`, then `convert_checkpoint`."""

from jaxtransfer.importers.base import ExternalCheckpoint
from jaxtransfer.importers.conversion import ImportResult, convert_checkpoint
from jaxtransfer.importers.format_detection import read_checkpoint, read_vec_normalize

__all__ = [
    "ExternalCheckpoint",
    "ImportResult",
    "convert_checkpoint",
    "read_checkpoint",
    "read_vec_normalize",
]
