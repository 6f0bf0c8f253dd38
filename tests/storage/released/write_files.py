"""Writes the golden files of the installed release in the working directory.

Run it in a new directory under tests/storage/released, with the release on the import path.
"""

import contextlib
import dataclasses
import shutil
from pathlib import Path

import numpy as np

import jaxtransfer as jt

SMALL = {
    "steps": 200,
    "env.num_envs": 4,
    "eval.episodes": 2,
    "log.every_steps": 20,
    "network.head.hidden": 8,
    "network.columns": [[{"kind": "dense", "units": 8}]],
}
REPLAY = SMALL | {
    "replay.capacity": 1000,
    "replay.warmup_steps": 40,
    "replay.ratio": 2,
    "agent.batch_size": 8,
    "agent.target_period_steps": 50,
    "probe.states": 16,
    "probe.steps": 200,
}
PONG = REPLAY | {
    "network.columns": [[{"kind": "conv", "units": 2, "kernel": 12, "stride": 12}]],
    "network.join": [],
    "env.max_episode_steps": 20,
}
STUDY = REPLAY | {
    "targets": ["CartPole"],
    "sources": ["replay", "rollout"],
    "alphas": [0, 1],
    "strategies": ["refresh", "auto"],
    "seeds": [0, 1],
}
RUNS = {
    "replay": jt.preset("fast", REPLAY, game="CartPole", seed=7),
    "rollout": jt.preset("pqn", SMALL | {"steps": 300}, game="CartPole", seed=8),
}
TRANSFER = jt.preset("fast", REPLAY, game="CartPole")


def write_files():
    pong = jt.train(jt.preset("fast", PONG, game="Pong"), "pong").model
    pong = dataclasses.replace(pong, name="pong")
    pong.save("Pong.safetensors")
    shutil.rmtree("pong")
    states = np.random.default_rng(0).integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
    options = {"strategy": "refresh", "freeze_units": "conv_0", "target_states": states}
    graft, _ = jt.graft(jt.preset("fast", PONG, game="Boxing"), pong, **options)
    graft.save("graft.safetensors")
    for name, config in RUNS.items():
        jt.train(config, name)
    jt.transfer(TRANSFER, ["replay", "rollout"], "transfer", seeds=2)
    jt.sweep(STUDY, "study")
    for path in [*Path().rglob("report*"), *Path().rglob("*.png"), *Path().rglob(".lock")]:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    write_files()
