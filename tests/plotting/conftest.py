import io

import pytest
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    """Yields axes, then renders them: a name that is parsed as mathtext fails only on rendering."""
    axes = Figure().add_subplot()
    yield axes
    axes.figure.savefig(io.BytesIO(), dpi=30)
