import io
import zipfile

import pytest

import jaxtransfer as jt
from tests.importers.reference import assert_outputs_close, make_state_dict
from tests.importers.serializers import (
    CLEANRL_LAYERS,
    CreateFileOnUnpickle,
    serialize_sb3,
    serialize_zip,
)


def test_torch_import_matches_torch_forward_pass(import_bytes, torch, serialize_torch, pong_states):
    nn = torch.nn
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(4, 3, 8, stride=4), nn.ReLU()),
        *(nn.Conv2d(3, 5, 4, stride=2), nn.ReLU()),
        *(nn.Conv2d(5, 4, 3, stride=1), nn.ReLU()),
        nn.Flatten(),
        *(nn.Linear(4 * 7 * 7, 16), nn.ReLU()),
        nn.Linear(16, 6),
    )
    for weight in (param for param in network.parameters() if param.ndim > 1):
        nn.init.kaiming_normal_(weight)
    expected = network(torch.as_tensor(pong_states) / 255).detach().numpy()
    model = import_bytes(serialize_torch(network.state_dict(prefix="network.")))
    assert_outputs_close(model.q_values(pong_states), expected)


def test_torch_import_executes_no_stored_code(import_bytes, torch, serialize_torch, tmp_path):
    marker_path = tmp_path / "executed"
    payload = make_state_dict(CLEANRL_LAYERS) | {"args": CreateFileOnUnpickle(marker_path)}
    torch_content = serialize_torch(payload)
    for content in (torch_content, serialize_sb3(torch_content)):
        with pytest.raises(jt.InputError, match="without executing stored code"):
            import_bytes(content)
    assert not marker_path.exists()

    # Positive control: `torch.load` executes the payload if `weights_only` is false.
    torch.load(io.BytesIO(torch_content), weights_only=False)["args"].close()
    assert marker_path.exists()


def test_torch_import_rejects_newer_format(import_bytes, serialize_torch):
    archive = zipfile.ZipFile(io.BytesIO(serialize_torch(make_state_dict(CLEANRL_LAYERS))))
    members = {
        name: b"99\n" if name.endswith("/version") else archive.read(name)
        for name in archive.namelist()
    }
    with pytest.raises(jt.InputError, match="Upgrade PyTorch"):
        import_bytes(serialize_zip(members))
