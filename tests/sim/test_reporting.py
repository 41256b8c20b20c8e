import numpy as np
import pytest

from blepos.core.records import Location, Report
from blepos.sim.reporting import REPORTING_POLICIES


def create_packets(get_rssi, seconds=130, anchors="a"):
    return [
        Report(time, time - 0.01, "tag", anchor, [2, 1], [get_rssi(time), -50], Location(1, 2))
        for time in np.arange(0, seconds, 0.25).tolist()
        for anchor in anchors
    ]


def collect_messages(name, *arguments, **options):
    return REPORTING_POLICIES[name](0).process_reports(create_packets(*arguments, **options))


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [
        ("espresense", 26),
        ("espresense-v3", 26),
        ("openmqttgateway", 2),
        ("openmqttgateway-fast", 118),
        ("theengs", 303),
    ],
)
def test_each_receiver_has_own_phase_independent_of_batching(name, expected_count):
    reports, policy = create_packets(lambda _: -70, anchors="ab"), REPORTING_POLICIES[name](0)
    messages = policy.process_reports(reports[:333]) + policy.process_reports(reports[333:])
    assert messages == REPORTING_POLICIES[name](0).process_reports(reports)
    a, b = ([m.time for m in messages if m.anchor == anchor] for anchor in "ab")
    assert len(a) == pytest.approx(expected_count, abs=1, rel=0.03)
    assert a != b
    last, mean_over_s = messages[-1], 15 * (name == "espresense")
    assert last == Report(
        last.time, last.time, "tag", last.anchor, [0], [-70], (1, 2, None), mean_over_s
    )


def test_espresense_4_sends_inlier_mean_and_version_3_sends_last_packet():
    def get_rising_rssi(time):
        return -30 if time % 7 == 0 else -70 + time / 10

    for mean, packet in zip(
        collect_messages("espresense", get_rising_rssi),
        collect_messages("espresense-v3", get_rising_rssi),
        strict=True,
    ):
        assert packet.rssi_dbm == [round(get_rising_rssi(packet.time))]
        if mean.time > 15:
            assert mean.rssi_dbm[0] == pytest.approx(-70 + (mean.time - 7.5) / 10, abs=0.05)


def test_espresense_reports_early_on_movement_and_drops_distant_tags():
    moving = collect_messages("espresense", lambda time: -95 + abs(time % 60 - 30))
    assert len(moving) > 1.3 * len(collect_messages("espresense", lambda _: -80))
    assert not collect_messages("espresense", lambda _: -99)
    assert collect_messages("theengs", lambda _: -99)
    assert not collect_messages("theengs", lambda _: -110)
