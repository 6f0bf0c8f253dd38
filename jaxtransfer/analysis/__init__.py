"""Learning curves, metrics and verdicts from run logs. Imports neither JAX nor Matplotlib."""

from jaxtransfer.analysis.comparison import Comparison
from jaxtransfer.analysis.curves import compute_training_curve

__all__ = ["Comparison", "compute_training_curve"]
