"""Fuzzing of the parsers with atheris. Only InputError may be raised; positions must be finite.

    pip install -e '.[fuzz]'
    python -m tools.robustness.fuzz frames --seconds 600

It continues after a failure, and saves the first input of each failure kind in `--findings`.
"""

import argparse
import gzip
import math
import os
import resource
import struct
import sys
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import atheris

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import msgspec
import numpy as np

with atheris.instrument_imports(include=["blepos", "firmware_protocol"]):
    import firmware_protocol as wire
    from blepos.core.method import Model
    from blepos.core.pipeline import Pipeline
    from blepos.core.records import Event, Input, Position
    from blepos.errors import InputError
    from blepos.receivers.forwarded import ForwardedInput, encode_batch
    from blepos.receivers.input_decoder import InputDecoder
    from blepos.receivers.inputs import RIG_CODE, Record
    from blepos.receivers.registry import MQTT_RECEIVER_TYPES, RECEIVER_TYPES_BY_CODE
    from blepos.receivers.rig.decoder import RigStreamDecoder
    from blepos.service.topics import Topics
    from blepos.sim.fleet import Fleet
    from blepos.sim.message_formats import MESSAGE_FORMATS
    from blepos.sim.privacy import IRK
    from blepos.sim.rig import simulate_site
    from blepos.storage.config import Config, TagConfig
    from blepos.storage.formats import CAPTURE_FORMAT, MODEL_FORMAT
    from blepos.storage.model_file import read_model
    from blepos.storage.recordings import read_inputs
    from blepos.storage.survey.directory import READINGS_COLUMNS, format_report_rows
    from firmware_protocol.logger import SUBSCRIBE, LogRow, decode_datagram, encode_datagram
    from tools.robustness import fuzz_files

MEMORY_BYTES = 3 << 30
ROUND_S = 100.0  # atheris leaks about 20 kB an execution, so each round has a new process
MODEL_FILES = sorted((Path(__file__).parents[2] / "tests/formats").glob("*.model"))
MODELS = [read_model(path) for path in MODEL_FILES]
SITE = MODELS[0].site
CONFIG = Config(
    interval=0, track_unlisted=True, tags={"a": TagConfig("c0de00000001"), "b": TagConfig(irk=IRK)}
)
CODES = [code for code in RECEIVER_TYPES_BY_CODE if code != RIG_CODE]
TEMPORARY_DIRECTORY = TemporaryDirectory()
INPUT_PATH = Path(TEMPORARY_DIRECTORY.name, "input")
RECORD_SEPARATOR = b"\xfe\xfe"  # separates the records within one input
EDGE_VALUES = [0, -1, 1, 2, 200, 2**31, 2**62, 1e-300, 1e30, 1e300, math.nan, math.inf, "", "x"]
EDGE_VALUES += [None, True, [], {}, b"", "<f2", "<f8", ">f4", "|i1", "<u8", "<i8", "|O", "|V0"]


def check_events(events: list[Event]) -> None:
    for event in events:
        if isinstance(event, Position):
            numbers = event.time, event.x or 0, event.y or 0, event.accuracy or 0
            assert all(map(math.isfinite, numbers)), event
    topics = Topics("blepos", CONFIG.tags)
    for topic, payload, *_ in [
        *topics.build_state_messages(events),
        *topics.build_zone_event_messages(events),
    ]:
        _, _, level = topic.split("/")
        assert level and not {*"+#\0"} & {*level} and len(topic.encode()) < 65_536, topic
        assert f"irk:{IRK}".encode() not in (topic.encode() + payload).lower(), topic


def run_pipeline(batches: Iterable[Iterable[Input]], model: Model) -> None:
    pipeline = Pipeline(model, CONFIG.settings)
    for batch in batches:
        check_events(pipeline.push(batch))
    check_events(pipeline.finish())


def select_model(data: bytes) -> Model:
    return MODELS[len(data) % len(MODELS)]


def fuzz_recording(content: bytes) -> None:
    INPUT_PATH.write_bytes(content)
    run_pipeline(
        read_inputs(INPUT_PATH, SITE, Counter(), CONFIG.build_identities()), select_model(content)
    )


