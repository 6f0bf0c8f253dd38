"""The files that releases 0.1.0 and 0.2.0 wrote under released/ still open."""

import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.config import tables

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).parent / "released"
MODELS = {
    "0.1.0": ("05feab8a1608e690", [-0.053479, 0.056369, 0.173261, 0.030193, 0.073134, 0.076078]),
    "0.2.0": ("c07666829aba9fb6", [1.71859, -0.025871, 0.698302, -2.647722, 2.188758, 3.460729]),
}


@pytest.fixture(params=MODELS)
def study(request, tmp_path):
    return shutil.copytree(RELEASED / request.param / "study", tmp_path / "study")


@pytest.mark.parametrize("release", MODELS)
def test_model_keeps_its_hash_and_q_values(release):
    model = jt.load_model(RELEASED / release / "Pong.safetensors")
    expected_hash, expected_q_values = MODELS[release]
    states = (np.arange(4 * 84 * 84) % 251).astype(np.uint8).reshape(1, 4, 84, 84)
    assert model.hash == expected_hash
    np.testing.assert_allclose(model.q_values(states), [expected_q_values], atol=1e-5)


def test_study_opens_and_its_run_resumes_from_stored_config(study):
    [job] = jt.status(study).jobs
    assert (job.state, jt.load_runs(study).steps.max()) == ("done", 207)
    config = jt.load_config(job.path / "config.toml", {"steps": 300, "eval.episodes": 0})
    run = jt.train(config, job.path, progress=False)
    assert run.status.resumed_from == 207
    assert run.status.steps >= 300


def test_changelog_gives_the_earlier_settings_of_fast():
    block = re.search(r"```toml\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)[1]
    stored = jt.Config.parse(tables.read_toml(RELEASED / "0.1.0" / "fast.toml"))
    assert (
        jt.preset("fast", tomllib.loads(block), game="Pong").get_identity() == stored.get_identity()
    )
