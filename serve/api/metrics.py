"""The server's Prometheus metrics."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class ServerMetrics:
    """Request, token and replica metrics, in a private registry so that one process can run several servers."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        self.requests_in_flight = Gauge(
            "marl_requests_in_flight", "Requests that count toward serve.requests.", registry=registry
        )
        self._request_counter = Counter("marl_requests", "Completed requests.", ["route", "status"], registry=registry)
        self._latency_histogram = Histogram(
            "marl_request_seconds",
            "Latency of requests with status 200.",
            ["route"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._token_counter = Counter("marl_tokens", "Tokens of all roles.", ["kind"], registry=registry)
        self._replica_gauge = Gauge("marl_replicas", "Running replicas.", ["version", "deployment"], registry=registry)

    def record_request(self, route: str, status: int, elapsed_seconds: float) -> None:
        """Count a completed request, and record its latency if `status` is 200."""
        self._request_counter.labels(route, status).inc()
        if status == 200:
            self._latency_histogram.labels(route).observe(elapsed_seconds)

    def record_tokens(self, prompt_tokens: int, reply_tokens: int) -> None:
        self._token_counter.labels("prompt").inc(prompt_tokens)
        self._token_counter.labels("reply").inc(reply_tokens)

    def render_text(self, version: str, replica_counts: Mapping[str, int]) -> bytes:
        """Return all metrics in Prometheus's text format. `replica_counts` is keyed by deployment name."""
        self._replica_gauge.clear()
        for deployment_name, replica_count in replica_counts.items():
            self._replica_gauge.labels(version, deployment_name).set(replica_count)
        return generate_latest(self._registry)
