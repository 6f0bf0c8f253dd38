"""Each notebook runs in a kernel of its own, with small values in place of its parameters."""

import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"

QUICK = {
    "devices": 1,
    "env.num_envs": 4,
    "env.max_episode_steps": 50,
    "eval.episodes": 0,
    "log.every_steps": 100,
    "probe.states": 100,
    "probe.steps": 200,
    "replay.warmup_steps": 200,
}
SMALL = {
    "1_tour": {"CARTPOLE_STEPS": 300, "ATARI_STEPS": 400, "STATES": 100, "SETTINGS": QUICK},
    "2_choosing_a_source": {"STATES": 60, "TRIALS": [("conv_0", 0)]},
    "3_surgery": {"STATES": 100, "STEPS": 400, "SETTINGS": QUICK},
    "4_reading_a_study": {
        "RESULTS": str(NOTEBOOKS.parent / "results"),
        "SOURCES": ["zoo:Gopher"],
        "SEEDS": [0],
        "STEPS": 400,
        "SETTINGS": QUICK,
    },
    "5_lecture": {
        "TABLE_STEPS": 2_000,
        "GRID_STEPS": 300,
        "CARTPOLE_STEPS": 1_000,
        "CARTPOLE_PRESETS": ["a2c"],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    [parameters] = [cell for cell in code if "parameters" in cell.metadata.get("tags", ())]
    for name, value in SMALL[path.stem].items():
        assert f"{name} = " in parameters.source
        parameters.source += f"\n{name} = {value!r}"

    client = nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    )
    # Emulating output widgets sends messages during a cell, after which a request can be lost.
    client.comm_open_handlers.clear()
    client.execute()

    outputs = [output for cell in code for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Warning" not in printed
    assert "error" not in [output.output_type for output in outputs]  # A slider does not raise.
