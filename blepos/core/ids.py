"""Canonical forms of anchor ids and BLE addresses.

Tag ids have other forms too, so external text must go through `identity.normalize_identity`.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache, lru_cache
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor

lazy import aiooui

MAX_ID_CHARACTERS = 200

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_HEX = re.compile(r"[0-9a-f]+")
_ADDRESS_OR_EUI = re.compile(r"[0-9a-f]{12,16}")
_ADDRESS_TYPE_COUNT = 4


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so it cannot break a row or control a terminal."""
    return text if text.isprintable() else _CONTROL_CHARACTER.sub(lambda c: ascii(c[0])[1:-1], text)


def find_equivalent_name(names: Iterable[str], name: str | None) -> str | None:
    """Return the item of `names` that matches `name`, as `living_room` matches `Living Room`."""

    def simplify(text: str) -> str:
        return re.sub(r"[\W_]+", "", normalize_name(text).casefold()) or text

    return next((item for item in names if name and simplify(item) == simplify(name)), None)


def normalize_name(text: str) -> str:
    """Return `text` stripped, escaped and in NFC form; macOS writes `é` as two code points."""
    return escape_control_characters(unicodedata.normalize("NFC", text.strip()))


@lru_cache(maxsize=4096)
def normalize_anchor_id(anchor: str) -> str:
    """Return the key of `anchor`, which ignores case, colons and a hex id's leading zeros."""
    key = normalize_name(anchor).lower().replace(":", "")
    return (key.lstrip("0") or "0") if _HEX.fullmatch(key) else key


def slugify_node_name(name: str) -> str:
    """Return the key of `name` in an ESPresense topic: `Kid's Room` becomes `kid_s_room`."""
    return normalize_anchor_id(re.sub(r"[^a-z0-9]+", "_", normalize_name(name).lower()).strip("_"))


def normalize_tag_id(tag: str) -> str:
    """Return `tag` in canonical form.

    A BLE address becomes 12 lower-case hex digits without its type, and an EUI 16. Other ids are
    only stripped.
    """
    digits = re.sub("[:-]", "", tag.strip().lower())
    if not _ADDRESS_OR_EUI.fullmatch(digits):
        return tag.strip()
    return digits[-12:] if int(digits, 16) >> 48 < _ADDRESS_TYPE_COUNT else digits.zfill(16)


def is_address(id: str) -> bool:
    return len(id) == 12 and bool(_HEX.fullmatch(id))


@lru_cache(maxsize=4096)
def may_rotate(id: str) -> bool:
    """Return whether `id` may be a private address, unless it is known to be public.

    A random address is static if its two highest bits are set. Private ones have the highest bit
    clear.
    """
    return id < "8" and is_address(id)


@lru_cache(maxsize=4096)
def is_probably_rotating(id: str) -> bool:
    """Return whether `id`, whose address type is unknown, is probably a private address.

    A public address begins with a registered vendor prefix, as few random addresses do.
    """
    if not may_rotate(id):
        return False
    _load_vendor_prefixes()
    return aiooui.get_vendor(id) is None


@cache
def _load_vendor_prefixes() -> None:
    # The library has only a coroutine for this, and the caller may be inside an event loop.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(asyncio.run, aiooui.async_load()).result()


@lru_cache(maxsize=4096)
def format_address(address: int) -> str:
    """Return the tag id of an integer `address` reported by the rig."""
    return f"{address % 2**48:012x}"
