"""The user's modules, as the workers get them."""

import importlib

import pytest

from jaxtransfer import InputError
from jaxtransfer.cloud import user_modules
from jaxtransfer.storage import files


def write_files(directory, contents):
    for name, content in contents.items():
        files.write_atomically(directory / name, content)
    importlib.invalidate_caches()


def test_local_imports_are_copied_and_installed_ones_required(tmp_path):
    copied = {
        "lab_losses.py": "import json, lab_tools.scales\ndef f():\n    import lab_lazy, yaml",
        "lab_lazy.py": "try:\n    import lab_optional\nexcept ImportError:\n    import jaxtransfer",
        "lab_tools/__init__.py": "",
        "lab_tools/scales.py": "from . import data\nfrom pluggy import HookimplMarker",
        "lab_tools/data/weights.json": "[1]",
    }
    ignored = {"lab_unused.py": "", "lab_tools/.env": "", "lab_tools/__pycache__/a.pyc": ""}
    write_files(tmp_path, copied | ignored)
    modules = user_modules.collect_modules(["lab_losses"], tmp_path)
    assert modules.inputs == {f"modules/{name}": text.encode() for name, text in copied.items()}
    assert modules.requirements == ["PyYAML", "pluggy"]


def test_installed_module_adds_its_undeclared_imports(tmp_path):
    importlib.import_module("_pytest.hookspec")
    modules = user_modules.collect_modules(["_pytest.hookspec"], tmp_path)
    assert modules == ({}, ["pluggy", "pytest"])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"lab.py": "open(__file__[:-2] + 'csv')", "lab.csv": ""}, "FileNotFoundError.*lab.csv"),
        ({"lab.py": "__import__('lab_b')", "lab_b.py": ""}, "No module named 'lab_b'"),
        ({"lab/__init__.py": "", "lab/fast.so": ""}, "fast.so is compiled"),
        ({"lab/__init__.py": "", "lab/data.npy": "0" * 1001}, "lab is over"),
    ],
)
def test_module_that_cannot_be_copied_is_rejected(tmp_path, monkeypatch, contents, message):
    monkeypatch.setattr(user_modules, "_MAX_BYTES", 1000)
    write_files(tmp_path, contents)
    with pytest.raises(InputError, match=message):
        user_modules.collect_modules(["lab"], tmp_path)
