import pytest


@pytest.fixture(scope="package")
def local_ray(start_forking_ray):
    """One local Ray for all tests of this package."""
    with start_forking_ray():
        yield
