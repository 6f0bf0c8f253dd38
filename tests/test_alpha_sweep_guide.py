"""Runs docs/guides/alpha-sweep.md from start to finish, with a small budget."""

import functools
import re
import shlex

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from tests import studies
from tests.test_docs import EXAMPLE, ROOT, read_code_blocks

PAGE = "docs/guides/alpha-sweep.md"
SMALL = studies.SMALL | {"seeds": [0], "alphas": [0, 0.001, 1], "graft.states": 16}


def make_small_task_changes(directory):
    paths = [studies.save_source(directory / f"{seed}.safetensors", seed) for seed in (1, 2)]
    return SMALL | {"targets": ["CartPole"], "sources": list(map(str, paths))}


def make_atari_changes(directory):
    changes = SMALL | {"env.max_episode_steps": 20}
    del changes["network.head.hidden"]
    return changes


@pytest.mark.parametrize(
    "make_changes",
    [make_small_task_changes, pytest.param(make_atari_changes, marks=pytest.mark.slow)],
)
def test_guide_runs_at_small_size(tmp_path, monkeypatch, workers, make_changes):
    monkeypatch.chdir(tmp_path)
    sweep = functools.partial(jt.sweep, changes=make_changes(tmp_path), progress=False)
    monkeypatch.setattr(jt, "sweep", sweep)
    names = {}
    exec("\n".join(read_code_blocks(PAGE, "python")), names)
    gains = names["gains"]
    assert (gains.index.tolist(), gains.columns.tolist()) == (
        ["0", "0.001", "1"],
        ["finetune", "mix"],
    )
    assert np.isfinite(gains).all(axis=None)
    assert len(workers.jobs) < 1 + gains.size  # Some alphas share a run.
    for weights in names["table"].mixing_weights:
        np.testing.assert_allclose(sum(map(float, weights.split())), 1, atol=1e-5)
    for name in ("alpha.pdf", "curves.pdf"):
        assert (tmp_path / name).read_bytes().startswith(b"%PDF")

    (command,) = re.findall(EXAMPLE, (ROOT / PAGE).read_text())
    assert cli.run(shlex.split(command)) == 0
    assert "Fine-tuning" in (tmp_path / "runs/alpha/report_files/sweep-alpha.svg").read_text()