def fuzz_frames(data: bytes) -> None:
    """Decode `data` as port reads or as a dump. Read boundaries must not affect the result."""
    rig, size = RigStreamDecoder(Counter(), SITE), 1 + sum(data[:1])
    reads = [rig.decode_messages(data[start : start + size]) for start in range(0, len(data), size)]
    assert [message for read in reads for message in read] == wire.Decoder().feed(data)
    arrivals = (None if size % 2 else index / 20 for index in range(len(reads)))
    run_pipeline(map(rig.extract_reports, reads, arrivals, strict=False), select_model(data))


def fuzz_captures(data: bytes) -> None:
    """Replay `data` as a capture, adding valid lengths and checksums so that mutations pass
    them.
    """
    if data.startswith(CAPTURE_FORMAT.magic):
        return fuzz_recording(data)
    pieces = (piece.ljust(10, b"\0") for piece in data.split(RECORD_SEPARATOR))
    bodies = [piece[:10] + struct.pack("<I", len(piece) - 10) + piece[10:] for piece in pieces]
    return fuzz_recording(
        CAPTURE_FORMAT.header + b"".join(struct.pack("<I", zlib.crc32(b)) + b for b in bodies)
    )


def fuzz_models(data: bytes) -> None:
    """Load `data` as a model file, as its MessagePack, or as edits to a valid model."""
    if data.startswith(MODEL_FORMAT.magic):
        INPUT_PATH.write_bytes(data)
    else:
        unpacked = mutate_model(data) if data < b"\x80" else data
        INPUT_PATH.write_bytes(MODEL_FORMAT.header + zlib.compress(unpacked, 0))
    run_pipeline([TRAFFIC], read_model(INPUT_PATH))


