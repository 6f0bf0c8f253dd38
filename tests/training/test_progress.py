import jaxtransfer as jt
from jaxtransfer.runtime import phase_progress
from jaxtransfer.training import progress
from tests.support import make_random_model, make_tiny_config


def make_rows(*pairs):
    common_fields = {"steps": 1000, "loss": 0.25, "steps_per_second": 50.0}
    return [common_fields | {"episodes": episodes, "score": score} for episodes, score in pairs]


def test_format_progress_shows_score_loss_rate_and_remaining_time():
    line = progress.format_progress(7000, make_rows((5, -99.0), (17, 1.0), (17, None), (21, 5.0)))
    assert line == "1,000 steps  score 2.0  loss 0.25  50/s  0:02:00 left"


def test_line_display_prints_label_verbatim_and_skips_repeats(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_PERIOD_SECONDS", 0)
    with progress.open_display() as display:
        for _ in range(2):
            display.update("[bold]{x}", 1000, make_rows((0, None)))
    assert capsys.readouterr() == ("", "[bold]{x}  1,000 steps  loss 0.25  50/s\n")


def test_long_phases_print_progress_unless_disabled(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(phase_progress, "_FIRST_LINE_SECONDS", 0)
    config = make_tiny_config("dqn", changes={"steps": 20, "eval.episodes": 3, "probe.states": 16})
    jt.train(config, tmp_path / "silent", progress=False)
    assert capsys.readouterr().err == ""
    jt.train(config, tmp_path / "run")
    assert "Evaluating on CartPole: 0 of 3 episodes" in capsys.readouterr().err
    jt.graft(
        config, make_random_model(config), strategy="distil", teacher_states=8, distil_updates=2
    )
    assert "Distilling: 0 of 2 updates" in capsys.readouterr().err


def test_notebook_display_updates_one_table_to_the_last_row(monkeypatch):
    calls = []
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    for method in ("display", "update"):
        monkeypatch.setattr(
            f"IPython.display.DisplayHandle.{method}",
            lambda _, data, raw, method=method: calls.append((method, data["text/html"])),
        )
    with progress.open_display() as display:
        for steps in (10, 20, 30):
            display.update("<b>", 1000, [make_rows((0, None))[0] | {"steps": steps}])
    assert [method for method, _ in calls] == ["display"] + ["update"] * (len(calls) - 1)
    assert '&lt;b&gt;</td><td style="text-align: left; white-space: pre">' in calls[-1][1]
    assert '<progress value="30" max="1000">' in calls[-1][1]
