"""Adds the resources that are still billed to every result and every error of a launch."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxtransfer.cloud.gcloud import GcloudError
from jaxtransfer.cloud.launch_record import LaunchRecord
from jaxtransfer.errors import InputError, Interrupted, RunError
from jaxtransfer.storage import files

type Summary = dict[str, Any]


class _Billing(NamedTuple):
    machines: list[dict[str, Any]]
    message: str


@contextlib.contextmanager
def track_billing(record: LaunchRecord) -> Iterator[Summary]:
    """Queries what is still billed when the block exits, and deletes `record` if nothing is.

    If the block raises, the billing message is appended to the exception.

    Yields:
        An empty summary for the block to fill. It gets the keys `billed` and `billing` at the exit.
    """
    summary: Summary = {}
    try:
        yield summary
    except KeyboardInterrupt:
        message = f"Interrupted. Repeat the command to resume.\n{_finalize_record(record).message}"
        raise Interrupted(message.strip()) from None
    except (InputError, RunError, OSError) as error:
        error_type = InputError if isinstance(error, InputError) else RunError
        raise error_type(f"{error}\n{_finalize_record(record).message}".strip()) from None
    except Exception as error:
        error.add_note(_finalize_record(record).message)
        raise
    billing = _finalize_record(record)
    summary["billed"] = billing.machines
    summary["billing"] = billing.message


def _finalize_record(record: LaunchRecord) -> _Billing:
    billing = _query_billing(record)
    if not billing.machines and not files.is_locked(record.directory):
        record.delete_files()
    return billing


def _query_billing(record: LaunchRecord) -> _Billing:
    machine = record.machine
    if machine is None:
        return _Billing([], "")
    fields = machine.config.model_dump(include={"name", "project", "zone", "accelerator"})
    hint = f"To delete it: jaxtransfer launch {shlex.quote(str(record.launch_path))} --delete"
    try:
        listing = machine.list_resources()
        resources = listing.owned
        detail = machine.get_status(resources).detail
    except (GcloudError, InputError, KeyboardInterrupt):
        message = f"The status query failed, so this may still be billed: {machine}. {hint}"
        return _Billing([fields | {"state": "unknown", "resources": [], "deadline": None}], message)
    if not resources:
        return _Billing([], "No machine of this launch is billed.")
    deadline = listing.deadline and str(listing.deadline)
    limit = f"Its deadline is {deadline}." if deadline else "It has no deadline."
    message = f"Still billed, or billed once it starts: {machine}, {detail}. {limit} {hint}"
    fields |= {"state": detail, "resources": list(resources), "deadline": deadline}
    return _Billing([fields], message)
