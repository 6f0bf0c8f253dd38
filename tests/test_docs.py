import re
import shlex
import tomllib
from pathlib import Path

import matplotlib
import pytest
import typer

from benchmarks import transfer_figures
from jaxtransfer import cli
from jaxtransfer.cli.commands import app
from jaxtransfer.config import presets, tables
from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.config.network import load_torsos
from jaxtransfer.experiments.grid import read_study

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
EXAMPLE = r"(?m)^    jaxtransfer (.*)"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "last_name"), [("python", "optimal"), ("surgery", "predictions"), ("reports", "axes")]
)
def test_python_examples_run(page, last_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    names = {"__name__": __name__}
    exec("\n".join(read_code_blocks(f"docs/{page}.md", "python")), names)
    assert last_name in names


@pytest.mark.slow
def test_readme_runs_at_a_small_size(tmp_path, monkeypatch):
    """Its Python names the runs that its commands have made, so it must find them finished."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    load_preset = presets.load_preset
    small = {"env.max_episode_steps": 50, "replay.warmup_steps": 200, "probe.states": 100}
    monkeypatch.setattr(
        presets,
        "load_preset",
        lambda *args, **kwargs: tables.apply_overrides(load_preset(*args, **kwargs), small),
    )
    text = re.sub(r"(steps[ =])[\d_]+", r"\g<1>400", (ROOT / "README.md").read_text())
    for example in re.findall(EXAMPLE, text):
        assert cli.run(shlex.split(example)) == 0
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    assert names["run"].status.resumed_from >= 400
    assert names["result"].comparison.seeds == 3


def test_example_files_are_valid():
    [study] = read_code_blocks("docs/studies.md", "toml")
    [launch] = read_code_blocks("docs/cloud.md", "toml")
    assert len(read_study(tomllib.loads(study)).spec.variants) == 4
    assert LaunchConfig.parse(tomllib.loads(launch)).hosts == 1


def test_every_command_is_described_and_every_example_parses():
    commands = typer.main.get_command(app).commands
    page = (ROOT / "docs/commands.md").read_text()
    assert [name for name, c in commands.items() if not (c.hidden or f"| `{name}" in page)] == []
    text = "".join(page.read_text() for page in PAGES)
    examples = re.findall(EXAMPLE, text)
    assert len(examples) > 10
    for name, *arguments in (shlex.split(example, comments=True) for example in examples):
        commands[name].make_context(name, arguments)


def test_every_preset_and_torso_is_described():
    page = (ROOT / "docs/presets.md").read_text()
    assert [
        name for name in [*presets.list_presets(), *load_torsos()] if f"`{name}`" not in page
    ] == []


def test_results_page_matches_the_committed_curves():
    page = (ROOT / "docs/results.md").read_text()
    tables = list(transfer_figures.build_markdown_tables())
    assert tables
    assert [table for table in tables if table not in page] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in list_anchors(target), (page.name, path, anchor)
