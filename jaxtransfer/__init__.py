"""Fast DQN and Rainbow on Atari in JAX, and transfer between games."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxtransfer.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxtransfer.analysis.loading import load_dopamine as load_dopamine
    from jaxtransfer.analysis.loading import load_runs as load_runs
    from jaxtransfer.config import Config as Config
    from jaxtransfer.errors import InputError as InputError
    from jaxtransfer.errors import Interrupted as Interrupted
    from jaxtransfer.errors import RunError as RunError
    from jaxtransfer.experiments.status import status as status
    from jaxtransfer.models.loading import load_model as load_model
    from jaxtransfer.models.model import Model as Model
    from jaxtransfer.models.run import Run as Run
    from jaxtransfer.models.run import load_run as load_run
    from jaxtransfer.plotting.distances import plot_distances as plot_distances
    from jaxtransfer.reporting.results import compare as compare
    from jaxtransfer.training.configuration import load_config as load_config
    from jaxtransfer.training.configuration import preset as preset
    from jaxtransfer.workflows.benchmarking import bench as bench
    from jaxtransfer.workflows.evaluating import evaluate as evaluate
    from jaxtransfer.workflows.grafting import graft as graft
    from jaxtransfer.workflows.importing import import_model as import_model
    from jaxtransfer.workflows.inspecting import inspect as inspect
    from jaxtransfer.workflows.network_plots import plot_entropy as plot_entropy
    from jaxtransfer.workflows.network_plots import plot_feature_maps as plot_feature_maps
    from jaxtransfer.workflows.network_plots import plot_kernels as plot_kernels
    from jaxtransfer.workflows.network_plots import plot_origins as plot_origins
    from jaxtransfer.workflows.network_plots import plot_tsne as plot_tsne
    from jaxtransfer.workflows.network_plots import sample_states as sample_states
    from jaxtransfer.workflows.ranking import measure as measure
    from jaxtransfer.workflows.reporting import report as report
    from jaxtransfer.workflows.sweeping import sweep as sweep
    from jaxtransfer.workflows.training import train as train
    from jaxtransfer.workflows.transferring import demo as demo
    from jaxtransfer.workflows.transferring import transfer as transfer

# Imported on first use, so that `--help` and bad input do not wait for JAX.
_EXPORTS = {
    "plotting.distances": ("plot_distances",),
    "analysis.loading": ("load_dopamine", "load_runs"),
    "reporting.results": ("compare",),
    "config": ("Config",),
    "errors": ("InputError", "Interrupted", "RunError"),
    "experiments.status": ("status",),
    "training.configuration": ("load_config", "preset"),
    "models.model": ("Model",),
    "models.run": ("Run", "load_run"),
    "models.loading": ("load_model",),
    "workflows.benchmarking": ("bench",),
    "workflows.evaluating": ("evaluate",),
    "workflows.importing": ("import_model",),
    "workflows.reporting": ("report",),
    "workflows.sweeping": ("sweep",),
    "workflows.grafting": ("graft",),
    "workflows.inspecting": ("inspect",),
    "workflows.network_plots": (
        "plot_entropy",
        "plot_feature_maps",
        "plot_kernels",
        "plot_origins",
        "plot_tsne",
        "sample_states",
    ),
    "workflows.ranking": ("measure",),
    "workflows.training": ("train",),
    "workflows.transferring": ("demo", "transfer"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOMES)  # noqa: PLE0605


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
