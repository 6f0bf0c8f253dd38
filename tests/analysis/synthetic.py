"""Run directories and curve tables with synthetic scores, which need no training."""

import dataclasses
import functools
import itertools
import json

import numpy as np
import pandas as pd

import jaxtransfer as jt
from jaxtransfer.analysis import normalization
from jaxtransfer.config import Config, NetworkConfig, presets, tables
from jaxtransfer.selection import Candidate, Distances
from jaxtransfer.storage.run import CONFIG, METRICS, STATUS, RunRecord

RAMP = np.arange(1.0, 51)
ALPHAS = (0, 0.25, 0.5, 0.75, 1, "actions", "features")


@dataclasses.dataclass(frozen=True)
class StudyJob:
    """One run in a study.json of format 1."""

    id: str
    game: str
    seed: int
    strategy: str
    grid: dict
    sources: tuple = ()
    alphas: tuple = ()
    baseline: str | None = None
    selection_steps: int = 0


@functools.cache
def _build_config(preset, game, budget_steps, changes):
    table = presets.load_preset(preset, pixels=True)
    table["network"] = NetworkConfig.parse(table["network"]).to_dict()
    config = Config.from_overrides(table, dict(changes) | {"game": game, "steps": budget_steps})
    return config.resolve_durations(budget_steps).to_dict()


def write_run(
    path,
    scores,
    game="Pong",
    seed=0,
    *,
    every_steps=1000,
    budget_steps=None,
    state="done",
    init=None,
    preset="fast",
    changes=(),
    eval_scores=(),
):
    """Writes a run that logs each of `scores` as the mean of two episodes, or of none for NaN."""
    steps = len(scores) * every_steps
    budget_steps = budget_steps or steps
    changes = (("replay.warmup_steps", 100), *dict(changes).items())
    config = _build_config(preset, game, budget_steps, changes) | {"seed": seed}
    record = RunRecord(
        first_budget_steps=budget_steps,
        state=state,
        init=init,
        steps=steps,
        eval_scores=eval_scores,
    )
    episodes = 2 * np.cumsum(~np.isnan(scores))
    rows = [
        {
            "steps": number * every_steps,
            "frames": 4 * number * every_steps,
            "episodes": int(episodes[number - 1]),
            "score": None if np.isnan(score) else float(score),
            "loss": 0.0123456789,
            "epsilon": 0.01,
            "updates": number,
            "seconds": number / 3,
            "steps_per_second": 1234.5,
        }
        for number, score in enumerate(scores, 1)
    ]
    path.mkdir(parents=True)
    (path / CONFIG).write_text(tables.dump_toml(config))
    (path / STATUS).write_text(json.dumps(record.to_dict()))
    (path / METRICS).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_arm(directory, scores, seeds=3, init="", **options):
    """Writes runs whose curves differ by 1 from seed to seed, and whose mean is `scores`."""
    for seed in range(seeds):
        curve = scores + seed - (seeds - 1) / 2
        seed_init = init.format(seed=seed) or None
        write_run(directory / f"seed-{seed}", curve, seed=seed, init=seed_init, **options)


def write_transfer(
    directory, treatment, baseline, sources=("zoo:Gopher",), strategy="finetune", init="a", keep=1
):
    write_arm(directory / "transfer", treatment, init=init + "{seed}", changes={"graft.keep": keep})
    write_arm(directory / "scratch", baseline)
    candidates = [Candidate(name, "Gopher", index / 10, 0.5) for index, name in enumerate(sources)]
    summary = {
        "first_budget_steps": 50_000,
        "selection_steps": 2000,
        "graft": {"options": {"strategy": strategy, "keep": keep}, "sources": sources},
        "rank": Distances("Pong", tuple(candidates)).summary(),
    }
    (directory / "transfer.json").write_text(json.dumps(summary))


def _plan_jobs(distances, seeds, strategies, grids):
    """Returns a scratch job for each target, grid and seed, and a job for each source."""
    jobs = []
    for target_distances in distances:
        selections = {alpha: target_distances.rank(alpha).best for alpha in ALPHAS}
        for grid, seed in itertools.product(grids, range(seeds)):
            scratch = StudyJob(f"{len(jobs):04}", target_distances.game, seed, "scratch", grid)
            jobs.append(scratch)
            for strategy, source in itertools.product(strategies, target_distances.sources):
                job = dataclasses.replace(
                    scratch,
                    id=f"{len(jobs):04}",
                    strategy=strategy,
                    sources=(source.name,),
                    alphas=tuple(alpha for alpha in ALPHAS if selections[alpha] == source.name),
                    baseline=scratch.id,
                    selection_steps=target_distances.target_steps,
                )
                jobs.append(job)
    return jobs


def write_study(
    directory, distances, scores, seeds=3, strategies=("finetune",), grids=({},), auto=(), **options
):
    """Writes a study with single-source runs of every source on every target, and returns its jobs.

    `scores(job)` returns a curve, or None for a pending job. `auto` maps targets to the sources
    that `auto` selected, whose runs it shares.
    """
    jobs = _plan_jobs(distances, seeds, strategies, grids)
    for job in jobs:
        curve = scores(job)
        if curve is not None:
            init = job.id if job.sources else None
            path = directory / "runs" / job.id
            write_run(path, curve, job.game, job.seed, init=init, changes=job.grid, **options)
    shared_jobs = [
        dataclasses.replace(job, strategy="auto", alphas=(), baseline=job.baseline or job.id)
        for job in jobs
        if job.game in auto and job.sources == auto[job.game]
    ]
    manifest = {
        "first_budget_steps": 50_000,
        "distances": {target.game: dataclasses.asdict(target) for target in distances},
        "jobs": jobs,
        "shared": shared_jobs,
    }
    directory.mkdir(exist_ok=True)
    (directory / "study.json").write_text(json.dumps(manifest, default=dataclasses.asdict))
    return jobs


def denormalize_score(game, normalized_score):
    """Returns the raw score that has this human-normalized score."""
    offset = normalization.normalize_score(game, 0)
    return (normalized_score - offset) * normalization.get_human_range(game)


def compare_directory(directory, **options):
    return jt.compare(jt.load_runs(directory), **options)


def make_curve_table(game="Pong", **arms):
    """Returns a curve table with only the required columns, from each arm's curves by seed."""
    rows = [
        (game, arm, seed, 1000 * number, score)
        for arm, seeds in arms.items()
        for seed, scores in enumerate(seeds)
        for number, score in enumerate(scores, 1)
    ]
    return pd.DataFrame(rows, columns=["game", "arm", "seed", "steps", "score"])


def write_dopamine(path):
    """Writes two runs in the format of Dopamine's published files."""
    records = [
        {"Iteration": iteration, "Value": iteration + offset, "Agent": "DQN"}
        for offset in (0, 1)
        for iteration in range(60)
    ]
    path.write_text(json.dumps(records))
    return path
