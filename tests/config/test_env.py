import pytest

import jaxtransfer as jt
from jaxtransfer.models.metadata import ModelMetadata
from tests import support


@pytest.mark.parametrize(
    ("game", "expected"),
    [("AirRaid", ("any", True)), ("gym:CartPole-v1", ("whole", False)), ("Pong", ("whole", True))],
)
def test_only_released_files_get_the_legacy_protocol(game, expected):
    config = jt.preset(game="CartPole")
    run_table = config.to_dict() | {"game": game}
    model_table = ModelMetadata.from_config(config).to_dict() | {"game": game}
    protocol = ModelMetadata.parse(model_table).protocol
    assert (protocol.screen, protocol.transpose_images) == ("whole", True)

    for section in (run_table["env"], model_table["protocol"]):
        del section["screen"], section["transpose_images"]
    released_config = jt.Config.parse(run_table | {"pinned": []})
    for protocol in (released_config.env, ModelMetadata.parse(model_table).protocol):
        assert (protocol.screen, protocol.transpose_images) == expected


def test_train_refuses_a_cropped_screen_by_default_and_a_model_records_it(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxtransfer.envs.envpool_env.get_installed_screen", lambda: "cropped")
    with pytest.raises(jt.InputError, match=r"set env\.screen=cropped"):
        jt.train(jt.preset(game="AirRaid"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    config = jt.preset("fast", {"env.screen": "cropped"}, game="AirRaid")
    assert ModelMetadata.from_config(config).to_dict()["protocol"]["screen"] == "cropped"


def test_train_refuses_a_frame_stack_that_replay_cannot_rebuild(tmp_path):
    config = support.make_tiny_config("dqn", changes={"env.stack_padding": "zeros"})
    with pytest.raises(jt.InputError, match="stack_padding=zeros applies only to evaluation"):
        jt.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
