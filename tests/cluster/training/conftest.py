import pytest
import torch


@pytest.fixture(scope="package")
def ray_cluster(start_forking_ray):
    """A local Ray instance that all training runs of this package share."""
    with start_forking_ray(torch.cuda.device_count()):
        yield
