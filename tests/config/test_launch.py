import pytest

from jaxtransfer.config.launch import LaunchConfig
from jaxtransfer.errors import InputError

LAUNCH_TOML = """\
name = "pong"
project = "my-project"
zone = "us-east5-b"
accelerator = "v5e-8"
out = "gs://my-bucket/pong"

[train]
game = "Pong"
"""


@pytest.fixture
def parse_launch(tmp_path):
    def parse_launch(text, encoding="utf-8"):
        (tmp_path / "launch.toml").write_bytes(text.encode(encoding))
        return LaunchConfig.from_file(tmp_path / "launch.toml")

    return parse_launch


@pytest.mark.parametrize(
    ("accelerator", "chips", "hosts", "topology", "queued"),
    [  # From Google's tables of each generation's configurations.
        ("v4-8", 4, 1, None, True),
        ("v4-32", 16, 4, "2x2x4", True),
        ("v5e-8", 8, 1, "2x4", True),
        ("v5litepod-16", 16, 4, "4x4", True),
        ("v5p-16", 8, 2, "2x2x2", False),
        ("v5p-64", 32, 8, "2x4x4", False),
        ("v5p-512", 256, 64, "4x8x8", False),
        ("v6e-1", 1, 1, "1x1", False),
        ("v6e-128", 128, 32, "8x16", False),
        ("TPU7x-128", 64, 16, "4x4x4", False),
    ],
)
def test_accelerator_determines_slice_shape(
    parse_launch, accelerator, chips, hosts, topology, queued
):
    config = parse_launch(LAUNCH_TOML.replace("v5e-8", accelerator))
    assert (config.chips, config.hosts, config.is_queued) == (chips, hosts, queued)
    assert topology in (config.topology, None)


def test_from_file_normalizes_encoding_whitespace_and_numbers(parse_launch):
    expected = parse_launch(LAUNCH_TOML)
    assert parse_launch(LAUNCH_TOML.replace("\n", "\r\n"), "utf-8-sig") == expected
    assert parse_launch(LAUNCH_TOML.replace("/pong", "/pong/").replace('-b"', '-b "')) == expected
    assert parse_launch(f'max_restarts = 2e1\nspot = "no"\n{LAUNCH_TOML}') == expected
    with pytest.raises(InputError, match="Save it as UTF-8"):
        parse_launch(LAUNCH_TOML, "utf-16")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (LAUNCH_TOML, "", "contains no settings"),
        ("accelerator", "acclerator", "Did you mean 'accelerator'"),
        ('name = "pong"', "", "name is required"),
        ('"pong"', '"--Pong; ls"', "lowercase letters"),
        ("my-project", "My Project", "project ID"),
        ("us-east5-b", "us-east5", "such as us-east5-b"),
        ("v5e-8", "a100", "must start with v4-"),
        ("v5e-8", "v4-4", "one of 8, 16, 32"),
        ("gs://my-bucket/pong", "runs/pong", "gs://BUCKET/DIRECTORY"),
        ("gs://my-bucket/pong", "gs://my-bucket", "gs://BUCKET/DIRECTORY"),
        ("/pong", "/pong*", "without any of"),
        ("[train]", 'api = "compute"\n[train]', 'does not support accelerator="v5litepod-8"'),
        ("[train]", "max_hours = 0\n[train]", "max_hours=0 must be greater than or equal to 0.5"),
        ("[train]", "max_hours = inf\n[train]", "max_hours=inf must be"),
        ("[train]", "max_hours = true\n[train]", "max_hours=True must be a number"),
        ("[train]", 'max_hours = "none"\n[train]', "max_hours=None must be"),
        ("[train]", 'study = "a"\n[train]', "needs one job"),
        ('[train]\ngame = "Pong"', "", "needs one job"),
        ("[train]", "[train]\nspot = true", "Move it above"),
        ("[train]", 'create_flags = ["--network", "a"]\n[train]', "--network=NAME"),
    ],
)
def test_from_file_explains_invalid_input(parse_launch, old, new, message):
    with pytest.raises(InputError, match=message):
        parse_launch(LAUNCH_TOML.replace(old, new))
