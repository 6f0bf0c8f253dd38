import pandas as pd

from jaxtransfer.reporting import tables

CELLS = pd.DataFrame(
    {
        "Game": ["Pong", "Pong", "[x--y"],
        "<i>_": ["<b>&_%$^$", "helped", "\N{MINUS SIGN}1"],
        "Verdict": ["helped", "inconclusive", "hurt"],
    }
)


def test_render_html_escapes_text_and_highlights_only_verdicts():
    assert tables.render_html(CELLS).replace("\n", "") == (
        "<table><thead><tr><th>Game</th><th>&lt;i&gt;_</th><th>Verdict</th></tr></thead><tbody>"
        '<tr><td>Pong</td><td>&lt;b&gt;&amp;_%$^$</td><td><span class="helped">helped</span></td>'
        "</tr><tr><td></td><td>helped</td><td>inconclusive</td></tr>"
        '<tr><td>[x--y</td><td>\N{MINUS SIGN}1</td><td><span class="hurt">hurt</span></td></tr>'
        "</tbody></table>"
    )


def test_render_latex_escapes_text_and_separates_row_groups():
    assert tables.render_latex(CELLS, "a\nb", text_column_count=2).splitlines() == [
        "% a b. Requires booktabs.",
        r"\begin{tabular}{llr}",
        r"\toprule",
        r"Game & \textless{}i\textgreater{}\_ & Verdict \\",
        r"\midrule",
        r"Pong & \textless{}b\textgreater{}\&\_\%\$\textasciicircum{}\$ & helped \\",
        r" & helped & inconclusive \\",
        r"\addlinespace {[}x-{}-y & $-$1 & hurt \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_renderers_ignore_global_styler_options():
    cells = pd.DataFrame({"Run": [f"<{index}" for index in range(99)]})
    with pd.option_context("styler.render.max_elements", 10, "styler.format.escape", "html"):
        markup = tables.render_html(cells)
        latex = tables.render_latex(cells, "Runs", text_column_count=1)
    assert markup.count("<td>&lt;") == 99
    assert latex.count(r"\textless{}") == 99
    assert r"\begin{longtable}{l}" in latex
