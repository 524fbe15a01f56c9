"""The declared dependencies, their locks, and downloads with the locked HTTP client."""

import ast
import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import mock_server as sites
from tests.conftest import ROOT
from tests.locks import read_lock

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
DISTRIBUTIONS = {"fla": "flash-linear-attention", "faiss": "faiss-cpu", "yaml": "pyyaml", "triton": "torch"}
"""By module, where the names differ. Triton must be the version that torch requires."""


def list_requirements(*extras):
    """Return the core requirements and those of `extras`, with references to marl's own extras expanded."""
    requirements = []
    for line in [*PYPROJECT["project"]["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]:
        requirement = Requirement(line)
        requirements += list_requirements(*requirement.extras) if requirement.name == "marl-agents" else [requirement]
    return requirements


def test_every_imported_package_is_declared():
    modules = set()
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    third_party = modules - sys.stdlib_module_names - set(PACKAGES)
    imported = {canonicalize_name(DISTRIBUTIONS.get(module, module)) for module in third_party}
    declared = {
        canonicalize_name(requirement.name) for requirement in list_requirements("all", "gpu", "flash", "verifiers")
    }
    assert imported - declared == set()


@pytest.mark.parametrize(
    ("file_name", "extras"), [("constraints.txt", ["dev"]), ("constraints-gpu.txt", ["dev", "gpu"])]
)
def test_a_lock_pins_the_requirements_and_their_dependencies_without_addresses(file_name, extras):
    assert "://" not in (ROOT / file_name).read_text()
    versions = read_lock(file_name)
    requirements = list_requirements(*extras)
    for distribution in metadata.distributions():
        if versions.get(canonicalize_name(distribution.name)) == distribution.version:
            requirements += map(Requirement, distribution.requires or ())
    for requirement in requirements:
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            version = versions.get(canonicalize_name(requirement.name))
            assert version and requirement.specifier.contains(version, prereleases=True), f"{requirement}: make lock"


def test_only_the_locked_minor_release_of_ray_is_allowed():
    major, minor, _ = read_lock("constraints.txt")["ray"].split(".")
    (ray,) = (requirement for requirement in list_requirements() if requirement.name == "ray")
    assert not ray.specifier.contains(f"{major}.{int(minor) + 1}.0")


def test_a_model_downloads_with_hub_timeouts_that_overflow_epoll(tmp_path, monkeypatch):
    commit, content = "c" * 40, "{}"
    headers = {"ETag": "a" * 40, "X_Repo_Commit": commit, "Content_Length": len(content)}
    monkeypatch.setattr(
        sites.MockRequestHandler, "do_HEAD", lambda handler: sites.make_response(**headers)(handler), raising=False
    )
    with sites.MockServer() as hub:
        tree = [{"type": "file", "path": "config.json", "size": len(content), "oid": "a" * 40}]
        hub.set_route("/api/models/me/tiny/revision/main", sites.make_response({"id": "me/tiny", "sha": commit}))
        # The overflow is in connecting, so the request for the file must not reuse this connection.
        hub.set_route(f"/api/models/me/tiny/tree/{commit}", sites.make_response(tree, Connection="close"))
        hub.set_route(f"/me/tiny/resolve/{commit}/config.json", sites.make_response(content))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment |= {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000", "no_proxy": "*"}
        script = "from marl.models.hub import ModelFiles\n"
        script += "print(ModelFiles('me/tiny', 'absent', None).ensure_local_directory())"
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, timeout=60)
    assert Path(output.strip(), "config.json").read_text() == content
