"""Tests curve tables in the CSV dialects of other programs."""

import unicodedata

import pandas as pd
import pytest

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.reporting import headline
from tests.analysis.synthetic import RAMP, make_curve_table

NAME = "r\N{LATIN SMALL LETTER E WITH ACUTE}gl\N{LATIN SMALL LETTER E WITH ACUTE}"
NFD_NAME = unicodedata.normalize("NFD", NAME)


@pytest.fixture
def runs():
    baseline = [RAMP + offset for offset in (0.125, 1.5, 2.875)]
    return make_curve_table(**{"scratch": baseline, NAME: [scores + 10.25 for scores in baseline]})


def assert_expected_table(results):
    table = results.table()
    assert table.arm.tolist() == ["scratch", NAME]
    assert table.seeds.tolist() == [3, 3]
    assert table.area.tolist() == [27, 37.25]
    assert table.verdict.tolist() == ["", "helped"]


@pytest.mark.parametrize(
    ("delimiter", "decimal"), [(";", "."), (";", ","), ("\t", "."), ("\t", ",")]
)
def test_load_runs_detects_delimiter_and_decimal_mark(tmp_path, runs, delimiter, decimal):
    runs.to_csv(tmp_path / "curves.csv", sep=delimiter, decimal=decimal, index=False)
    assert_expected_table(jt.compare(jt.load_runs(tmp_path)))


@pytest.mark.parametrize("is_file", [True, False])
def test_labels_are_normalized(tmp_path, runs, is_file):
    runs.loc[(runs.arm == NAME) & (runs.seed == 1), "arm"] = NFD_NAME
    runs["arm"] = runs.arm.replace("scratch", "Scratch")
    if is_file:
        runs.assign(baseline="SCRATCH").to_csv(tmp_path / "curves.csv", index=False)
        runs = jt.load_runs(tmp_path)
    assert_expected_table(jt.compare(runs))


def test_baseline_argument_is_normalized(runs):
    assert_expected_table(jt.compare(runs, baseline="Scratch"))
    assert jt.compare(runs, baseline=NFD_NAME).table().gain.dropna().tolist() == [-10.25]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["10;7", "20;1,234"], "row 3: score='1,234' is ambiguous"),
        (["10;2.5", "20;1,234"], "row 3: score='1,234' is ambiguous"),
        (["10;1.234", "20;2,5"], "row 2: score='1.234' is ambiguous"),
        (["1.000;2", "2.000;3"], "row 2: steps='1.000' is ambiguous"),
        (["10;2,5", "20;1.234,5"], "row 3: score='1.234,5' must be a plain number"),
    ],
)
def test_load_runs_rejects_thousands_separators(tmp_path, rows, message):
    lines = ["game;arm;seed;steps;score", *(f"Pong;a;0;{row}" for row in rows)]
    (tmp_path / "curves.csv").write_text("\n".join(lines))
    with pytest.raises(jt.InputError, match=message):
        jt.load_runs(tmp_path)


@pytest.mark.parametrize(
    "preamble",
    ["Scores by game\n\n", "sep=;\r\n", "\ufeff# seed, steps\n# exported\n", "a;;;b;\n"],
)
def test_load_runs_skips_lines_above_header(tmp_path, runs, preamble):
    path = tmp_path / "curves.csv"
    path.write_text(preamble + runs.to_csv(sep=";", index=False), newline="")
    assert_expected_table(jt.compare(jt.load_runs(path)))


def test_error_counts_lines_above_header(tmp_path):
    (tmp_path / "curves.csv").write_text("Title\n\ngame,arm,seed,steps,score\nPong,a,0,1,high")
    with pytest.raises(jt.InputError, match="row 4: score='high'"):
        jt.load_runs(tmp_path)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("25000,\N{MINUS SIGN}1234.5", -1234.5),
        ('"25,000","-1,234.5"', -1234.5),
        ("25\N{NO-BREAK SPACE}000,1\N{NARROW NO-BREAK SPACE}234.5", 1234.5),
        ("25000,\N{FULLWIDTH DIGIT SEVEN}", 7),
        ("25000,n/a", float("nan")),
    ],
)
def test_load_runs_reads_formatted_numbers(tmp_path, cells, expected):
    (tmp_path / "curves.csv").write_text(f"game,arm,seed,steps,score\nPong,a,0,{cells}")
    row = jt.load_runs(tmp_path).iloc[0]
    assert [row.steps, row.score] == pytest.approx([25_000, expected], nan_ok=True)


