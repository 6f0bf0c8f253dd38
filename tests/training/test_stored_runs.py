"""A single run continues from what it has stored, and notices damage to that."""

import re

import jax
import pytest

import jaxtransfer as jt
from jaxtransfer.config import presets, tables
from jaxtransfer.storage import metrics_log
from tests.support import make_random_model, make_tiny_config
from tests.training.invariants import read_all_files

CHANGES = {"steps": 200, "eval.episodes": 2}
CONFIG = make_tiny_config("fast", changes=CHANGES)


def train_run(out, config=CONFIG, **options):
    return jt.train(config, out, progress=False, **options)


def test_run_records_its_software_and_hardware_once(tmp_path):
    train_run(tmp_path)
    [provenance] = train_run(tmp_path, CONFIG.replace(steps=220)).status.provenance
    assert (provenance["version"], provenance["libraries"]["jax"]) == (
        jt.__version__,
        jax.__version__,
    )
    assert provenance["commit"] is None or re.fullmatch(
        r"[0-9a-f]{40}(-dirty)?", provenance["commit"]
    )
    expected = {"device_kind": "cpu", "device_count": 1, "precision": "float32"}
    assert provenance["hardware"].items() >= expected.items()


def test_extended_run_gets_the_schedules_of_its_budget_and_an_arm_of_its_own(tmp_path):
    first_steps = train_run(tmp_path / "extended").status.steps
    longer = CONFIG.replace(steps=400)
    extended = train_run(tmp_path / "extended", longer)
    direct = [train_run(tmp_path / f"direct-{seed}", longer.replace(seed=seed)) for seed in (1, 2)]
    assert extended.config.replace(seed=1).get_identity() == direct[0].config.get_identity()
    assert extended.config.agent.decay_steps == 400
    table = jt.compare(jt.load_runs(tmp_path)).table()
    seeds = dict(zip(table.arm, table.seeds, strict=True))
    assert seeds == {"scratch": 2, f"rescheduled_at=[{first_steps}]": 1}


def test_run_continues_after_its_preset_has_changed(tmp_path, monkeypatch, caplog):
    train_run(tmp_path)
    get_table = presets.load_preset
    changes = {"agent.discount": 0.5, "agent.decay_steps": "50%"}
    monkeypatch.setattr(
        presets,
        "load_preset",
        lambda *args, **kwargs: tables.apply_overrides(get_table(*args, **kwargs), changes),
    )
    requested = make_tiny_config("fast", changes=CHANGES | {"steps": 300})
    agent = train_run(tmp_path, requested).config.agent
    assert (requested.agent.discount, agent.discount, agent.decay_steps) == (0.5, 0.98, 300)
    assert "agent.discount=0.98 (stored)" in caplog.text
    with pytest.raises(jt.InputError, match=r"agent.discount=0.5 \(requested\)"):
        train_run(tmp_path, requested.replace(agent={"discount": 0.5}))


def test_run_continues_after_its_initial_model_has_changed(tmp_path, caplog):
    path = tmp_path / "source.safetensors"
    make_random_model(CONFIG).save(path)
    first = train_run(tmp_path / "run", init=path).status
    make_random_model(CONFIG, seed=1).save(path)
    second = train_run(tmp_path / "run", CONFIG.replace(steps=300), init=path).status
    assert (second.init, second.resumed_from) == (first.init, first.steps)
    assert f"init={path} has changed" in caplog.text
    with pytest.raises(jt.InputError, match="Config mismatch"):
        train_run(tmp_path / "run", init=jt.load_model(path))


def test_explicit_default_overrides_the_tuning_of_a_graft(tmp_path):
    graft, _ = jt.graft(CONFIG, make_random_model(CONFIG), freeze_layers="*", moved_rate=0.5)
    run = train_run(tmp_path / "run", CONFIG.replace({"tuning.freeze_layers": []}), init=graft)
    assert (run.config.tuning.freeze_layers, run.config.tuning.moved_rate) == ((), 0.5)
    assert run.model.hash != graft.hash
    with pytest.raises(jt.InputError, match=r"graft.shrink=1.0 \(in the model\), graft.shrink=0.5"):
        train_run(tmp_path / "other", CONFIG.replace({"graft.shrink": 0.5}), init=graft)


def test_edited_config_is_refused_and_deleted_config_is_rebuilt(tmp_path):
    path = train_run(tmp_path).path / "config.toml"
    original = path.read_text()
    path.write_text(original.replace("discount = 0.98", "discount = 0.5"))
    for config in (CONFIG, jt.load_config(path, {"steps": 300})):
        with pytest.raises(jt.InputError, match=r"config.toml was edited: agent.discount=0.98"):
            train_run(tmp_path, config)
    path.unlink()
    with pytest.raises(jt.InputError, match=r"agent.discount=0.98 \(stored\)"):
        train_run(tmp_path, CONFIG.replace({"agent.discount": 0.5, "steps": 300}))
    train_run(tmp_path)
    assert path.read_text() == original


def test_truncated_model_is_rebuilt_from_the_checkpoint(tmp_path):
    run = train_run(tmp_path)
    path = tmp_path / "model.safetensors"
    expected = path.read_bytes(), run.status.eval_scores
    path.write_bytes(expected[0][:-100])
    run = train_run(tmp_path)
    assert (path.read_bytes(), run.status.eval_scores) == expected


@pytest.mark.parametrize("kept", [slice(0), slice(1), slice(1, None)])
def test_log_with_lost_rows_is_refused(tmp_path, kept):
    path = train_run(tmp_path).path / "metrics.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[kept]))
    before = read_all_files(tmp_path)
    with pytest.raises(jt.InputError, match=r"metrics\.jsonl is damaged"):
        train_run(tmp_path, CONFIG.replace(steps=300))
    assert read_all_files(tmp_path) == before


def test_metrics_reader_parses_only_new_rows(tmp_path, monkeypatch):
    run = jt.Run(tmp_path)
    writer = metrics_log.MetricsWriter(run)
    reader = metrics_log.MetricsReader(run)
    for steps in range(100):
        writer.add({"steps": steps})
    assert reader.poll() == writer.rows
    parsed_lines = []
    loads = metrics_log.json.loads
    monkeypatch.setattr("json.loads", lambda line: parsed_lines.append(line) or loads(line))
    writer.update_last_row({"eval_score": 1.0})
    writer.add({"steps": 100})
    assert (reader.poll(), len(parsed_lines)) == (writer.rows, 2)
    run.rewrite_log(writer.rows[:10])  # As a resume does.
    assert [reader.poll(), reader.poll()][-1] == writer.rows[:10]
