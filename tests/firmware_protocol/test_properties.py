"""Property-based tests of message encoding and stream decoding."""

from itertools import pairwise

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from firmware_protocol import READY, Command, Decoder, Heartbeat, Packet, Prompt, Report, encode
from firmware_protocol.commands import ASK_EUI, ASK_NETWORK, BROADCAST, CommandDecoder
from firmware_protocol.logger import DAY_MS, LogRow, decode_datagram, encode_datagram
from firmware_protocol.messages import pack, unpack

fast_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)


def lists_of_four(values):
    return st.lists(values, min_size=4, max_size=4)


uint64s = st.integers(0, 2**64 - 1)
euis = uint64s.map("{:016X}".format)
modes = st.integers(0, 1)
channels, rssi_lists = lists_of_four(st.integers(0, 2)), lists_of_four(st.integers(-128, -1))
# Bytes that are delimiters outside a payload must be treated as data inside one.
addresses = uint64s | st.just(int.from_bytes(b">\r\nOK\r\n\x11", "little"))
clocks = st.integers(0, 2**32 - 1)
reports = st.builds(
    Report, euis, addresses, clocks, channels.map(tuple), rssi_lists.map(tuple), modes
)
anchor_messages = reports | st.builds(Heartbeat, euis, modes)
headers = st.sampled_from(["BCAST:000D6F000E286A5D", "MCAST:000D6F000E286A5D", "RX:0000,C091"])
packets = st.builds(Packet, headers, st.binary(max_size=82))
texts = ["OK", "ERROR:A1", "SEQ:0F", "+N=NoPAN", "+N=COO,20,3,1A2B,00FF", "000D6F000E286A5D"]
prompts = st.sampled_from([READY, *map(Prompt, texts)])
messages = anchor_messages | packets | prompts
hops = st.none() | st.tuples(st.integers(-100, 0), st.integers(0, 255))
frames = st.builds(encode, messages, hops)
truncated_frames = st.builds(
    lambda frame, size: frame[: size % (len(frame) - 2)],
    st.builds(encode, anchor_messages, hops),
    st.integers(0, 100),
)
noise = st.binary(max_size=40) | st.sampled_from([b"\r", b"\n", b"\r\n", b"\r\nUCAST:", b"x" * 300])
commands = st.builds(Command, st.sampled_from(["BFA", "BFE", "BFD", "BTR", "BRP", "BSP"]), uint64s)
split_offsets = st.lists(st.integers(0, 1000), max_size=8)


def generate_chunkings(stream, offsets):
    """Yield `stream` as one chunk, split at `offsets`, and split into single bytes."""
    sorted_offsets = sorted(offset % (len(stream) + 1) for offset in offsets)
    for boundaries in ([], sorted_offsets, range(len(stream))):
        yield [stream[a:b] for a, b in pairwise([0, *boundaries, len(stream)])]


def feed_chunks(decoder, chunks):
    return [message for chunk in chunks for message in decoder.feed(chunk)]


@fast_settings
@given(anchor_messages)
def test_payloads_and_datagrams_round_trip(message):
    assert unpack(message.sender, pack(message)) == message
    assert decode_datagram(encode_datagram(message)) == message


@fast_settings
@given(st.lists(messages, max_size=6), hops)
def test_frames_round_trip(sent, hop):
    decoder = Decoder()
    assert decoder.feed(b"".join(encode(message, hop) for message in sent)) == sent
    assert (decoder.bad_frames, decoder.skipped_bytes) == (0, 0)


@fast_settings
@given(
    st.lists(st.one_of(frames, truncated_frames, noise), max_size=8).map(b"".join), split_offsets
)
def test_any_split_gives_the_same_messages_and_counts(stream, offsets):
    outcomes = []
    for chunks in generate_chunkings(stream, offsets):
        decoder = Decoder()
        outcomes.append((feed_chunks(decoder, chunks), decoder.bad_frames, decoder.skipped_bytes))
    assert outcomes[0] == outcomes[1] == outcomes[2]


@fast_settings
@given(st.lists(st.tuples(truncated_frames | noise, anchor_messages), max_size=6))
def test_noise_and_truncated_frames_lose_no_valid_frame(pairs):
    stream = b"".join(damage + encode(message) for damage, message in pairs)
    # A truncated frame is detected only once its declared length has been received.
    decoded = iter(Decoder().feed(stream + b"\r\n" * 50))
    assert all(message in decoded for _, message in pairs)


@fast_settings
@given(st.lists(commands | st.sampled_from([ASK_EUI, ASK_NETWORK]), max_size=6), split_offsets)
def test_host_stream_round_trips_for_any_chunking(requested_commands, offsets):
    sent = []
    for requested in requested_commands:
        sent += [BROADCAST, requested] if isinstance(requested, Command) else [requested]
    for chunks in generate_chunkings(b"".join(command.encode() for command in sent), offsets):
        assert feed_chunks(CommandDecoder(), chunks) == sent


@fast_settings
@given(commands)
def test_commands_round_trip_as_datagrams(command):
    assert decode_datagram(command.encode()) == command


@fast_settings
@given(
    st.builds(
        LogRow,
        st.integers(0, DAY_MS - 1),
        uint64s,
        lists_of_four(st.integers(1, 2**64 - 1).map("{:X}".format)),
        lists_of_four(channels).map(tuple),
        lists_of_four(rssi_lists).map(tuple),
    )
)
def test_log_rows_round_trip(row):
    assert LogRow.parse(row.format().removesuffix("\r\n").split(",")) == row
