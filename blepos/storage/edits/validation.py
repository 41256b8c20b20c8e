"""Validates unsaved text with the same reader that loads the saved file."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from blepos.errors import InputError

# The web UI's label for each editable key.
_FIELD_LABELS = {
    "id": "the id",
    "irk": "the IRK",
    "url": "the broker's address",
    "x": "x",
    "y": "y",
    "loss_db": "the wall's loss",
    "width_m": "the door's width",
    "zone": "the room",
    "floor": "the floor",
    "prefix": "the topic",
}


def parse_unsaved_text[T](text: str, path: Path, read: Callable[[Path], T]) -> T:
    """Return the result of `read` on a temporary file containing `text`. Errors name `path`."""
    with TemporaryDirectory(prefix="blepos-") as directory:
        (temporary_path := Path(directory) / path.name).write_bytes(text.encode())
        try:
            return read(temporary_path)
        except InputError as error:
            raise InputError(str(error).replace(str(temporary_path), path.name)) from None


def validate_edit[T](old_text: str, new_text: str, path: Path, read: Callable[[Path], T]) -> T:
    """Return the result of `read` on `new_text`.

    An error introduced by the edit uses the web UI's field labels. An error that `old_text` already
    has uses the file's keys.
    """
    try:
        return parse_unsaved_text(new_text, path, read)
    except InputError as error:
        parse_unsaved_text(old_text, path, read)
        first_error = str(error).partition("\n")[0].removeprefix(f"{path.name}: ")
        key, _, cause = first_error.partition(": ")
        is_entry = key.count(".") == 1 and key.startswith(("anchors", "zones", "floors", "tags"))
        field_label = None if is_entry else _FIELD_LABELS.get(key.rpartition(".")[2])
        raise InputError(
            f"{field_label}: {cause}" if field_label else cause or first_error
        ) from None
