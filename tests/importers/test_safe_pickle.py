import pickle

from tests.importers.reference import make_flax_params
from tests.importers.serializers import CreateFileOnUnpickle, serialize_dopamine


def test_pickle_import_executes_no_stored_code(import_bytes, tmp_path):
    marker_path = tmp_path / "executed"
    payload = CreateFileOnUnpickle(marker_path)
    content = serialize_dopamine(make_flax_params(), optimizer_state=payload)
    assert import_bytes(content).card.steps == 250
    assert not marker_path.exists()

    # Positive control: the standard unpickler executes the payload.
    pickle.loads(content)["optimizer_state"].close()
    assert marker_path.exists()