def test_full_width_names_match_game_and_scratch(runs):
    runs.loc[0, "game"] = "\N{FULLWIDTH LATIN CAPITAL LETTER P}ong"
    runs.loc[1, "arm"] = "\N{FULLWIDTH LATIN SMALL LETTER S}cratch"
    assert_expected_table(jt.compare(runs))


def test_load_runs_accepts_evaluations_with_empty_scores(tmp_path):
    (tmp_path / "curves.csv").write_text(
        "game,arm,seed,steps,score,evaluation\nPong,a,0,0,,0\nPong,a,0,500,,50\n"
    )
    row = jt.compare(jt.load_runs(tmp_path)).table().iloc[0]
    assert (row.curve, row.area, row.final) == ("evaluation", 25.5, 50)


def test_report_explains_missing_baseline(tmp_path, runs, capsys):
    runs.replace("scratch", "control").to_csv(tmp_path / "curves.csv", index=False)
    assert cli.run(["report", str(tmp_path)]) == 0
    expected = f"No verdict on 2 arms (control on Pong; {NAME} on Pong): no baseline was found."
    assert expected in capsys.readouterr().out


def test_headline_explains_excluded_baseline(runs):
    states = pd.Series("done", runs.index).where(runs.arm == NAME, "diverged")
    assert headline.format_headline(jt.compare(runs.assign(state=states)))[-1] == (
        f"No verdict on 1 arm ({NAME} on Pong): every run of the baseline 'scratch' is excluded."
    )


def test_load_runs_reads_spreadsheet_export(tmp_path):
    text = (
        "\ufeffGame, Arm ,seed,steps,score,note\r\nPong,NA,0,20, 4,x\r\nPong,NA,0,10,,\r\n,,,,,\r\n"
    )
    (tmp_path / "exported.csv").write_bytes(text.encode())
    row = jt.compare(jt.load_runs(tmp_path / "exported.csv")).table().iloc[0]
    assert (row.arm, row.budget_steps, row.final) == ("NA", 20, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a UTF-8 CSV file"),
        ("game,arm,seed,steps,score".encode("utf-16"), "not a UTF-8 CSV file"),
        (b"game|arm|seed|steps|score\nPong|a|0|1|2", "lacks the column 'game'"),
        (b"game,arm,seed,steps,score\n", "has no rows"),
        (b'game,arm,seed,steps,score\nPong,a,0,1,"2,5"', "row 2: score='2,5'"),
        (b'game,arm,seed,steps,score\nPong,a,0,1,"2,500"', "row 2: score='2,500'"),
        (b"game,arm,seed,steps,score\nPong,a,0,1,inf", "row 2: score='inf'"),
        (b"game,arm,seed,steps,score\nPong,a,,1,2", "without its seed"),
        (b"game,arm,seed,steps,score\n,a,0,1,2", "without its game"),
        (b"game,arm,seed,steps,score\nPong,a,0,1,2,9", "Expected 5 fields in line 2"),
        (b"game,arm,seed,steps,score,Score\nPong,a,0,1,2,9", "column 'score' twice"),
        (b"game,arm,seed,steps,score\nPong,a,0,1,2\nPong,a,0,1,3", "two rows with steps=1"),
    ],
)
def test_load_runs_rejects_invalid_table(tmp_path, content, message):
    (tmp_path / "curves.csv").write_bytes(content)
    with pytest.raises(jt.InputError, match=message):
        jt.compare(jt.load_runs(tmp_path))
