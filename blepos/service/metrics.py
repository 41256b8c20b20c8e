"""The Prometheus `/metrics` endpoint. It reads the monitor's state and exposes no tag names."""

from collections.abc import Callable, Iterator

from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from blepos.service.monitor import Monitor
from blepos.service.topics import AnchorHealth, PortHealth

_PORT_GAUGES: dict[str, tuple[str, Callable[[PortHealth], float | None]]] = {
    "connected": ("Whether the serial port is open", lambda port: port.connected),
    "reports_per_second": ("Recent report rate", lambda port: port.reports_per_s),
    "load_ratio": ("The fraction of the UART's capacity in use", lambda port: port.uart_load),
    "answers_commands": ("Whether the coordinator broadcasts", lambda port: port.answers_commands),
}
_ANCHOR_GAUGES: dict[str, tuple[str, Callable[[AnchorHealth], float | None]]] = {
    "alive": ("Whether the anchor is active", lambda anchor: anchor.alive),
    "reports_per_second": ("Recent report rate", lambda anchor: anchor.reports_per_s),
    "loss_ratio": ("The fraction of its reports that were lost", lambda anchor: anchor.loss),
    "clock_offset_seconds": (
        "Its clock offset from the other anchors",
        lambda anchor: None if anchor.clock_offset_ms is None else anchor.clock_offset_ms / 1000,
    ),
    "drift_decibels": ("Its RSSI offset from the survey", lambda anchor: anchor.drift_db),
}


def render_metrics(monitor: Monitor) -> tuple[bytes, str]:
    """Return the response body and its content type. Must be called on the service's event loop."""
    return generate_latest(_MonitorCollector(monitor)), CONTENT_TYPE_LATEST


class _MonitorCollector(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_service_metrics()
        yield from self._collect_port_and_anchor_metrics()
        yield from ProcessCollector(registry=None).collect()

    def _collect_service_metrics(self) -> Iterator[Metric]:
        monitor, counters = self._monitor, self._monitor.get_counters()
        for name, description, value in [
            ("healthy", "Whether /healthz reports no failure", not monitor.get_failure_causes()),
            ("model_loaded", "Whether a model is loaded", counters.has_model),
            ("tags", "Tags currently detected", counters.tag_count),
            ("broker_connected", "Whether the broker is connected", monitor.is_broker_connected),
        ]:
            yield GaugeMetricFamily(f"blepos_{name}", description, value)
        for name, description, value in [
            ("positions", "Positions estimated", counters.position_count),
            (
                "broker_connections",
                "Connections made to the broker",
                counters.broker_connection_count,
            ),
        ]:
            yield CounterMetricFamily(f"blepos_{name}", description, value)
        dropped = CounterMetricFamily(
            "blepos_dropped", "Dropped items, by reason", labels=["reason"]
        )
        for reason, count in sorted(counters.dropped.items()):
            dropped.add_metric([reason], count)
        yield dropped

    def _collect_port_and_anchor_metrics(self) -> Iterator[Metric]:
        """Yield the gauges. An unknown value has no sample, since 0 would be a measurement."""
        monitor = self._monitor
        for name, (description, get_port_value) in _PORT_GAUGES.items():
            family = GaugeMetricFamily(f"blepos_port_{name}", description, labels=["port"])
            for port in monitor.health.serial if monitor.health else ():
                if (value := get_port_value(port)) is not None:
                    family.add_metric([port.port], value)
            yield family
        for name, (description, get_anchor_value) in _ANCHOR_GAUGES.items():
            family = GaugeMetricFamily(
                f"blepos_anchor_{name}", description, labels=["anchor", "name"]
            )
            for anchor in monitor.anchors.values():
                if (value := get_anchor_value(anchor)) is not None:
                    family.add_metric([anchor.id, anchor.name], value)
            yield family
