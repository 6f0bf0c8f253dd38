"""Runs the guides to surgery and to the user's own code from start to finish, at a small size."""

import re

import matplotlib
import pytest

from jaxtransfer.config import presets, tables
from tests.support import TINY_TORSO
from tests.test_docs import read_code_blocks

pytestmark = pytest.mark.slow

SMALL = {
    "devices": 1,
    "env.num_envs": 4,
    "env.max_episode_steps": 10,
    "eval.episodes": 1,
    "log.every_steps": 20,
    "log.diagnostics": False,
    "agent.batch_size": 4,
    "replay.ratio": 0.5,
    "replay.warmup_steps": 20,
    "probe.states": 16,
    "graft.states": 16,
}


@pytest.fixture
def run_page(tmp_path, monkeypatch, workers):
    """Runs a page's Python with 60 steps and one seed, and with `changes` to every preset."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    load_preset = presets.load_preset

    def run_code_blocks(page, changes):
        monkeypatch.setattr(
            presets,
            "load_preset",
            lambda *args, **kwargs: tables.apply_overrides(load_preset(*args, **kwargs), changes),
        )
        code = "\n".join(read_code_blocks(f"docs/{page}.md", "python"))
        code = re.sub(r'(steps=|"steps": )[\d_]+', r"\g<1>60", code)
        names = {"__name__": "__main__"}
        exec(code.replace("seeds=3", "seeds=1").replace("[0, 1, 2]", "[0]"), names)
        return names

    return run_code_blocks


def test_mix_kernels_guide_compares_both_arms_with_scratch(run_page):
    names = run_page("guides/mix-kernels", SMALL)
    results = names["report"].results
    baselines = {arm.name: baseline.name for arm, baseline in results.baselines.items()}
    assert baselines == {"mix from zoo:Gopher + zoo:Pong": "scratch", "mean of kernels": "scratch"}
    assert names["summary"].layers[0].frozen == 16
    assert names["trained"].hash != names["model"].hash


def test_own_loss_guide_scores_both_losses_on_the_suite(run_page, tmp_path):
    # With equal actions, the five games share their compiled programs.
    changes = {"network.columns": TINY_TORSO, "network.head.hidden": 0, "env.full_action_set": True}
    names = run_page("guides/own-loss", SMALL | changes | {"network.head.norm": False})
    assert names["status"].counts == {"done": 10}
    builtin, own = sorted(names["aggregates"].dropna(subset="atari_5").method, reverse=True)
    assert (builtin, "compute_loss" in own) == ("agent.loss=squared", True)
    assert (tmp_path / "runs/loss/aggregates.pdf").exists()


def test_reference_examples_run(run_page):
    names = run_page("extending", SMALL)
    assert names["model"].hash == names["run"].model.hash
    assert names["plan"].config.graft.score.startswith("__main__:score_by_variance@")
