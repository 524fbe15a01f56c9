import copy
import functools
import gzip
import json
import re
import shlex
import shutil
import subprocess
import sys

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from tests.conftest import ROOT, SHARED_DATA
from tests.k8s.commands import EXTRAS, GPU_LOCK, RAY, check_roles, parse_ray_command, parse_train_command
from tests.locks import read_lock

DIRECTORIES = sorted(path.parent.name for path in ROOT.glob("k8s/*/kustomization.yaml"))


@functools.cache
def build_manifests(directory):
    if not shutil.which("kustomize"):
        pytest.skip("needs kustomize")
    built = subprocess.run(["kustomize", "build", ROOT / "k8s" / directory], capture_output=True, check=True)
    return {resource["kind"]: resource for resource in yaml.safe_load_all(built.stdout)}


def make_closed_object_schema(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def make_strict_schema(schema):
    """Return `schema` with unknown fields forbidden, as under `kubectl apply --validate=strict`."""
    if "properties" in schema:
        schema = schema | make_closed_object_schema(
            **{name: make_strict_schema(child) for name, child in schema["properties"].items()}
        )
    inner = {
        key: make_strict_schema(schema[key])
        for key in ("items", "additionalProperties")
        if isinstance(schema.get(key), dict)
    }
    return schema | inner


def get_field_schema(schema, path):
    for name in path.split("."):
        schema = schema.get("items", schema)["properties"][name]
    return schema


@functools.cache
def load_spec_schema(kind):
    """Return the schema of a `kind`'s spec. KubeRay's schemas embed those of volume claims and network policies."""
    if kind == "PersistentVolumeClaim":
        return get_field_schema(
            load_spec_schema("RayCluster"), "headGroupSpec.template.spec.volumes.ephemeral.volumeClaimTemplate.spec"
        )
    if kind == "NetworkPolicy":
        rules = get_field_schema(load_spec_schema("RayCluster"), "networkPolicy.head.ingressRules")
        types = {"items": {"enum": ["Ingress", "Egress"]}}
        return make_closed_object_schema(
            ingress=rules, podSelector=get_field_schema(rules, "from.podSelector"), policyTypes=types
        )
    if not (path := SHARED_DATA / "kuberay" / f"ray.io_{kind.lower()}s.yaml.gz").exists():
        pytest.skip("needs KubeRay's schemas")
    versions = yaml.load(gzip.decompress(path.read_bytes()), yaml.CSafeLoader)["spec"]["versions"]
    return make_strict_schema(
        get_field_schema(
            next(version for version in versions if version["name"] == "v1")["schema"]["openAPIV3Schema"], "spec"
        )
    )


def validate_resource(resource):
    version = {"PersistentVolumeClaim": "v1", "NetworkPolicy": "networking.k8s.io/v1"}.get(
        resource["kind"], "ray.io/v1"
    )
    name = make_closed_object_schema(name={"type": "string"})
    schema = make_closed_object_schema(
        apiVersion={"enum": [version]}, kind={}, metadata=name, spec=load_spec_schema(resource["kind"])
    )
    jsonschema.Draft4Validator(schema).validate(resource)


def get_pod_groups():
    spec = build_manifests("cluster")["RayCluster"]["spec"]
    return {"head": spec["headGroupSpec"]} | {group["groupName"]: group for group in spec["workerGroupSpecs"]}


@pytest.mark.parametrize("directory", DIRECTORIES)
def test_every_resource_validates_strictly(directory):
    assert build_manifests(directory)
    for resource in build_manifests(directory).values():
        validate_resource(resource)


@pytest.mark.parametrize(
    ("valid_name", "misspelled_name"),
    [("shutdownAfterJobFinishes", "shutdownAfterJobFinished"), ("authOptions", "authOption"), ("procMount", "proc")],
)
def test_misspelled_field_is_rejected(valid_name, misspelled_name):
    with pytest.raises(jsonschema.ValidationError, match=f"'{misspelled_name}' was unexpected"):
        validate_resource(json.loads(json.dumps(build_manifests("job")["RayJob"]).replace(valid_name, misspelled_name)))


def test_job_embeds_the_cluster_retries_and_shuts_down():
    assert build_manifests("job").keys() == {"RayJob"}  # deleting it must not delete the storage
    job = build_manifests("job")["RayJob"]["spec"]
    assert job["rayClusterSpec"] == build_manifests("cluster")["RayCluster"]["spec"]
    assert job["backoffLimit"] > 0 and job["shutdownAfterJobFinishes"]


def test_the_jobs_command_parses_and_keeps_its_files_on_shared_storage():
    config = parse_train_command(shlex.split(build_manifests("job")["RayJob"]["spec"]["entrypoint"]))
    assert config.cluster.node_roles and config.cluster.gpus > config.learner.ranks
    assert sum(pool.max for pool in config.pools.values()) <= get_pod_groups()["rollout"]["maxReplicas"]
    for group in get_pod_groups().values():
        pod = group["template"]["spec"]
        (ray,) = pod["containers"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in ray["volumeMounts"]}
        claim = build_manifests("shared")["PersistentVolumeClaim"]["metadata"]["name"]
        assert mounts["/shared"]["persistentVolumeClaim"]["claimName"] == claim
        assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
        cache = next(variable["value"] for variable in ray["env"] if variable["name"] == "MARL_CACHE")
        assert all(path.startswith("/shared/") for path in (cache, config.run.dir, config.data.train))


def test_ray_start_and_rays_autoscaler_read_the_same_roles():
    cluster = copy.deepcopy(build_manifests("cluster")["RayCluster"])
    cluster["metadata"]["namespace"] = "default"
    node_types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    check_roles([node_type["resources"] for node_type in node_types.values()])
    for name, group in get_pod_groups().items():
        # KubeRay writes the parameters into a shell command, and "true" as a bare flag.
        flags = (
            f"--{key}" if value == "true" else f"--{key}={value}" for key, value in group["rayStartParams"].items()
        )
        roles = json.loads(parse_ray_command(shlex.split(f"ray start {' '.join(flags)}"))["resources"])
        scaled = node_types["headgroup" if name == "head" else name]["resources"]
        assert roles == {role: units for role, units in scaled.items() if role.startswith("marl_")}


def test_pods_are_restricted_and_only_tools_are_unconfined():
    spec = build_manifests("cluster")["RayCluster"]["spec"]
    assert spec["authOptions"] == {"mode": "token"} and spec["autoscalerOptions"]["version"] == "v2"
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP" and "enableIngress" not in spec["headGroupSpec"]
    selected_labels = build_manifests("shared")["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
    for name, group in get_pod_groups().items():
        pod = group["template"]["spec"]
        security = pod["containers"][0]["securityContext"]
        assert selected_labels.items() <= group["template"]["metadata"]["labels"].items()
        assert pod["securityContext"]["runAsNonRoot"] and not security["allowPrivilegeEscalation"]
        assert "restartPolicy" not in pod  # the autoscaler's v2 requires none
        assert ("Unconfined" in str(security)) == (pod.get("hostUsers") is False) == (name == "tools")


def test_image_matches_the_manifests():
    dockerfile = (ROOT / "k8s" / "Dockerfile").read_text()
    arguments = dict(re.findall(r"^ARG (\w+)=(.*)", dockerfile, re.MULTILINE))
    assert f"--constraint /source/{GPU_LOCK}" in dockerfile
    assert f"!{GPU_LOCK}" in (ROOT / ".dockerignore").read_text().splitlines()
    assert arguments["VLLM"] == read_lock(GPU_LOCK)["vllm"]
    assert build_manifests("cluster")["RayCluster"]["spec"]["rayVersion"] == RAY
    assert set(arguments["EXTRAS"].split(",")) <= EXTRAS
    for group in get_pod_groups().values():
        pod = group["template"]["spec"]
        assert f"USER {pod['securityContext']['runAsUser']}:" in dockerfile
        assert f"k8s/drain.py {pod['containers'][0]['lifecycle']['preStop']['exec']['command'][1]}" in dockerfile


DRIVER = """
import pathlib, signal, sys, time
def save(*_):
    time.sleep(0.3)
    pathlib.Path("saved").touch()
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
print(flush=True)
time.sleep(30)
"""
CONTAINER = """
"$0" marl train quickstart &
(exec -a ray::LearnerActor bash -c 'echo; until [ -e saved ]; do sleep 0.1; done; sleep 0.5; : > learned') &
(exec -a ray::IDLE sleep 30) &
read -r; kill $(jobs -rp)
"""


def test_a_pod_that_is_deleted_saves_first_and_waits_for_its_actors(tmp_path):
    (tmp_path / "marl").write_text(DRIVER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["bash", "-c", CONTAINER, sys.executable], cwd=tmp_path, **pipes) as container:
        container.stdout.readline(), container.stdout.readline()
        subprocess.run([sys.executable, ROOT / "k8s" / "drain.py", str(container.pid)], check=True, timeout=20)
        assert (tmp_path / "saved").exists() and (tmp_path / "learned").exists()
        assert container.poll() is None
