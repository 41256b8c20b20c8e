"""Files through which `blepos history forget` asks the service to delete tags.

A request stays beside the configuration file until the service has handled it, so one that is made
while the service is stopped is handled at its next start.
"""

import secrets
import time
from glob import escape
from pathlib import Path

import msgspec

from blepos.errors import InputError
from blepos.storage.files import rewrite_atomically
from blepos.storage.locks import is_service_running

_POLL_INTERVAL_S, _REPLY_TIMEOUT_S = 0.1, 600.0


class DeletionRequest(msgspec.Struct):
    names_by_id: dict[str, str]
    expects_reply: bool


class DeletionReply(msgspec.Struct):
    messages: list[str] = []
    error: str | None = None


def write_request(config_path: Path, request: DeletionRequest) -> Path:
    """Store `request` for the service of `config_path`, and return its path."""
    path = config_path.with_name(f".{config_path.name}.{secrets.token_hex(8)}.forget")
    with rewrite_atomically(path) as file:
        file.write(msgspec.json.encode(request))
    return path


def request_deletion(config_path: Path, names_by_id: dict[str, str]) -> list[str]:
    """Have the running service delete the tags in `names_by_id`, and return its messages."""
    reply_path = _get_reply_path(write_request(config_path, DeletionRequest(names_by_id, True)))
    deadline_s = time.monotonic() + _REPLY_TIMEOUT_S
    while not reply_path.exists():
        if time.monotonic() > deadline_s or not is_service_running(config_path):
            raise OSError(f"{config_path}: the service did not reply; restart it to finish this")
        time.sleep(_POLL_INTERVAL_S)
    reply = msgspec.json.decode(reply_path.read_bytes(), type=DeletionReply)
    reply_path.unlink()
    if reply.error:
        raise InputError(reply.error)
    return reply.messages


def read_requests(config_path: Path) -> dict[Path, DeletionRequest]:
    """Return the pending requests to the service of `config_path`. Invalid ones are deleted."""
    requests = {}
    for path in config_path.parent.glob(f".{escape(config_path.name)}.*.forget"):
        try:
            requests[path] = msgspec.json.decode(path.read_bytes(), type=DeletionRequest)
        except ValueError:
            path.unlink()
    return requests


def complete_request(path: Path, request: DeletionRequest, reply: DeletionReply) -> None:
    """Delete the `request` at `path`, and send `reply` if it expects one."""
    path.unlink()
    if request.expects_reply:
        with rewrite_atomically(_get_reply_path(path)) as file:
            file.write(msgspec.json.encode(reply))


def _get_reply_path(request_path: Path) -> Path:
    return request_path.with_suffix(".reply")
