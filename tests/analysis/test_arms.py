import pandas as pd
import pytest

import jaxtransfer as jt
from jaxtransfer.analysis.arms import check_protocol


def make_runs(*protocols):
    columns = {"protocol": protocols, "run": range(len(protocols))}
    return pd.DataFrame(columns).assign(state="done", game="Klax")


def test_protocols_of_format_1_match_new_ones_but_do_not_bridge_two_screens():
    check_protocol(make_runs("env.transpose_images=false", ""))
    check_protocol(make_runs("env.screen=any", "env.screen=cropped"))
    with pytest.raises(jt.InputError, match=r"runs 1 and 2 .*env.screen=cropped \(first run\)"):
        check_protocol(make_runs("env.screen=any", "env.screen=cropped", ""))
