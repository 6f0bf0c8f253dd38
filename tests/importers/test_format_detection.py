import contextlib
import pickle
import re
import sys
import zipfile

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.importers import base
from jaxtransfer.storage.damage import TRUNCATED
from tests.importers.reference import make_flax_params, make_state_dict
from tests.importers.serializers import (
    CLEANRL_LAYERS,
    SB3_DQN_LAYERS,
    serialize_cleanrl_jax,
    serialize_dopamine,
    serialize_sb3,
    serialize_zip,
)

PARAMS = make_flax_params()
DOPAMINE_CONTENT = serialize_dopamine(PARAMS)

CONTENT_BY_ERROR_MESSAGE = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html></html>",
    "XML": b"<?xml version='1.0'?><Error><Code>NoSuchKey</Code></Error>",
    "newer format (Stable-Baselines3 3)": serialize_sb3(b"", version="3.0.0a1"),
    "newer format (pickle protocol 9)": b"\x80\x09" + DOPAMINE_CONTENT[2:],
    "unknown format. Pass a Stable-Baselines3 .zip": serialize_zip({"notes.txt": "Not an agent."}),
    "unknown format": pickle.dumps({"rewards": list(range(20))}),
    "pass tf_ckpt-N": pickle.dumps({"training_steps": 5, "state": None}),
    "layer LayerNorm_0": serialize_dopamine(PARAMS | {"LayerNorm_0": {}}),
    "ranks [2] do not match Dopamine's": serialize_dopamine({"Dense_0": PARAMS["Dense_1"]}),
    "kernels have ranks [4]": serialize_cleanrl_jax({"Conv_0": PARAMS["Conv_0"]}),
    "bias shape (5,), expected (6,)": serialize_dopamine(
        PARAMS | {"Dense_1": PARAMS["Dense_1"] | {"bias": np.zeros(5)}}
    ),
    "dtype=int32": serialize_dopamine(
        PARAMS | {"Dense_1": PARAMS["Dense_1"] | {"bias": np.zeros(6, np.int32)}}
    ),
}

ZIP_FORMATS = ["cleanrl_torch", "sb3"]
ALL_FORMATS = ["dopamine", "cleanrl_jax", *ZIP_FORMATS]


@pytest.fixture
def valid_content(request):
    """Returns a valid checkpoint in the format `request.param`."""
    if request.param == "dopamine":
        return DOPAMINE_CONTENT
    if request.param == "cleanrl_jax":
        args = {"env_id": "PongNoFrameskip-v4", "n_atoms": 11, "v_min": -1, "v_max": 1}
        return serialize_cleanrl_jax(make_flax_params(6 * 11, "valid"), **args)
    serialize_torch = request.getfixturevalue("serialize_torch")
    if request.param == "cleanrl_torch":
        return serialize_torch(make_state_dict(CLEANRL_LAYERS))
    return serialize_sb3(serialize_torch(make_state_dict(SB3_DQN_LAYERS)))


@pytest.mark.parametrize("message", CONTENT_BY_ERROR_MESSAGE)
def test_import_diagnoses_unsupported_file(import_bytes, message):
    with pytest.raises(jt.InputError, match=re.escape(message)):
        import_bytes(CONTENT_BY_ERROR_MESSAGE[message])


@pytest.mark.parametrize("valid_content", ALL_FORMATS, indirect=True)
def test_import_detects_truncation_at_any_offset(import_bytes, valid_content):
    for size in [0, 1, 20, *np.linspace(100, len(valid_content) - 1, 20).astype(int)]:
        with pytest.raises(jt.InputError, match=re.escape(TRUNCATED)):
            import_bytes(valid_content[:size])


@pytest.mark.parametrize("valid_content", ALL_FORMATS, indirect=True)
def test_import_raises_only_input_error_on_bit_flips(import_bytes, valid_content):
    rng = np.random.default_rng(0)
    offsets = [*rng.integers(150, size=40), *rng.integers(-150, 0, size=40)]
    success_count = 0
    for offset in offsets:
        content = bytearray(valid_content)
        content[offset] ^= 1 << rng.integers(8)
        with contextlib.suppress(jt.InputError):
            assert import_bytes(bytes(content)).game == "Pong"
            success_count += 1
    assert 0 < success_count < len(offsets)


@pytest.mark.parametrize("valid_content", ZIP_FORMATS, indirect=True)
def test_import_verifies_zip_checksums(import_bytes, valid_content):
    bias = make_state_dict(CLEANRL_LAYERS)["network.0.bias"]
    content = bytearray(valid_content)
    content[content.index(bias.tobytes())] ^= 1
    with pytest.raises(jt.InputError, match=re.escape(TRUNCATED)):
        import_bytes(bytes(content))


def test_import_names_extra_when_reader_is_missing(import_bytes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(jt.InputError, match=r"requires torch.*the extra `import`"):
        import_bytes(serialize_sb3(b""))
    (tmp_path / "tf_ckpt-1.index").write_bytes(bytes(100))
    with pytest.raises(jt.InputError, match=r"tf_ckpt-1\.data-00000-of-00001 does not exist"):
        jt.import_model(tmp_path / "tf_ckpt-1", "Pong")
    (tmp_path / "tf_ckpt-1.data-00000-of-00001").write_bytes(bytes(100))
    with pytest.raises(jt.InputError, match=r"requires tensorflow.*the extra `import`"):
        jt.import_model(tmp_path / "tf_ckpt-1", "Pong")


def test_import_limits_file_size_and_decompressed_size(import_bytes, monkeypatch):
    monkeypatch.setattr(base, "MAX_BYTES", 1000)
    compressed_content = serialize_zip({"policy.pth": bytes(1001)}, zipfile.ZIP_DEFLATED)
    assert len(compressed_content) < 1000
    for content in (DOPAMINE_CONTENT, compressed_content):
        with pytest.raises(jt.InputError, match="exceed the size limit"):
            import_bytes(content)
