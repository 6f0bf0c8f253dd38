"""Pickles objects for another process of the same command, the user's own code included."""

import contextlib
import sys

import cloudpickle

from jaxtransfer.config.code_digest import is_user_module


def serialize_by_value(value: object) -> bytes:
    """Pickles `value`, with the code of the user's modules in place of their names.

    So the receiver needs none of their files, and an edit to one does not reach a later worker.
    """
    registered_names = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if is_user_module(module) and module.__name__ == name and name not in registered_names:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)
