"""`/metrics` and `/healthz` of a running service, parsed with the Prometheus client library."""

import re
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from blepos.service.mqtt.embedded_broker import reserve_port
from tests.support import ROOT, wait_until


def http_get(address, path):
    try:
        with build_opener(ProxyHandler({})).open(f"http://{address}{path}") as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()
    except URLError:
        return None


def test_metrics_and_healthz_reflect_service_state(harness):
    def get_samples(name):
        families = text_string_to_metric_families(http_get(address, "/metrics")[1])
        return {
            (*s.labels.values(),): s.value for f in families for s in f.samples if s.name == name
        }

    address = f"127.0.0.1:{reserve_port()}"
    harness.start_service(config=f'web.listen = "{address}"\ntags.wallet.id = "c0de00000001"')
    causes = "the broker is not connected\nserial port 1 is not open\n"
    wait_until(lambda: http_get(address, "/healthz") == (503, causes))
    assert get_samples("blepos_healthy") == get_samples("blepos_broker_connected") == {(): 0}
    assert get_samples("blepos_port_connected") == {(str(harness.serial_link),): 0}
    assert get_samples("blepos_port_answers_commands") == {}

    harness.start_broker()
    harness.start_simulator("--tags", 2)
    wait_until(
        lambda: (
            http_get(address, "/healthz") == (200, "ok\n")
            and get_samples("blepos_anchor_loss_ratio")
        )
    )
    for name in ("healthy", "broker_connected", "broker_connections_total", "model_loaded", "tags"):
        assert get_samples(f"blepos_{name}") == {(): 1}
    assert 0 < len(harness.get_positions()) <= get_samples("blepos_positions_total")[()]
    assert get_samples("blepos_dropped_total")["unlisted_tag",] > 0
    assert get_samples("blepos_port_connected") == {(str(harness.serial_link),): 1}
    anchor = "000D6F000E29384D", "south-west"
    assert get_samples("blepos_anchor_alive")[anchor] == 1
    assert get_samples("blepos_anchor_reports_per_second")[anchor] > 0
    assert abs(get_samples("blepos_anchor_clock_offset_seconds")[anchor]) < 60
    assert get_samples("process_resident_memory_bytes")[()] > 10e6
    assert get_samples("process_cpu_seconds_total")[()] > 0

    text = http_get(address, "/metrics")[1]
    assert not re.search("wallet|c0de|kitchen|hall|office|meeting|workshop", text)
    documented_names = re.findall(r"blepos_\w+", (ROOT / "docs/mqtt.md").read_text())
    assert {*re.findall(r"# TYPE (blepos_\w+)", text)} == {*documented_names}


def test_healthz_fails_only_when_all_anchors_are_inactive(harness):
    address = f"127.0.0.1:{reserve_port()}"
    harness.start_broker()
    harness.publish("blepos/reading/attic/status", "offline", retain=True)
    (config := harness.directory / "blepos.toml").write_text(f'web.listen = "{address}"')
    harness.start_blepos("run", "--config", config, "--readings", "--mqtt", harness.url)
    wait_until(lambda: http_get(address, "/healthz") == (503, "every anchor is silent\n"))
    harness.publish("blepos/reading/cellar/status", "online")
    wait_until(lambda: http_get(address, "/healthz") == (200, "ok\n"))
