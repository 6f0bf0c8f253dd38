from pathlib import Path

import pytest

from jaxtransfer import InputError
from jaxtransfer.experiments.grid import read_study

ROOT = Path(__file__).parents[2]
CLEAN = """preset = "fast"
targets = ["Pong", "ChopperCommand"]
sources = ["zoo"]
alphas = [0, 0.5, 1, "actions"]
seeds = [0, 1]
steps = 1_000_000

[agent]
discount = 0.9

[grid]
replay.capacity = [10_000, 20_000]
"""


@pytest.fixture
def read_spec(tmp_path):
    def read_spec(text, changes=None, encoding="utf-8"):
        (tmp_path / "study.toml").write_bytes(text.encode(encoding))
        return read_study(tmp_path / "study.toml", changes).spec

    return read_spec


def test_targets_are_crossed_with_the_grid(read_spec):
    spec = read_spec(CLEAN)
    assert [(variant.config.game, variant.config.replay.capacity) for variant in spec.variants] == [
        (game, capacity) for game in ("Pong", "ChopperCommand") for capacity in (10_000, 20_000)
    ]
    assert {(variant.config.steps, variant.config.agent.discount) for variant in spec.variants} == {
        (1e6, 0.9)
    }
    assert (spec.alphas, spec.strategies) == ((0, 0.5, 1, "actions"), ("finetune",))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("preset", "\ufeffpreset"),
        ("1_000_000", "1e6"),
        ("1_000_000", '"1e6"'),
        ("10_000, 20_000", "1e4, 2e4"),
        ("replay.capacity", '"replay.capacity"'),
        ("[grid]\nreplay.", "[grid.replay]\n"),
        ('["zoo"]', '"zoo"'),
        ('"ChopperCommand"', '"chopper_command", "ALE/Pong-v5"'),
        ("0, 0.5, 1,", '"0:1:0.5", 1.0,'),
        ("seeds = [0, 1]", 'seeds = [0, 1, 1]\nstrategies = ["scratch", "finetune"]'),
    ],
)
def test_equivalent_files_give_equal_specs(read_spec, old, new):
    assert repr(read_spec(CLEAN.replace(old, new))) == repr(read_spec(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (CLEAN, "", "targets is required"),
        ("targets", "target", "Did you mean 'targets'"),
        ('"Pong"', '"Pnog"', "Did you mean 'Pong'"),
        ("[0, 1]", "3", r"list the seeds, such as \[0, 1, 2\]"),
        ("[0, 1]", "[]", "must not be empty"),
        ("seeds = [0, 1]", "seed = 1", "List its `seeds`"),
        ("0.5,", "1.5,", "from 0 to 1"),
        ("seeds", 'strategies = ["fintune"]\nseeds', "Did you mean 'finetune'"),
        ('sources = ["zoo"]', "", "alphas needs sources"),
        ("1_000_000", "1.5", "^steps=1.5"),
        ("discount = 0.9", "strategies = ['mix']", r"under \[agent\]. Move it above"),
        ("20_000", "-1", "With replay.capacity = -1"),
        ("replay.capacity", "replay.capacty", "Did you mean 'replay.capacity'"),
        ("replay.capacity", "agent.discount", "both fixed and in the grid"),
        ("10_000, 20_000", "", r"replay.capacity=\[\] must not be empty"),
        ("[grid]", "[train_sources]\ngames = ['Pong']\n[grid]", "train_sources.steps is required"),
        ("[grid]", "[grid]" + "".join(f"\nlog.k{n} = [1, 2]" for n in range(60)), "over 100,000"),
    ],
)
def test_invalid_study_names_the_cause(read_spec, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read_spec(CLEAN.replace(old, new))


def test_override_replaces_its_grid_key(read_spec):
    spec = read_spec(CLEAN, {"replay.capacity": 500, "targets": "Boxing"})
    assert [
        (variant.config.game, variant.config.replay.capacity, variant.grid)
        for variant in spec.variants
    ] == [("Boxing", 500, {})]


PAPER_GAMES = ["Berzerk", "Bowling", "Boxing", "ChopperCommand", "Freeway", "Gopher"]


def read_shipped_study(name):
    return read_study(ROOT / f"configs/studies/{name}.toml").spec


def get_budgets(configs):
    return [(config.game, config.preset, config.steps) for config in configs]


def test_paper_study_at_both_sizes():
    full, small = read_shipped_study("report"), read_shipped_study("report-fast")
    for spec, preset, steps in ((full, "report", 12_500_000), (small, "fast", 200_000)):
        targets = [variant.config for variant in spec.variants]
        assert get_budgets(targets) == [(game, preset, steps) for game in PAPER_GAMES]
        assert spec.alphas == (0, 0.25, 0.5, 0.75, 1, "actions", "features")
        assert spec.every_source
    assert get_budgets(full.trained_sources) == [(g, "report", 50_000_000) for g in PAPER_GAMES]
    assert (list(small.sources), small.same_game) == ([f"zoo:{g}" for g in PAPER_GAMES], False)


@pytest.mark.parametrize(
    "name", ["comparison", "comparison-sources", "comparison-kernels", "comparison-towers"]
)
def test_comparison_studies_avoid_development_games_and_seeds(name):
    spec = read_shipped_study(name)
    assert {variant.config.game for variant in spec.variants}.isdisjoint(
        {"Pong", "Breakout", "Boxing"}
    )
    assert {variant.config.steps for variant in spec.variants} == {200_000}
    assert set(spec.seeds) <= set(range(10, 15))
