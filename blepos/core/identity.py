"""Resolves a report's tag from its address, iBeacon id, receiver-assigned name or IRK."""

import base64
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Self

lazy from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from blepos.core.ids import (
    MAX_ID_CHARACTERS,
    escape_control_characters,
    is_address,
    normalize_name,
    normalize_tag_id,
)
from blepos.core.records import Report

NODE_BEACON_PREFIX = "iBeacon:e5ca1ade-f007-ba11-"  # advertised by ESPresense nodes themselves

# ESPresense ids for a manufacturer or a name, which many devices may share.
_SHARED_ID_PREFIXES = ("apple:", "name:", "ad:", "sd:", "md:", "exp:", "smarttag:", "msft:cdp:")
_VENDOR_AND_ADDRESS = re.compile(r"(?!irk:)[a-z]+:([0-9a-f]{12})", re.IGNORECASE)
# A node may report an address for 5 s after the device rotates it, and may skip a report.
_HANDOVER_S = 10.0
_IRK_ID = re.compile(r"irk:[0-9a-f]{12}", re.IGNORECASE)
# A key with a typo is still secret, so these patterns match more than `parse_irk` accepts.
_KEY_LIKE_PATTERN = (
    r"(?:hex:|0x)?[0-9a-f]{2}(?:(?:[: -]|, ?)(?:0x)?[0-9a-f]{2}){13,}"
    r"|[0-9a-z+/]{20,24}==|[0-9a-z]{28,}"
)
# Notation around a key's hex digits in a Windows registry export, a keychain dump or source code.
_HEX_NOTATION = re.compile(r"""^"?irk"?\s*=|hex:|0x|[\s:,\\<>\[\]{}-]""", re.IGNORECASE)
_DECIMAL_BYTES = re.compile(r"\W*\d{1,3}(?:\W+\d{1,3}){15}\W*")
_BASE64_KEY = re.compile(r"[A-Za-z0-9+/_-]{22}(==)?")
_UUID = re.compile(r"(?:ibeacon:)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
_BEACON_UUID_SLICE = slice(len("iBeacon:"), len("iBeacon:") + 36)
_IRK_IN_MESSAGE = re.compile(rf'(irk:|"irk"\s*:\s*")({_KEY_LIKE_PATTERN})'.encode(), re.IGNORECASE)
_SECRET = re.compile(
    r"(?<=://)\S{0,500}(?=@)|(?<=irk:) ?(?![0-9a-f]{12}\b)[\w+/=:-]{12,}"
    rf"|(?<![\w/-])(?=[a-z+/]{{0,27}}[\d=]|(?:hex:)?[0-9a-f]{{2}}[:, -])"
    rf"(?:{_KEY_LIKE_PATTERN})(?![\w/]|\.\w)",
    re.IGNORECASE,
)
_IBEACON = re.compile(
    r"(?:ibeacon:)?(\w{8})-?(\w{4})-?(\w{4})-?(\w{4})-?(\w{12})[-_:](\d+)[-_:](\d+)", re.IGNORECASE
)
_ADDRESS_LIKE = re.compile(r"([0-9A-Za-z]{1,3}[:-]){4,}[0-9A-Za-z]{0,3}")
_ADDRESS_CACHE_SIZE = 8192


def parse_irk(text: str) -> bytes:
    """Parse `text` as a hex or base64 IRK in either byte order. The ValueError omits the secret."""
    text = re.sub("(?i)^irk:", "", text.strip()).strip()
    if re.fullmatch(r"[0-9A-Fa-f]{32}", digits := _HEX_NOTATION.sub("", text)):
        return bytes.fromhex(digits)
    if re.fullmatch(r"[A-Za-z0-9+/]{22}(==)?", text):
        return base64.b64decode(text + "==")
    raise ValueError("not an IRK; write its 32 hex digits, or its base64")


def derive_irk_id(key: bytes) -> str:
    """Return the hashed id that replaces `key` wherever it would be displayed or stored."""
    return "irk:" + sha256(min(key, key[::-1])).hexdigest()[:12]


def is_raw_irk_id(id: str) -> bool:
    """Return whether `id` is `irk:` followed by a key, as in ESPresense, and not a hashed id."""
    return id.strip()[:4].lower() == "irk:" and not _IRK_ID.fullmatch(id.strip())


def may_be_irk(text: str) -> bool:
    """Return whether `text` may be a 16-byte secret, in any notation but a UUID's."""
    text = text.strip()
    if _UUID.fullmatch(text):
        return False
    return bool(
        (re.fullmatch(_KEY_LIKE_PATTERN, text, re.IGNORECASE) and _SECRET.search(text))
        or re.fullmatch(r"[0-9A-Fa-f]{32}", _HEX_NOTATION.sub("", text))
        or _DECIMAL_BYTES.fullmatch(text)
        or _is_base64_key(text)
    )


def _is_base64_key(text: str) -> bool:
    """Return whether `text` is the base64 of 16 bytes. With no padding it may also be a name.

    The last character holds only two bits of data, and random bytes give both letter cases often.
    """
    if not (match := _BASE64_KEY.fullmatch(text)):
        return False
    case_counts = sum(map(str.isupper, text)), sum(map(str.islower, text))
    return bool(match[1]) or (text[-1] in "AQgw" and min(case_counts) >= 3)


def hash_irks(message: bytes) -> bytes:
    """Return `message` with every IRK replaced by its hash."""
    mentions_irk = message.lower().find(b"irk") >= 0  # ten times faster than the regular expression
    return _IRK_IN_MESSAGE.sub(_hash_irk_match, message) if mentions_irk else message


def _hash_irk_match(match: re.Match[bytes]) -> bytes:
    return match[1] + _hash_irk_text(match[2].decode()).removeprefix("irk:").encode()


def redact_secrets(message: str) -> str:
    """Return `message` with URL credentials and anything that may be an IRK masked."""
    return _SECRET.sub("***", message)


@lru_cache(maxsize=256)
def _hash_irk_text(key: str) -> str:
    try:
        return derive_irk_id(parse_irk(key))
    except ValueError:
        return derive_irk_id(key.encode())


@lru_cache(maxsize=4096)
def normalize_identity(text: str) -> str:
    """Return the canonical form of any tag id `text`, with no secret or control character."""
    text = normalize_name(text)
    if text[:4].lower() == "irk:":
        return _hash_irk_text(text[4:]) if is_raw_irk_id(text) else text.lower()
    if bare_uuid := _UUID.fullmatch(text):
        return text if text == bare_uuid[1] else bare_uuid[1].lower()
    if beacon := _IBEACON.fullmatch(text):
        *uuid, major, minor = beacon.groups()
        numbers = (number.lstrip("0") or "0" for number in (major, minor))
        return "iBeacon:" + "-".join([*uuid, *numbers]).lower()
    return normalize_tag_id(hash_irks(text.encode()).decode())


@lru_cache(maxsize=4096)
def validate_identity(text: str) -> str:
    """Normalise a receiver's id `text`. Raises ValueError if a worker or file would reject it."""
    if not 0 < len(id := normalize_identity(text)) <= MAX_ID_CHARACTERS:
        raise ValueError("an id is blank or too long")
    return id


def format_id_for_display(text: str) -> str:
    """Return the id `text` for a message: as written, unless it may contain a key."""
    return normalize_identity(text) if "irk:" in text.lower() else escape_control_characters(text)


def is_shared_id(id: str) -> bool:
    return id.startswith(_SHARED_ID_PREFIXES)


def get_id_aliases(id: str) -> list[str]:
    """Return every id that the device `id` is reported as. Ids like `tile:` end in the address."""
    with_address = None if is_shared_id(id.lower()) else _VENDOR_AND_ADDRESS.fullmatch(id)
    return [id, with_address[1].lower()] if with_address else [id]


def find_id_error(text: str) -> str | None:
    """Return why no receiver would report the id `text` and the form to use, or None if valid."""
    id = normalize_identity(text)
    beacon = re.fullmatch(r"iBeacon:[0-9a-f-]{36}-(\d{1,5})-(\d{1,5})", id)
    if id.startswith(NODE_BEACON_PREFIX) or id.lower().startswith("node:"):
        error = "is an ESPresense node, and not a tag; give the tag's own id"
    elif id.lower().startswith("ibeacon:") and not (
        beacon and max(map(int, beacon.groups())) <= 0xFFFF
    ):
        error = "is not one iBeacon; write iBeacon:<uuid>-<major>-<minor>"
    elif "*" in id:
        error = "is a pattern; give one device's id, as `blepos doctor` lists it"
    elif _ADDRESS_LIKE.fullmatch(id):
        error = "is not an address; write six pairs of hex digits"
    else:
        return None
    return f"{format_id_for_display(text)!r} {error}"


def generate_private_address(key: bytes, prand: bytes) -> str:
    """Return the resolvable private address for the IRK `key` and the three bytes `prand`."""
    return (prand + _compute_address_hash(_create_aes_encryptor(key), prand)).hex()


class _SharedIdOwner:
    """The single device that a shared id is bound to. Its address may rotate."""

    def __init__(self) -> None:
        self._address, self._last_seen = "", -math.inf
        self._other_addresses: dict[str, float] = {}  # address → time first detected

    def claim_address(self, address: str, now: float) -> bool:
        """Return whether `address`, detected at `now`, is the owner's, and if so record it."""
        if address != self._address:
            if len(self._other_addresses) >= _ADDRESS_CACHE_SIZE:
                del self._other_addresses[next(iter(self._other_addresses))]
            first_seen = self._other_addresses.setdefault(address, now)
            # An address that was active at the same time as the owner's is another device.
            if (
                abs(now - self._last_seen) <= _HANDOVER_S
                or self._last_seen - first_seen > _HANDOVER_S
            ):
                return False
            del self._other_addresses[address]
        self._address, self._last_seen = address, now
        return True


class IdentityResolver:
    """Resolves ids to listed tags. `ids` maps each id of a listed tag to its primary id."""

    def __init__(self, ids: Mapping[str, str] | None = None, irks: Iterable[bytes] = ()) -> None:
        ids = dict(ids or {})
        # A spreadsheet parses an all-digit id as a number, and drops its leading zeros.
        stripped = {
            normalize_identity(id.lstrip("0")): ids[id] for id in ids if re.fullmatch(r"0\d+", id)
        }
        folded = {id.lower(): ids[id] for id in ids}  # ESPresense lower-cases aliases
        self._ids = stripped | folded | ids
        self._has_aliases = bool(stripped) or any(
            (is_address(i) and ids[i] != i) or _UUID.fullmatch(i) for i in ids
        )
        # A tag that has an IRK does not need its shared id.
        tags_with_irk = {ids[id] for id in ids if id.startswith("irk:")}
        listed_ids = self._ids.items()
        self._shared_id_owners = {
            i: _SharedIdOwner()
            for i, tag in listed_ids
            if is_shared_id(i) and tag not in tags_with_irk
        }
        # A UUID alone matches any major and minor, so several beacons may share it too.
        self._shared_id_owners |= {i: _SharedIdOwner() for i in folded if _UUID.fullmatch(i)}
        # Programs write a key in either byte order, and the false match rate is 2⁻²⁴.
        self._ciphers = [
            (_create_aes_encryptor(key), derive_irk_id(irk))
            for irk in irks
            for key in (irk, irk[::-1])
        ]
        self._resolve_irk_cached = lru_cache(_ADDRESS_CACHE_SIZE)(self._resolve_irk)
        self._latest_address: dict[str, str] = {}
        self._tag_by_address: dict[str, str] = {}

    @classmethod
    def from_tags(cls, tags: Iterable[str]) -> Self:
        """Return a resolver that lists `tags`, each given as an id of any kind or as an IRK."""
        ids: dict[str, str] = {}
        irks = []
        for tag in tags:
            ids |= dict.fromkeys(get_id_aliases(normalize_identity(tag)), normalize_identity(tag))
            with suppress(ValueError):
                irks.append(parse_irk(tag))
                ids[derive_irk_id(irks[-1])] = derive_irk_id(irks[-1])
        return cls(ids, irks)

    def adopt_state(self, previous: IdentityResolver) -> None:
        """Copy from `previous` the latest addresses of the tags that are still listed."""
        for id, address in list(previous._latest_address.items()):
            if id in self._ids:
                self._bind_address(self._ids[id], address)
        self._shared_id_owners = {
            id: previous._shared_id_owners.get(id, new)
            for id, new in self._shared_id_owners.items()
        }

    def is_listed(self, id: str) -> bool:
        """Return whether `id` is listed, or is an iBeacon id whose UUID alone is."""
        return id in self._ids or self._find_listed_uuid(id) is not None

    def resolve_id(self, id: str, address: str, now: float = 0.0) -> str:
        """Return the tag id for a report that has both `id` and `address`.

        A listed address or a matching IRK takes precedence over any other id.
        """
        if listed_id := self._ids.get(address) or self._resolve_irk_cached(address):
            return listed_id
        listed_id = self._ids.get(id)
        if not listed_id and (uuid := self._find_listed_uuid(id)):
            if not self._shared_id_owners[uuid].claim_address(id, now):
                return id
            listed_id = self._ids[uuid]
        if address and id != address and is_shared_id(id):
            if not (
                listed_id
                and id in self._shared_id_owners
                and self._shared_id_owners[id].claim_address(address, now)
            ):
                return address
        elif not listed_id:
            return self._tag_by_address.get(address, id)
        if address and self._tag_by_address.get(address) != listed_id:
            self._bind_address(listed_id, address)
        return listed_id

    def resolve_reports(self, reports: Iterable[Report]) -> Iterable[Report]:
        """Replace the address in each of `reports` by its listed tag's id, where it has one."""
        has_aliases = self._ciphers or self._tag_by_address or self._has_aliases
        return map(self._resolve_report, reports) if has_aliases else reports

    def _find_listed_uuid(self, id: str) -> str | None:
        """Return the UUID of the iBeacon id `id` if it is listed with no major and minor."""
        if id.startswith("iBeacon:") and (uuid := id[_BEACON_UUID_SLICE]) in self._shared_id_owners:
            return uuid
        return None

    def _bind_address(self, listed_id: str, address: str) -> None:
        """Bind `address` to `listed_id`, so that reports with only the address resolve too."""
        self._tag_by_address.pop(self._latest_address.get(listed_id, ""), None)
        self._tag_by_address[address], self._latest_address[listed_id] = listed_id, address

    def _resolve_report(self, report: Report) -> Report:
        if self._find_listed_uuid(report.tag):
            report.tag = self.resolve_id(report.tag, "", report.arrival)
        else:
            report.tag = self._find_listed_id(report.tag) or report.tag
        return report

    def _find_listed_id(self, address: str) -> str | None:
        return (
            self._ids.get(address)
            or self._tag_by_address.get(address)
            or self._resolve_irk_cached(address)
        )

    def _resolve_irk(self, address: str) -> str | None:
        """Return the id of the tag whose IRK generated `address`, or None."""
        if is_address(address) and (octets := bytes.fromhex(address))[0] >> 6 == 1:
            for encrypt, id in self._ciphers:
                if _compute_address_hash(encrypt, octets[:3]) == octets[3:]:
                    return self._ids.get(id, id)
        return None


def _compute_address_hash(encrypt: Callable[[bytes], bytes], prand: bytes) -> bytes:
    """The random address hash function `ah` of the Bluetooth Core Specification."""
    return encrypt(bytes(13) + prand)[-3:]


def _create_aes_encryptor(key: bytes) -> Callable[[bytes], bytes]:
    return Cipher(algorithms.AES(key), modes.ECB()).encryptor().update
