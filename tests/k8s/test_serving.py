import pytest
import yaml
from ray._common.utils import import_attr
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve._private.build_app import build_app
from ray.serve.schema import ServeDeploySchema

import marl
from marl.config import load_config
from marl.runs.export_directory import write_team_files
from tests.conftest import ROOT
from tests.k8s.test_manifests import build_manifests


@pytest.fixture
def export(model, tmp_path, monkeypatch):
    settings = {"model": model(), "search": {"corpus": "encyclopedia"}, "engine": {"kind": "transformers"}}
    write_team_files(load_config(settings | {"cluster": {"gpus": 0}}), 1, tmp_path, lambda done: None)
    monkeypatch.setenv("MARL_API_KEY", "a-key-for-these-tests")
    return str(tmp_path)


def build_deployments(text, **arguments):
    """Return the deployments of the Serve config `text` by name, as Serve's controller builds them."""
    (application_schema,) = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
    application = call_user_app_builder_with_args_if_necessary(
        import_attr(application_schema.import_path), application_schema.args | arguments
    )
    return {
        deployment.name: deployment for deployment in build_app(application, name=application_schema.name).deployments
    }


def test_serve_config_builds_a_deployment_for_each_pool_and_requires_a_key(export, monkeypatch):
    text = (ROOT / "k8s" / "serve.yaml").read_text()
    assert ServeDeploySchema.model_validate(yaml.safe_load(text)).http_options.host == "127.0.0.1"
    built = build_deployments(text, export=export)
    assert built.keys() == {"marl.front", "rollout", "tools", "system1", "system2"}
    sizes = built["system1"]._deployment_config.autoscaling_config
    assert (sizes.min_replicas, sizes.max_replicas) == (1, 4) and built["marl.front"].max_queued_requests > 256
    monkeypatch.delenv("MARL_API_KEY")
    with pytest.raises(marl.UserError, match="MARL_API_KEY"):
        build_deployments(text, export=export)


def test_each_deployment_of_the_service_has_pods_that_fit_it(export, monkeypatch):
    service = build_manifests("service")["RayService"]["spec"]
    cluster = service["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):  # Serve builds on any node
        assert group["template"]["spec"]["containers"][0]["env"][-1]["name"] == "MARL_EXPORT"
    monkeypatch.setenv("MARL_EXPORT", export)
    for name, deployment in build_deployments(service["serveConfigV2"]).items():
        (role,) = deployment.ray_actor_options["resources"]
        (group,) = (spec for spec in cluster["workerGroupSpecs"] if role in spec["rayStartParams"]["resources"])
        gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu", 0))
        assert deployment.ray_actor_options["num_gpus"] == gpus == name.startswith("system")
    assert service["rayClusterDeletionDelaySeconds"] > load_config({"model": ""}).serve.seconds
