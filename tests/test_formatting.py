import re
import subprocess
import sys

from jaxtransfer import formatting


def test_render_table_formats_values_and_escapes_text():
    header = ["<b>{}", "a", "a", "b", "c"]
    markup = formatting.render_table(header, [["<i>&", 1234, 1234.5678, True, None]])
    assert re.findall(r">([^>]*)</th>", markup) == ["&lt;b&gt;{}", "a", "a", "b", "c"]
    assert re.findall(r">([^>]*)</td>", markup) == [
        "&lt;i&gt;&amp;",
        "1,234",
        "1,234.57",
        "yes",
        "",
    ]


def test_import_does_not_load_pandas():
    script = "import sys, jaxtransfer.formatting; assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
