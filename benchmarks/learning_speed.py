"""Measures the score of `fast` after 500,000 steps, and projects its speed-up over Dopamine's DQN.

Training takes about three core-hours, and repeating the command resumes it. The comparison needs
the JSON files in Dopamine's baselines/atari/data, and Dopamine's throughput from peers/speed.py.

    python benchmarks/learning_speed.py --out runs/fast
    python benchmarks/learning_speed.py --out runs/fast --dopamine DIR --dopamine-rate 141
"""

import argparse
import statistics
from pathlib import Path

import jaxtransfer as jt

TUNING_GAMES = ["Pong", "Boxing", "Breakout", "Freeway", "Gopher"]
HELD_OUT_GAMES = ["Berzerk", "Bowling", "ChopperCommand"]
STEPS = 500_000


def find_dopamine_steps(directory: Path, game: str, score: float) -> tuple[int, bool]:
    """Returns when the mean of Dopamine's published runs first reaches `score`.

    An iteration's return is a mean over its 250,000 steps, so it is assigned to their midpoint.

    Returns:
        The step count and True, or the length of the runs and False if they never reach `score`.
    """
    runs = jt.load_dopamine(directory / f"{game.lower()}.json", "DQN (Adam + MSE in JAX)")
    curve = runs.groupby("steps").score.mean()
    steps_at_score = curve.index[curve >= score]
    if steps_at_score.empty:
        return curve.index[-1], False
    return steps_at_score[0] - curve.index[0] // 2, True


def project_training_seconds(game: str) -> float:
    """Returns the duration of one run on all cores, projected from a short benchmark."""
    timing = jt.bench(jt.preset("fast", game=game))
    return timing["first_update_seconds"] + STEPS / timing["steps_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--game", action="append", help="default: all eight games")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dopamine", type=Path, metavar="DIR")
    parser.add_argument("--dopamine-rate", type=float, metavar="STEPS_PER_SECOND")
    options = parser.parse_args()
    if bool(options.dopamine) != bool(options.dopamine_rate):
        parser.error("--dopamine and --dopamine-rate must be given together")

    study = {
        "preset": "fast",
        "targets": options.game or TUNING_GAMES + HELD_OUT_GAMES,
        "seeds": list(range(options.seeds)),
        "steps": STEPS,
    }
    for game, runs in jt.sweep(study, options.out).table().groupby("game", sort=False):
        mean = statistics.fmean(runs.eval_score)
        line = f"{game}: {mean:,.1f} ({', '.join(f'{score:,.1f}' for score in runs.eval_score)})"
        if options.dopamine:
            steps, reached = find_dopamine_steps(options.dopamine, game, mean)
            seconds = project_training_seconds(game)
            time_ratio = steps / options.dopamine_rate / seconds
            qualifier = "" if reached else "over "
            line += (
                f" in {seconds:.0f} s; "
                f"Dopamine takes {qualifier}{steps:,} steps, {time_ratio:.0f}x as long"
            )
        print(line, flush=True)


if __name__ == "__main__":
    main()
