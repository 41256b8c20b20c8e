"""Decodes a TOML file to a typed struct, reporting all validation errors together."""

import json
import re
import tomllib
from collections.abc import Callable, Container, Iterable, Iterator
from difflib import get_close_matches
from functools import cache
from itertools import chain, islice
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import msgspec

from blepos.core.identity import redact_secrets
from blepos.core.ids import escape_control_characters
from blepos.errors import InputError
from blepos.storage.files import reject_special_file

MAX_TOML_BYTES = 2_000_000
MAX_KEY_PARTS = 20  # tomllib's memory use is quadratic in this
MAX_LISTED_ERRORS = 100

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+{_KEY_PART}[ \t]*+){{{MAX_KEY_PARTS}}}")
_PLACEHOLDER: Any = ""  # replaces a missing or invalid required value, so that validation continues


def read_toml[T: msgspec.Struct](
    path: Path, target_type: type[T], validate: Callable[[T], Iterable[str]]
) -> T:
    """Decode the file at `path` as `target_type`, or raise `InputError` listing its errors.

    `validate` yields semantic errors, each of which starts with its key and a colon.
    """
    converter = _Converter(_get_struct_fields(target_type))
    result: T = converter.convert_value(read_toml_dict(path), target_type, "")
    semantic_errors = (line for line in validate(result) if not converter.is_secondary_error(line))
    if lines := list(islice(chain(converter.errors, semantic_errors), MAX_LISTED_ERRORS + 1)):
        lines[MAX_LISTED_ERRORS:] = ["and more"] * (len(lines) > MAX_LISTED_ERRORS)
        raise InputError(
            "\n".join(f"{path}: {escape_control_characters(redact_secrets(m))}" for m in lines)
        )
    return result


def read_text(path: Path) -> str:
    """Return the text at `path`, detecting its encoding: Notepad and PowerShell may save UTF-16."""
    reject_special_file(path)
    with path.open("rb") as file:
        data = file.read(MAX_TOML_BYTES + 1)
    if len(data) > MAX_TOML_BYTES:
        raise InputError(f"{path}: not valid TOML: over the limit of {MAX_TOML_BYTES:,} bytes")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: not valid TOML; save it as UTF-8 text"
        ) from None


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return the remedy for an unknown `name`: its closest match, or the list of `valid_names`."""
    valid_names = list(valid_names)
    if matches := get_close_matches(name.lower(), valid_names, n=1):
        return f"did you mean {matches[0]!r}?"
    return f"use one of: {', '.join(valid_names)}" if valid_names else "there are none"


def read_toml_dict(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path` without schema validation."""
    text = re.sub(r"\r\n?", "\n", read_text(path))
    try:
        if _DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: not valid TOML: nested too deeply; check the file") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {redact_secrets(str(error))}") from None


class _Converter:
    """Converts values one at a time to collect all errors, since msgspec stops at the first."""

    def __init__(self, top_keys: Container[str] = ()) -> None:
        self._top_keys = top_keys
        self.errors: list[str] = []
        self._invalid_keys: list[str] = []  # keys whose values are placeholders

    def is_secondary_error(self, message: str) -> bool:
        """Return whether `message` may be only a consequence of an error that is already
        recorded.
        """
        return any(
            message.startswith((f"{key}:", f"{key}.", f"{key}["))
            or f"[{key}." in message
            or ("." in key and f" {key}" in message)
            for key in self._invalid_keys
        )

    def convert_value(
        self, value: Any, target_type: Any, key: str, placeholder: Any = _PLACEHOLDER
    ) -> Any:
        """Return `value` as `target_type`, or record an error for `key` and return
        `placeholder`.
        """
        if get_origin(target_type) is UnionType:  # always `X | None`, and TOML has no null
            target_type = get_args(target_type)[0]
        origin, prefix = get_origin(target_type), f"{key}." if key else ""
        if origin is dict and isinstance(value, dict):
            return {
                n: self.convert_value(v, get_args(target_type)[1], prefix + n)
                for n, v in value.items()
            }
        if origin is list and isinstance(value, list):
            items = enumerate(value, start=1)
            return [
                self.convert_value(item, get_args(target_type)[0], f"{key}[{n}]")
                for n, item in items
            ]
        if origin is list and isinstance(value, dict):
            self._add_error(key, f"there can be several, so write [[{key}]]")
            return placeholder
        if (is_table := hasattr(target_type, "__struct_fields__")) and isinstance(value, dict):
            return target_type(**dict(self._convert_fields(value, target_type, prefix)))
        try:
            return msgspec.convert(value, target_type)
        except msgspec.ValidationError as error:
            hint = f"write [{key}], with its keys below" if is_table else "put it in quotes"
            self._add_error(
                key, f"{error}; {hint}" if is_table or target_type is str else str(error)
            )
            return _Converter().convert_value({}, target_type, key) if is_table else placeholder

    def _convert_fields(
        self, table: dict[str, Any], target_type: Any, prefix: str
    ) -> Iterator[tuple[str, Any]]:
        fields = _get_struct_fields(target_type)
        for name, item in table.items():
            if field := fields.get(name):
                default = field.default
                if field.required or default is msgspec.NODEFAULT:
                    default = _PLACEHOLDER if field.required else field.default_factory()
                yield name, self.convert_value(item, field.type, prefix + name, default)
            elif len(self.errors) <= MAX_LISTED_ERRORS:
                # TOML assigns it to the preceding table.
                is_misplaced = prefix and name in self._top_keys
                remedy = (
                    "move it above the first [table]"
                    if is_misplaced
                    else suggest_name(name, fields)
                )
                self._add_error(prefix + name, f"unknown key; {remedy}")
                intended_names = get_close_matches(name.lower(), fields.keys() - table.keys(), n=1)
                self._invalid_keys += [prefix + name for name in intended_names]
        for name, field in fields.items():
            if field.required and name not in table:
                self._add_error(prefix + name, "missing; add it")
                yield name, _PLACEHOLDER

    def _add_error(self, key: str, message: str) -> None:
        self.errors.append(f"{key}: {message}")
        self._invalid_keys.append(key)


@cache
def _get_struct_fields(target_type: Any) -> dict[str, Any]:
    return {field.name: field for field in msgspec.structs.fields(target_type)}
