"""Exporting metrics as Ray gauges."""

from ray.util.metrics import Gauge

from cluster.training.prometheus import PrometheusExporter


def test_non_ascii_names_and_labels_are_escaped_for_ray(monkeypatch):
    exported = {}
    set_gauge = Gauge.set

    def set_and_record(gauge, value, tags):
        set_gauge(gauge, value, tags)
        exported[gauge.info["name"]] = (value, tags)

    monkeypatch.setattr(Gauge, "set", set_and_record)
    exporter = PrometheusExporter("été")
    exporter.export_metrics({"eval/f1": 0.5, "logprob_gap": None, "rôle/turns": 2})
    exporter.export_pool_status("rôle", ready_count=1, pending_count=2, load=0.75)
    run_tags = {"run": "%C3%A9t%C3%A9"}
    pool_tags = run_tags | {"pool": "r%C3%B4le"}
    assert exported == {
        "marl_eval_f1": (0.5, run_tags),
        "marl_r_le_turns": (2, run_tags),
        "marl_pool_ready": (1, pool_tags),
        "marl_pool_pending": (2, pool_tags),
        "marl_pool_load": (0.75, pool_tags),
    }
