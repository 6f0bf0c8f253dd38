import importlib
import io
import os

import numpy as np
import pytest

import jaxtransfer as jt
from jaxtransfer.initialization.state_sampling import sample_target_states


@pytest.fixture(scope="session")
def pong_states():
    return sample_target_states(jt.preset("dqn", game="Pong"), 200)[49::50]


@pytest.fixture
def import_bytes(tmp_path):
    """Returns a function that writes `content` to a file and imports it."""

    def import_bytes(content, game="Pong", overrides=None):
        path = tmp_path / "agent"
        path.write_bytes(content)
        return jt.import_model(path, game, overrides)

    return import_bytes


@pytest.fixture(scope="session")
def torch():
    """Imports PyTorch. If it is missing, fails under `make test` and skips otherwise."""
    if os.environ.get("JAXTRANSFER_REQUIRE_TORCH"):
        return importlib.import_module("torch")
    return pytest.importorskip("torch")


@pytest.fixture
def serialize_torch(torch):
    """Returns a function that converts the arrays in a dictionary and calls `torch.save`."""

    def convert_arrays(value):
        if isinstance(value, dict):
            return {key: convert_arrays(item) for key, item in value.items()}
        return torch.as_tensor(value) if isinstance(value, np.ndarray) else value

    def serialize_torch(payload):
        buffer = io.BytesIO()
        torch.save(convert_arrays(payload), buffer)
        return buffer.getvalue()

    return serialize_torch
