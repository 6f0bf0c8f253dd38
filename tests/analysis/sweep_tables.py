"""Synthetic curve tables of studies that sweep alpha or a key of the grid."""

import collections
import zlib

import numpy as np
import pandas as pd

from jaxtransfer.analysis import curve_table, naming
from jaxtransfer.analysis.curves import RunLog
from jaxtransfer.selection import Candidate, Distances
from jaxtransfer.selection.mixing_weights import compute_mixing_weights
from tests.analysis.synthetic import denormalize_score

SOURCES = ("zoo:Berzerk", "zoo:Bowling", "zoo:Boxing", "zoo:Freeway", "zoo:Gopher")
ROW_COUNT = 50
STEPS = 200_000


def select_sources(distances, strategy, alpha):
    ranking = distances.rank(alpha)
    if strategy != "mix":
        return (ranking.best,), (1.0,)
    return tuple(ranking.order), tuple(compute_mixing_weights(ranking.distances))


def list_arms(distances, strategies, alphas, settings):
    """Yields the metadata of a scratch arm, and of each strategy's distinct selections."""
    baseline = naming.append_settings("scratch", settings)
    yield {"arm": baseline, "strategy": "scratch"}
    for strategy in strategies:
        alphas_by_selection = collections.defaultdict(list)
        for alpha in alphas:
            selection = select_sources(distances, strategy, alpha)
            alphas_by_selection[selection].append(naming.format_alpha(alpha))
        counts = collections.Counter(sources for sources, _ in alphas_by_selection)
        for (sources, weights), arm_alphas in alphas_by_selection.items():
            name = naming.append_settings(naming.format_arm_name(strategy, sources), settings)
            if counts[sources] > 1:
                name += naming.format_alpha_suffix(" ".join(arm_alphas))
            yield {
                "arm": name,
                "baseline": baseline,
                "strategy": strategy,
                "sources": " + ".join(sources),
                "mixing_weights": " ".join(map(str, weights)),
                "alphas": " ".join(arm_alphas),
            }


def make_sweep_table(
    games, alphas, strategies=("finetune", "mix"), seed_count=3, grid=("",), sources=SOURCES
):
    """Returns noisy curves, whose rate of learning depends on the sources and the settings."""
    rng = np.random.default_rng(0)
    progress = np.arange(1, ROW_COUNT + 1) / ROW_COUNT
    rows = []
    logs = []
    records = {}
    for game in games:
        candidates = [
            Candidate(name, "Pong", rng.uniform(0.1, 0.6), rng.integers(2, 16) / 18)
            for name in sources
        ]
        records[game] = list(map(vars, candidates))
        distances = Distances(game, tuple(candidates))
        factors = dict(zip(sources, rng.lognormal(0.4, 0.4, len(sources)), strict=True))
        max_score = rng.lognormal(0, 0.6)
        for settings in grid:
            for arm in list_arms(distances, strategies, alphas, settings):
                rate = 0.5 + zlib.crc32(settings.encode()) % 100 / 100
                if "sources" in arm:
                    weights = list(map(float, arm["mixing_weights"].split()))
                    rate *= np.dot(weights, [factors[name] for name in arm["sources"].split(" + ")])
                for seed in range(seed_count):
                    curve = np.tanh(rate * rng.lognormal(0, 0.12) * progress**1.5)
                    scores = denormalize_score(game, max_score * rng.normal(curve, 0.03))
                    evaluations = np.full(ROW_COUNT, np.nan)
                    seconds = 300 * progress * rng.lognormal(0, 0.05)
                    steps = STEPS * progress
                    logs.append(RunLog(steps, steps / 500, scores, evaluations, seconds))
                    run = {"run": f"runs/{len(rows)}", "game": game, "seed": seed}
                    rows.append(run | arm | {"settings": settings, "eval_score": scores[-1]})
    metadata = pd.DataFrame(rows).reindex(columns=curve_table.METADATA_COLUMNS)
    table = curve_table.build_curve_table(metadata.assign(state="done", budget_steps=STEPS), logs)
    table.attrs["distances"] = records
    return table
