import pytest
import torch
import torch.distributed as dist

from learners.learner import Learner
from learners.messages import LearnerSpec
from marl.config.training import TrainConfig
from tests.learners.trees import ROLES


@pytest.fixture(scope="package")
def learner_factory(model):
    """Initialize a single-rank process group in this process, and yield a factory of learners that use it."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def create_learner(architecture="llama", dtype="float32", memory_fraction=0.0, **train_settings):
        spec = LearnerSpec(model(architecture), dtype, TrainConfig(**train_settings), ROLES, 512, memory_fraction)
        return Learner(spec)

    yield create_learner
    dist.destroy_process_group()
