"""Reads the lock files that `make lock` generates."""

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import ROOT


def read_lock(file_name):
    """Return the version that the lock pins for each package, on this platform and version of Python."""
    lines = (ROOT / file_name).read_text().splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {
        canonicalize_name(requirement.name): str(requirement.specifier).removeprefix("==")
        for requirement in requirements
        if requirement.marker is None or requirement.marker.evaluate()
    }
