"""Weight transfer between networks: pure functions on parameter trees and their wiring."""

from jaxtransfer.surgery.graft import LayerCopyResult, Wired, graft
from jaxtransfer.surgery.plan import Origin, Plan
from jaxtransfer.surgery.planners import add_output_units, fill, side_by_side
from jaxtransfer.surgery.unit_scores import entropy

__all__ = [
    "LayerCopyResult",
    "Origin",
    "Plan",
    "Wired",
    "add_output_units",
    "entropy",
    "fill",
    "graft",
    "side_by_side",
]
