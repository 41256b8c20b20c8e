"""Inputs crafted to exhaust resources or leak secrets, run under memory and CPU limits."""

import gzip
import os
import resource
import zlib
from pathlib import Path

import msgspec
import pytest

from blepos.cli import main
from blepos.sim.privacy import IRK
from blepos.storage.formats import MODEL_FORMAT
from tests.support import DEMO_MODEL, DEMO_SITE, ROOT, run_blepos

HEADER = "time,tag,anchor,rssi,x,y\n"
SMALL_MODEL = ROOT / "tests/formats/forest-1.model"
RECORDING_COMMAND = f"replay bad --model {SMALL_MODEL}"
MODEL_COMMAND = f"replay {ROOT}/tests/formats/1.capture --model bad"
CONFIG_COMMAND = "run --config bad"
SITE_COMMAND = "export table --as readings --output out --site bad"


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_AS, (400_000_000,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)


def make_model_decompression_bomb():
    compressor = zlib.compressobj()
    first_block = compressor.compress(bytes(10**6)) + compressor.flush(zlib.Z_FULL_FLUSH)
    repeated_block = compressor.compress(bytes(10**6)) + compressor.flush(zlib.Z_FULL_FLUSH)
    return MODEL_FORMAT.header + first_block + repeated_block * 600


def make_model_with_oversized_shape():
    model = msgspec.msgpack.decode(
        zlib.decompress(SMALL_MODEL.read_bytes()[len(MODEL_FORMAT.header) :])
    )
    model["spots"] |= {"points": ("<f8", (0, 3), b""), "cell_dbm": ("<f2", (0, 4, 10**9, 3), b"")}
    return MODEL_FORMAT.header + zlib.compress(msgspec.msgpack.encode(model))


def make_table_with_too_many_anchors():
    return HEADER + "".join(f"1,t,n{number},-60,0,0\n" for number in range(1001))


CASES = {
    "model bomb": (MODEL_COMMAND, make_model_decompression_bomb, "250 times"),
    "model's shapes": (
        MODEL_COMMAND,
        make_model_with_oversized_shape,
        "antennas is over the limit",
    ),
    "endless line": (
        RECORDING_COMMAND,
        lambda: gzip.compress(b"x" * 10**7) * 400,
        "line 1: longer than",
    ),
    "gzip bomb": (
        RECORDING_COMMAND,
        lambda: gzip.compress(b"=BLL\n" + bytes(10**7)) * 400,
        "250 times",
    ),
    "anchors": (
        "export bad --as readings --output out",
        make_table_with_too_many_anchors,
        "limit of 1000 anchors",
    ),
    "huge TOML": (CONFIG_COMMAND, lambda: "#" * 3_000_000, "limit of 2,000,000 bytes"),
    "deep key": (CONFIG_COMMAND, lambda: "a." * 500_000 + "a = 1", "nested too deeply"),
    "deep array": (SITE_COMMAND, lambda: "a = " + "[" * 100_000, "nested too deeply"),
}


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "make_content", "expected_message"), CASES.values(), ids=CASES
)
def test_malicious_file_is_rejected_by_name_within_resource_limits(
    tmp_path, arguments, make_content, expected_message
):
    data = make_content()
    (tmp_path / "bad").write_bytes(data.encode() if isinstance(data, str) else data)
    result = run_blepos(*arguments.split(), preexec_fn=set_resource_limits)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert result.stderr.startswith("blepos: bad") and expected_message in result.stderr


@pytest.mark.parametrize(
    "arguments", [RECORDING_COMMAND, MODEL_COMMAND, SITE_COMMAND, "train bad --output out"]
)
@pytest.mark.parametrize("make_file", [os.mkfifo, lambda name: Path(name).symlink_to("/dev/zero")])
def test_device_or_named_pipe_is_rejected_without_opening(capsys, arguments, make_file):
    make_file("bad")
    assert main(arguments.split()) == 2
    assert "pipe" in capsys.readouterr().err


def test_shell_pipe_is_accepted_as_input():
    table = HEADER + "1,t,d6f0000000000,-60,0,0\n"
    assert (
        '"tag":"t"'
        in run_blepos("replay", "/dev/stdin", "--model", SMALL_MODEL, input=table).stdout
    )


def test_oversized_site_is_rejected(tmp_path, capsys):
    (tmp_path / "site").write_text(DEMO_SITE.read_text().replace("x = 15.0", "x = 9e6"))
    assert main(["train", "--site", "site", "--output", "out"]) == 2
    assert "over the limit of 2000 m" in capsys.readouterr().err


@pytest.mark.parametrize(
    "key",
    [
        IRK,
        IRK[:-1],
        f"irk:{IRK}",
        f"IRK:{IRK.upper()}0",
        f"irk:{IRK[:20]}",
        f"{IRK[:9]}o{IRK[10:]}",
        bytes.fromhex(IRK).hex(":"),
        "m305CqYQEDQFrchXozQC7A==",
        "irk:m305CqYQEDQFrchXozQC7A",
        "mqtt://me:hunter2hunter2@",
    ],
)
def test_error_messages_redact_secrets(tmp_path, capsys, key):
    (tmp_path / "table").write_text(HEADER + "1,t,south-west,-60,0,0\n")
    (tmp_path / "shifted").write_text(HEADER + f"{key},t,south-west,-60,0,0\n")
    (tmp_path / "config").write_text(
        f'"{key}" = 1\ntags.a.irk = "{key}!"\nserial = [{{port = "p", filter = "{key}", '
        f'mode = "{key}"}}]'
    )
    for arguments in (
        f"train table --output out --tag {key}",
        f"export table --as readings --output out --tag {key}",
        f"replay shifted --model {SMALL_MODEL}",
        "replay table --config config",
    ):
        assert main(arguments.split()) == 2
    with pytest.raises(SystemExit):
        main(["replay", "table", "--irk", key])
    assert key[-14:-4].lower() not in "".join(capsys.readouterr()).lower()


@pytest.mark.parametrize("key", [IRK, IRK[:-1], "m305CqYQEDQFrchXozQC7A=="])
def test_irk_in_tag_column_is_hashed_and_selectable(tmp_path, capsys, key):
    (tmp_path / "table").write_text(f"{HEADER}1,irk:{key},south-west,-60,0,0\n2,t,a,-60,0,0\n")
    assert main(["replay", "table", "--model", str(DEMO_MODEL)]) == 0
    assert main(f"export table --as readings --output out --tag irk:{key}".split()) == 0
    output = "".join(capsys.readouterr()) + (tmp_path / "out").read_text()
    assert (output.count("irk:"), key[:12] in output) == (3, False)
