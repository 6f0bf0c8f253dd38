import json
import sys
import types

import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.config import tables
from tests import studies, support


@pytest.mark.parametrize(
    "command",
    [
        "train CartPole --config run.toml",
        "transfer CartPole --config run.toml --source source.safetensors --alpha 0 --seeds 1",
        "sweep study.toml",
    ],
)
def test_callback_receives_every_row(command, workers, tmp_path, monkeypatch, capsys):
    rows = []
    monkeypatch.setitem(sys.modules, "callbacks", types.SimpleNamespace(on_row=rows.append))
    monkeypatch.chdir(tmp_path)
    studies.save_source(tmp_path / "source.safetensors")
    config = support.make_tiny_config("dqn", changes={"probe.states": 20})
    (tmp_path / "run.toml").write_text(tables.dump_toml(config.to_dict()))
    (tmp_path / "study.toml").write_text(tables.dump_toml(studies.make_study()))
    arguments = [*command.split(), "--out=out", "--json"]

    assert cli.run([*arguments, "--callback=callbacks:absent"]) == 2
    assert "callbacks:absent" in json.loads(capsys.readouterr().out)["error"]
    assert not (tmp_path / "out").exists()

    assert cli.run([*arguments, "--callback=callbacks:on_row"]) == 0
    logs = [jt.load_run(job.path).read_rows() for job in jt.status("out").jobs]
    expected = sorted(row["steps"] for log in logs for row in log)
    assert sorted(row["steps"] for row in rows) == expected != []
