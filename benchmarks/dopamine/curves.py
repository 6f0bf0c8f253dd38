"""Trains Dopamine's two agents for two iterations, and prints each iteration's training return.

Each run takes an hour or two on one core. Repeating the command resumes it.

    python benchmarks/dopamine/curves.py --out runs/dopamine
"""

import argparse
from pathlib import Path

import jaxtransfer as jt
from jaxtransfer.analysis import compute_training_curve

ITERATION_STEPS = 250_000
ITERATIONS = 2
GAMES = {"dopamine-dqn": "Pong", "dopamine-rainbow": "Boxing"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=GAMES, action="append")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    for preset in options.preset or GAMES:
        overrides = {"eval.episodes": 0, "checkpoint.every_steps": 50_000}
        steps = ITERATIONS * ITERATION_STEPS
        config = jt.preset(preset, overrides, game=GAMES[preset], steps=steps)
        run = jt.train(config, options.out / preset)
        returns = compute_training_curve(run.read_rows(), config.steps, points=ITERATIONS)
        print(f"{preset} on {config.game}: {', '.join(f'{value:.2f}' for value in returns)}")


if __name__ == "__main__":
    main()
