"""The model file: a header line with the format version, then zlib-compressed MessagePack.

A CRC-32 of the compressed bytes may follow, because zlib's checksum covers only the decompressed
bytes. The file holds only numbers and text, so loading it executes no code.
"""

import zlib
from pathlib import Path
from typing import BinaryIO

import msgspec

from blepos.core.ids import escape_control_characters
from blepos.core.method import Model
from blepos.core.pipeline import Pipeline
from blepos.core.records import Report
from blepos.errors import InputError
from blepos.methods.polak.model import CHANNEL_COUNT
from blepos.methods.registry import METHODS
from blepos.methods.schema import Document, pack_array
from blepos.storage.files import MAX_COMPRESSION_RATIO, reject_special_file
from blepos.storage.formats import MODEL_FORMAT
from blepos.storage.site import validate_site_limits

MAX_DECOMPRESSED_BYTES = 500_000_000

_CHUNK_BYTES = 1 << 12
# Applies before EOF: a constant array compresses extremely well.
_RATIO_ALLOWANCE_BYTES = 30_000_000
_CORRUPTION_ERRORS = (
    zlib.error,
    msgspec.DecodeError,
    ValueError,
    IndexError,
    TypeError,
    RecursionError,
)


def write_model(model: Model, file: BinaryIO) -> None:
    (method,) = [name for name, schema in METHODS.items() if schema.model is type(model)]
    document = {"method": method} | METHODS[method].serialize_model(model)
    compressed = zlib.compress(msgspec.msgpack.encode(document, enc_hook=pack_array))
    file.write(MODEL_FORMAT.header + compressed + zlib.crc32(compressed).to_bytes(4, "little"))


def read_model(path: Path) -> Model:
    """Read and validate the model at `path`. Raises `InputError` if it is invalid."""
    reject_special_file(path)
    try:
        with path.open("rb") as file:
            if not MODEL_FORMAT.read_header(file, path):
                raise InputError(f"{path}: not a blepos model; make one with `blepos train`")
            document = msgspec.msgpack.decode(_decompress_payload(file), type=Document)
        if not (schema := METHODS.get(document.get("method", ""))):
            raise ValueError("its method is unknown")
        model: Model = schema.deserialize_model(document)
        for violation in validate_site_limits(model.site):
            raise ValueError(violation.partition(";")[0])
        _run_smoke_test(model)
    except MemoryError:
        raise InputError(f"{path}: the model is too large for this machine's memory") from None
    except _CORRUPTION_ERRORS as error:
        raise InputError(
            f"{path}: the model is damaged ({escape_control_characters(str(error)):.200}); "
            "copy it again, or train a new one"
        ) from None
    return model


def _decompress_payload(file: BinaryIO) -> bytearray:
    """Decompress the rest of `file` in chunks, so that a decompression bomb is rejected early."""
    decompressor, decompressed, compressed_bytes, crc = zlib.decompressobj(), bytearray(), 0, 0
    while not decompressor.eof:
        if not (chunk := file.read(_CHUNK_BYTES)):
            raise ValueError("cut short")
        decompressed += decompressor.decompress(chunk)
        chunk = chunk.removesuffix(decompressor.unused_data)
        compressed_bytes, crc = compressed_bytes + len(chunk), zlib.crc32(chunk, crc)
        if max(compressed_bytes, len(decompressed)) > MAX_DECOMPRESSED_BYTES:
            raise ValueError(f"over {MAX_DECOMPRESSED_BYTES // 10**6} MB unpacked")
        allowance_bytes = 0 if decompressor.eof else _RATIO_ALLOWANCE_BYTES
        if (
            len(decompressed)
            > MAX_COMPRESSION_RATIO * max(compressed_bytes, _CHUNK_BYTES) + allowance_bytes
        ):
            raise ValueError(f"it unpacks to over {MAX_COMPRESSION_RATIO} times its size")
    if decompressor.unused_data + file.read(5) not in (b"", crc.to_bytes(4, "little")):
        raise ValueError("cut short, or its checksum is wrong")
    return decompressed


def _run_smoke_test(model: Model) -> None:
    """Estimate one position with `model`, so that defects missed by validation fail at load
    time.
    """
    channels = range(CHANNEL_COUNT)
    rssi_dbm = [-60.0] * CHANNEL_COUNT
    pipeline = Pipeline(model)
    pipeline.push(Report(0, 0, "tag", anchor, channels, rssi_dbm) for anchor in model.anchors)
    pipeline.finish()
