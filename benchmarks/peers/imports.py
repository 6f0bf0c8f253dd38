"""Verifies `import` on checkpoints written by Stable-Baselines3 and dopamine-rl.

Each library runs in its own virtual environment, where it saves agents and computes their Q-values
on real frames. The imported models must reproduce those Q-values and work as transfer sources.
Requires the extra `import`.

    python -m benchmarks.peers.imports
"""

import argparse
import json
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxtransfer as jt
from benchmarks.peers import environments
from jaxtransfer.initialization.state_sampling import sample_target_states, subsample_evenly

SOURCE_GAME = "Pong"
TARGET_GAME = "Boxing"
STATE_COUNT = 16
TOLERANCE = 1e-4
WRITERS: dict[str, tuple[environments.Peer, str]] = {
    "sb3": ("torch", "benchmarks.peers.sb3_checkpoints"),
    "dopamine-jax": ("dopamine", "benchmarks.dopamine.checkpoints"),
    "dopamine-tf": ("dopamine", "benchmarks.dopamine.checkpoints"),
}
"""The virtual environment and the module that write each library's checkpoints."""


def write_checkpoints(
    library: str, directory: Path, states: np.ndarray, options: argparse.Namespace
) -> dict[str, list[list[float]]]:
    """Runs the writer of `library`, unless `directory` already has its output.

    Returns:
        The library's own Q-values for `states`, by checkpoint file name.
    """
    outputs_path = directory / "answers.json"
    if not outputs_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        np.save(directory / "states.npy", states)
        peer, module = WRITERS[library]
        environments.run_peer_module(peer, options, module, library, SOURCE_GAME, directory)
    return json.loads(outputs_path.read_text())


def verify_library(
    library: str, directory: Path, states: np.ndarray, options: argparse.Namespace
) -> bool:
    """Returns whether every checkpoint of `library` is imported, grafted and ranked correctly."""
    models = []
    all_match = True
    for file_name, expected in write_checkpoints(library, directory, states, options).items():
        model = jt.import_model(directory / file_name, SOURCE_GAME).with_name(file_name)
        models.append(model)
        max_error = np.abs(model.q_values(states) - expected).max()
        is_exact_graft = jt.graft(TARGET_GAME, model)[1].exact
        matches = max_error < TOLERANCE and is_exact_graft
        all_match = all_match and matches
        print(
            f"{library}/{model.name}: {'match' if matches else 'MISMATCH'}. "
            f"Maximum absolute error: {max_error:.1e}. "
            f"Range across states: {np.ptp(expected, axis=0).max():.1e}. "
            f"Exact graft: {is_exact_graft}."
        )
    ranking = jt.measure(TARGET_GAME, models, states=STATE_COUNT).rank(alpha=0.5)
    print(f"{library}: ranking for {TARGET_GAME}: {', '.join(ranking.order)}.")
    return all_match and len(ranking.order) == len(models)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=WRITERS, action="append", help="all by default")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="cache the checkpoints in DIR")
    environments.add_options(parser)
    options = parser.parse_args()
    trajectory = sample_target_states(jt.preset("dqn", game=SOURCE_GAME), 25 * STATE_COUNT)
    states = subsample_evenly(trajectory, STATE_COUNT)
    logging.getLogger("jaxtransfer").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = (options.keep or Path(temporary_directory)).absolute()
        results = [
            verify_library(library, root / library, states, options)
            for library in options.library or WRITERS
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
