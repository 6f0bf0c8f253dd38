import numpy as np

import jaxtransfer as jt
from jaxtransfer.selection import Candidate, Distances


def test_plot_distances_thickens_nearest_source(ax):
    near = (Candidate(r"<b>&_%$\x$", "A", 0.8, 0.2), Candidate("_b", "B", 0.2, 0.4))
    distant = tuple(Candidate(str(index), "C", 1, 1) for index in range(5))
    jt.plot_distances(Distances("Pong", near + distant), 0.5, ax=ax)
    segments = [line.get_xydata() for line in ax.lines if line.get_linewidth() > 3]
    np.testing.assert_allclose(segments, [[[0, 0.2], [0.25, 0.35]], [[0.25, 0.35], [1, 0.2]]])
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[0.5, 0.3]])
    assert [text.get_text() for text in ax.get_legend().texts][1:] == ["_b", "other sources"]
