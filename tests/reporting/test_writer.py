"""Complete reports, written through `jt.report` and the `report` command."""

import html
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.reporting import document, tables
from jaxtransfer.selection import Candidate, Distances
from jaxtransfer.storage import files
from tests.analysis import synthetic
from tests.analysis.synthetic import RAMP, write_arm, write_run, write_transfer

HTML_NAME = "<b>&_%"
LATEX_NAME = r"[$\frac{$^~#--|*"


@pytest.fixture(scope="module")
def study_report(tmp_path_factory):
    """Returns the report on a study in which one source doubles the score, and a run is pending."""
    sources = (Candidate(HTML_NAME, "Gopher", 0.1, 0.6), Candidate(LATEX_NAME, "Freeway", 0.3, 0.2))
    directory = tmp_path_factory.mktemp("study") / HTML_NAME
    rng = np.random.default_rng(0)

    def generate_scores(job):
        if job.id == "0017":
            return None
        return RAMP * (2 if HTML_NAME in job.sources else 1) + rng.normal()

    distances = [Distances(game, sources) for game in ("Pong", "Boxing")]
    synthetic.write_study(directory, distances, generate_scores)
    return jt.report(directory)


@pytest.fixture(scope="module")
def assets_directory(study_report):
    return study_report.path.parent / document.ASSETS_DIRECTORY


def test_report_on_study_has_every_figure_and_table(study_report, assets_directory):
    file_names = {path.name for path in study_report.files}
    figure_stems = {"curves", "aggregates-area", "distances", "winners", "gains"}
    figure_stems |= {"sweep-alpha", "profiles", "iqm-curves"}
    table_stems = {"verdicts", "scores", "jumpstart", "best", "final", "regrets", "excluded"}
    table_stems |= {"sweep-alpha", "score-matrix"}
    assert {f"{stem}.{suffix}" for stem in figure_stems for suffix in ("pdf", "svg")} < file_names
    assert {f"{stem}.{suffix}" for stem in table_stems for suffix in ("csv", "tex")} < file_names
    page = study_report.path.read_text()
    assert document.find_linked_assets(page) == file_names - {"curves.png", "curves.csv"}
    assert set(re.findall(r'src="(\w+):', page)) == {"data"}
    assert "2 helped, 0 hurt, 2 inconclusive" in page
    assert "Unfinished: 1 run." in page
    assert "sticky actions at 0.25" in page
    final_ratios = pd.read_csv(assets_directory / "final.csv", index_col="arm")
    assert final_ratios.Pong[f"finetune from {HTML_NAME}"] == pytest.approx(2, abs=0.1)


def test_saved_tables_reproduce_regrets(study_report, assets_directory):
    reloaded = jt.compare(jt.load_runs(assets_directory))
    expected = study_report.results.selector().table()
    pd.testing.assert_frame_equal(reloaded.selector().table(), expected)


def test_report_escapes_names(study_report, assets_directory):
    page = study_report.path.read_text()
    assert f"<h1>Report on {html.escape(HTML_NAME)}</h1>" in page
    assert f"finetune from {html.escape(HTML_NAME)}</td>" in page
    assert f"<td>finetune</td><td>{html.escape(HTML_NAME)}</td>" in page
    for markup in (page, study_report._repr_html_(), study_report.results.selector()._repr_html_()):
        assert "<b>&" not in markup
    latex = (assets_directory / "verdicts.tex").read_text()
    assert r"finetune & \textless{}b\textgreater{}\&\_\% &" in latex


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no TeX")
def test_latex_tables_compile(study_report, tmp_path):
    long_table = pd.DataFrame({"Run": [f"{LATEX_NAME}{index}" for index in range(99)]})
    sources = [tables.render_latex(long_table, HTML_NAME, text_column_count=1)]
    sources += [path.read_text() for path in study_report.files if path.suffix == ".tex"]
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs,longtable}"
    (tmp_path / "a.tex").write_text(
        "\n\n".join([preamble, r"\begin{document}", *sources, r"\end{document}"])
    )
    options = {"cwd": tmp_path, "check": True, "capture_output": True, "text": True}
    subprocess.run(["pdflatex", "-interaction=nonstopmode", "a.tex"], **options)
    text = subprocess.run(["pdftotext", "a.pdf", "-"], **options).stdout
    assert f"from {HTML_NAME}" in text
    assert f"{LATEX_NAME}98" in text


