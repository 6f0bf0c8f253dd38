import numpy as np

from jaxtransfer.plotting import networks


def test_draw_origins_distinguishes_distilled_from_copied_units(ax):
    units = [networks.UnitOrigin(0, 5), networks.UnitOrigin(0)]
    networks.draw_origins([networks.LayerOrigins("conv_0", units, "")], ["Pong"], "", ax)
    assert [text.get_text() for text in ax.get_legend().texts] == ["Pong", "distilled from Pong"]
    assert len(np.unique(ax.collections[0].get_array()[0], axis=0)) == 2
