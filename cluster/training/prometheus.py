"""Exports a run's latest metrics to Prometheus. Ray serves them as `ray_marl_*` from the driver's node."""

import re
from urllib.parse import quote

from ray.util.metrics import Gauge

from marl.records import Metrics
from marl.reporting.trackers import select_numeric_metrics


class PrometheusExporter:
    """Sets gauges whose label `run` is `run_name`. It requires a connection to Ray."""

    def __init__(self, run_name: str) -> None:
        self._run_name = run_name
        self._gauges: dict[str, Gauge] = {}

    def export_metrics(self, metrics: Metrics) -> None:
        """Set a gauge for each numeric metric."""
        for name, value in select_numeric_metrics(metrics).items():
            self._set_gauge(name, value)

    def export_pool_status(self, pool_name: str, ready_count: int, pending_count: int, load: float) -> None:
        """Set the gauges for a pool's replica counts and total load."""
        self._set_gauge("pool/ready", ready_count, pool=pool_name)
        self._set_gauge("pool/pending", pending_count, pool=pool_name)
        self._set_gauge("pool/load", load, pool=pool_name)

    def _set_gauge(self, metric_name: str, value: float, **labels: str) -> None:
        # Ray rejects non-ASCII names and labels, but roles and run directories can have any name.
        gauge_name = "marl_" + re.sub(r"\W", "_", metric_name, flags=re.ASCII)
        tags = {key: quote(text) for key, text in {"run": self._run_name, **labels}.items()}
        if gauge_name not in self._gauges:
            self._gauges[gauge_name] = Gauge(gauge_name, "See marl's docs/metrics.md.", tuple(tags))
        self._gauges[gauge_name].set(value, tags)