def test_report_runs_without_jax_and_deletes_only_stale_assets(tmp_path):
    write_transfer(tmp_path, 2 * RAMP, RAMP)
    diverged_run = tmp_path / "transfer" / "seed-3"
    write_run(diverged_run, RAMP, seed=3, state="diverged", init="a", changes={"graft.keep": 1})
    script = "import sys; sys.modules['jax'] = None"
    script += "; from jaxtransfer import cli; cli.run(sys.argv[1:])"
    command = [sys.executable, "-c", script, "report", tmp_path, "--json"]
    summary = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert summary["arms"][1]["diverged"] == 1
    assert summary["excluded"][0]["seed"] == 3
    assert "could change the verdict" in (tmp_path / "report.html").read_text()

    shutil.rmtree(diverged_run)
    user_file = tmp_path / document.ASSETS_DIRECTORY / "user.tex"
    user_file.touch()
    report = jt.report(tmp_path)
    assert {*user_file.parent.iterdir()} == {*report.files, user_file} - {tmp_path / "curves.png"}
    assert "Verdict: helped" in report.path.read_text()


@pytest.mark.parametrize(
    ("scores", "state", "expected"),
    [
        (RAMP[:0], "running", "interrupted at 0 of"),
        (RAMP * np.nan, "done", "ended no episode"),
        (RAMP[:9], "diverged", "of which 6 diverged"),
    ],
)
def test_report_explains_runs_without_scores(tmp_path, scores, state, expected):
    write_arm(tmp_path / "scratch", scores, state=state, budget_steps=50_000)
    write_arm(tmp_path / "treatment", scores, state=state, budget_steps=50_000, init="a")
    assert expected in jt.report(tmp_path).path.read_text()


def test_report_command_supports_bucket_and_dopamine_curves(bucket, tmp_path, capsys):
    write_run(tmp_path / "run", RAMP)
    for path in (tmp_path / "run").iterdir():
        files.write_atomically(files.as_path(f"{bucket}/all/run/{path.name}"), path.read_bytes())
    synthetic.write_dopamine(tmp_path / "pong.json")
    assert cli.run(["report", f"{bucket}/all", "--dopamine", str(tmp_path), "--best", "1"]) == 0
    assert f"Report: {bucket}/all/report.html" in capsys.readouterr().out
    assert "Dopamine DQN, best 1 of 2" in files.as_path(f"{bucket}/all/report.html").read_text()


def test_report_command_applies_figure_options(tmp_path):
    for rate in (0.001, 0.002):
        write_arm(tmp_path / str(rate), RAMP, changes={"agent.learning_rate": rate})
    flags = ["--band", "sem", "--smoothing", "0.2", "--axis", "frames", "--measure", "best"]
    label = "agent.learning_rate=0.001::rate = 1e-3"
    assert cli.run(["report", str(tmp_path), *flags, "--label", label]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "shaded by one standard error" in page
    assert "trailing 20% of the budget" in page
    assert "Best score against agent.learning_rate" in page
    curves_image = (tmp_path / document.ASSETS_DIRECTORY / "curves.svg").read_text()
    assert {"Frames", "rate = 1e-3"} < set(re.findall("<!-- (.*) -->", curves_image))


@pytest.mark.parametrize(
    "flags", [["--label", "scratch"], ["--label", "x::y"], ["--measure", "x"], ["--band", "x"]]
)
def test_report_command_rejects_invalid_option_before_writing(tmp_path, capsys, flags):
    write_run(tmp_path / "run", RAMP)
    assert cli.run(["report", str(tmp_path), *flags]) == 2
    assert flags[0].strip("-") in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("name", ["report.html", "curves.png", "report_files/final.csv"])
def test_report_command_preserves_conflicting_user_file(tmp_path, capsys, name):
    write_run(tmp_path / "run", RAMP)
    files.write_atomically(tmp_path / name, "user content")
    assert cli.run(["report", str(tmp_path)]) == 2
    assert "is not from a report" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "user content"
