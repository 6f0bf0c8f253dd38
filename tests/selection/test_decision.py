import json

import pydantic
import pytest

from jaxtransfer.selection.decision import (
    MIN_R2_GAIN,
    MIN_REWARD_COUNT,
    AutoDecision,
    ProbeResult,
)

HIGH_GAIN = ProbeResult("b", "Gopher", r2=0.2 + 2 * MIN_R2_GAIN, random_r2=0.2)
LOW_GAIN = ProbeResult("a", "Gopher", r2=0.2 + 0.5 * MIN_R2_GAIN, random_r2=0.2)
SAME_GAME = ProbeResult("pong", "Pong", r2=0.0, random_r2=0.2)


@pytest.mark.parametrize(
    ("results", "reward_count", "source", "reason"),
    [
        ((LOW_GAIN, HIGH_GAIN), MIN_REWARD_COUNT, "b", "R² is 0.30, against 0.20 with random"),
        ((LOW_GAIN,), MIN_REWARD_COUNT, None, "no source's linear probe R²"),
        ((LOW_GAIN, HIGH_GAIN), MIN_REWARD_COUNT - 1, None, "gave 19 nonzero rewards"),
        ((HIGH_GAIN, SAME_GAME), 0, "pong", "has trained on this game"),
        ((ProbeResult("c", "Boxing", 0.9, 0.89), HIGH_GAIN), 99, "b", "selects b"),
        ((ProbeResult("c", "Boxing", HIGH_GAIN.r2, 0.2), HIGH_GAIN), 99, "b", "selects b"),
    ],
)
def test_decision_selects_source_independently_of_order(results, reward_count, source, reason):
    for ordered_results in (results, results[::-1]):
        decision = AutoDecision("Pong", ordered_results, reward_count, target_steps=4000)
        assert decision.source == source
        assert reason in decision.reason


def test_decision_serializes_with_stored_keys():
    decision = AutoDecision("Pong", (ProbeResult("a", "Gopher", 0.5, 0.25),), 30, 4000)
    stored = {
        "game": "Pong",
        "prospects": [
            {"name": "a", "game": "Gopher", "foresight": 0.5, "untrained": 0.25, "trained": True}
        ],
        "rewards": 30,
        "target_steps": 4000,
    }
    adapter = pydantic.TypeAdapter(AutoDecision)
    assert adapter.dump_python(decision, mode="json") == stored
    assert adapter.validate_python(stored) == decision
    summary = json.loads(json.dumps(decision.summary()))
    assert summary == stored | {"source": "a", "reason": decision.reason}


def test_decision_html_escapes_source_names():
    html = AutoDecision("Pong", (ProbeResult("<b>", "Pong", 1, 0),), 0, 0)._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html