def mutate_model(edits: bytes) -> bytes:
    model = msgspec.msgpack.decode(UNPACKED[sum(edits[:1]) % len(UNPACKED)])
    slots = list(iterate_slots(model))
    for slot, mutation, offset, word in struct.iter_unpack(
        "<HBI4s", edits[1:][: len(edits[1:]) // 11 * 11]
    ):
        container, key = slots[slot % len(slots)]
        old = container[key]
        if isinstance(old, bytes) and old and mutation % 4:
            offset = offset % len(old) // 4 * 4
            repeated_word = (word * len(old))[: len(old)]
            container[key] = (
                repeated_word
                if mutation % 4 == 1
                else (old[:offset] + word + old[offset + 4 :])[: len(old)]
            )
        elif isinstance(old, list) and len(old) == 3 and isinstance(old[2], bytes) and mutation % 4:
            container[key] = mutate_array(old, mutation, offset)
        else:
            container[key] = EDGE_VALUES[offset % len(EDGE_VALUES)]
    return msgspec.msgpack.encode(model)


def mutate_array(packed: list[Any], mutation: int, offset: int) -> list[Any]:
    """Return `packed` as a valid array of another shape or dtype."""
    try:
        array = np.frombuffer(packed[2], packed[0]).reshape(packed[1])
        variants = (
            array[:offset],
            array[..., : offset % 4],
            array.T,
            array[None],
            array.ravel(),
            -array,
        )
        array = variants[mutation // 4 % 6].astype(
            ("<f2", "<f8", "<i8", "|u1", packed[0])[offset % 5]
        )
    except TypeError, ValueError, IndexError:  # already corrupted by an earlier edit
        return packed
    return [array.dtype.str, list(array.shape), array.tobytes()]


def iterate_slots(container: Any) -> Iterator[tuple[Any, Any]]:
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iterate_slots(container[key])


def fuzz_mqtt(data: bytes) -> None:
    """Decode `data` as messages: a byte for kind and delay, a topic, a zero byte and a payload."""
    intake, now, batches = InputDecoder(SITE, CONFIG.build_identities(), Counter()), 1.8e9, []
    for piece in filter(None, data.split(RECORD_SEPARATOR)):
        topic, _, payload = piece[1:].partition(b"\0")
        source, now = CODES[piece[0] % 8 % len(CODES)], now + piece[0] // 8 / 5
        record = Record.from_message(now, source, topic.decode(errors="replace"), payload)
        batches.append(intake.decode_record(record).inputs)
    run_pipeline(batches, select_model(data))


def fuzz_udp(data: bytes) -> None:
    messages = [decode_datagram(datagram) for datagram in data.split(RECORD_SEPARATOR)]
    valid_messages = [m for m in messages if isinstance(m, wire.Report | wire.Heartbeat)]
    assert [
        decode_datagram(encode_datagram(message)) for message in valid_messages
    ] == valid_messages
    for command in messages:
        if isinstance(command, wire.Command):
            assert len(command.encode()) == len(SUBSCRIBE.encode())
    run_pipeline(
        [RigStreamDecoder(Counter(), SITE).extract_reports(valid_messages, 1.8e9)],
        select_model(data),
    )


def simulate_stream(seconds: float, **options: Any) -> bytes:
    return simulate_site(SITE, 2, **options).advance(seconds)


def generate_records() -> Iterator[list[Record]]:
    for message_format in MESSAGE_FORMATS:
        source = MQTT_RECEIVER_TYPES[
            {"e": "espresense", "j": "readings"}.get(message_format[0], "openmqttgateway")
        ].code
        publications = Fleet(SITE, message_format, 2, every_s=0.5, faults=["rotating"]).advance(6)
        records = [
            Record(s.time_s, source, s.topic.encode() + b"\0" + s.payload) for s in publications
        ]
        yield from (records[start : start + 6] for start in range(0, len(records), 24))
        yield [Record(0, source, b"home/hall/status\0online")]
    batches = (
        encode_batch("hall", TRAFFIC[offset : offset + 4], TRAFFIC[offset + 3].time, offset / 40)
        for offset in (0, 4)
    )
    scanners = b'{"scanners":[{"id":"a","name":"A","alive":true,"area":"Hall"}],"senders":[]}'
    device = b'{"address":"C0:DE:00:00:00:01","levels":[["a",-60]],"ids":[],"battery":9}'
    scanner_messages = b"b/scanners/list\0" + scanners, b"b/scanners/device\0" + device
    yield [
        Record(1, MQTT_RECEIVER_TYPES["home_assistant_scanners"].code, m) for m in scanner_messages
    ]
    yield [Record(1, ForwardedInput.code, b"blepos/reports/0\0" + batch) for batch in batches]


def generate_frame_seeds() -> Iterator[bytes]:
    yield simulate_stream(0.3, mode=wire.Mode.SELF)
    yield b"\r\nOK\r\n>" + wire.encode(wire.Packet("RX:0000,C091", b"hello"), (-60, 255))
    yield from (
        simulate_stream(0.3, faults=faults) for faults in ([], ["noise"], ["wrap", "split"])
    )


def generate_table_seeds() -> Iterator[bytes]:
    rows = [
        READINGS_COLUMNS,
        *(row for report in TRAFFIC[:6] for row in format_report_rows(report)),
    ]
    table = "".join(",".join(map(str, row)) + "\n" for row in rows)
    anchors = MODELS[0].anchors
    readings = [[0, 1, 2, 0]] * 4, [[-60, -71, -110, -63]] * 4
    log = "".join(
        LogRow(ms, 0xC0DE, (anchors * 4)[:4], *readings).format() for ms in (86_399_950, 55)
    )
    wide = (
        f"Title\nx,y,device,{anchors[0]},{anchors[1]}c1,time\n1.5,2,a,-60,100,2025-03-01T14:05Z\n"
    )
    for text in (
        table,
        table.replace(",,,,", ",1.5,2,,"),
        table.replace(",,,,", ",,,,a"),
        log,
        wide,
    ):
        yield from (text.encode(), text.replace(",", ";").replace(".", ",").encode())
    yield from (wide.encode("utf-16"), wide.encode("utf-8-sig"), gzip.compress(wide.encode()))


def generate_capture_seeds() -> Iterator[bytes]:
    yield from (path.read_bytes()[:2000] for path in MODEL_FILES[0].parent.glob("*.capture"))
    serial = [Record(n / 10, RIG_CODE, simulate_stream(0.2, seed=n)) for n in range(3)]
    for records in (serial, *generate_records()):
        yield RECORD_SEPARATOR.join(struct.pack("<dH", r.arrival, r.kind) + r.data for r in records)


def generate_model_seeds() -> Iterator[bytes]:
    rng = np.random.default_rng(0)
    yield from (bytes([index % len(MODELS)]) + rng.bytes(11) for index in range(1000))
    yield from (*UNPACKED, *(path.read_bytes() for path in MODEL_FILES))


def generate_mqtt_seeds() -> Iterator[bytes]:
    for records in generate_records():
        yield RECORD_SEPARATOR.join(bytes([8 + CODES.index(r.kind)]) + r.data for r in records)


def generate_udp_seeds() -> Iterator[bytes]:
    reports = (m for m in wire.Decoder().feed(simulate_stream(0.3)) if isinstance(m, wire.Report))
    yield RECORD_SEPARATOR.join(map(encode_datagram, reports))
    yield from (SUBSCRIBE.encode(), encode_datagram(wire.Heartbeat("A" * 16)))


TRAFFIC = RigStreamDecoder(Counter(), SITE).extract_reports(
    wire.Decoder().feed(simulate_stream(0.8)), None
)
UNPACKED = [zlib.decompress(path.read_bytes()[len(MODEL_FORMAT.header) :]) for path in MODEL_FILES]
TARGETS: dict[str, tuple[Callable[[bytes], None], Callable[[], Iterator[bytes]]]] = {
    "frames": (fuzz_frames, generate_frame_seeds),
    "tables": (fuzz_recording, generate_table_seeds),
    "captures": (fuzz_captures, generate_capture_seeds),
    "models": (fuzz_models, generate_model_seeds),
    "mqtt": (fuzz_mqtt, generate_mqtt_seeds),
    "udp": (fuzz_udp, generate_udp_seeds),
    **fuzz_files.TARGETS,
}


def run_fuzz_round(
    name: str, seconds: float, findings_directory: Path, results: SimpleQueue[Counter[str]]
) -> None:
    """Fuzz target `name` for `seconds`, put the outcome counts in `results`, and exit."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    end, outcomes = time.monotonic() + seconds, Counter[str]()

    def run_input(data: bytes) -> None:
        try:
            TARGETS[name][0](data)
            outcomes["accepted"] += 1
        except InputError:
            outcomes["rejected"] += 1
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            kind = f"{name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if not outcomes[kind]:
                (findings_directory / kind).write_bytes(data)
                traceback.print_exc()
            outcomes[kind] += 1
        if time.monotonic() > end:
            results.put(outcomes)
            os._exit(0)  # libFuzzer treats any other exit as a crash

    flags = "-timeout=60", "-max_len=8192", f"-artifact_prefix={findings_directory}/"
    atheris.Setup([sys.argv[0], *flags, str(findings_directory / f"{name}-corpus")], run_input)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--findings", type=Path, default=Path("data/fuzz"), metavar="DIRECTORY")
    options = parser.parse_args()
    (corpus := options.findings / f"{options.target}-corpus").mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(TARGETS[options.target][1]()):
        (corpus / f"seed-{index}").write_bytes(seed)
    context, outcomes = get_context("fork"), Counter[str]()
    end, results = time.monotonic() + options.seconds, context.SimpleQueue()
    while (remaining_s := end - time.monotonic()) > 0:
        arguments = options.target, min(remaining_s, ROUND_S), options.findings, results
        (process := context.Process(target=run_fuzz_round, args=arguments)).start()
        process.join()
        outcomes += Counter(["hang or crash"]) if process.exitcode else results.get()
    print(f"{options.target}: {outcomes.total():,} executions: {dict(outcomes)}")
    print(f"{os.times().children_user + os.times().children_system:.0f} s of processor")
    sys.exit(bool(outcomes.keys() - {"accepted", "rejected"}))


if __name__ == "__main__":
    main()
