"""Moving a learner's state to the host and back."""

import pytest
import torch

from learners.offload import HostOffload
from tests.learners.trees import make_random_samples, pack_samples


@pytest.mark.parametrize("memory_fraction", [0.0, pytest.param(0.2, marks=pytest.mark.gpu)])
def test_offloaded_learner_holds_no_state_and_then_trains_like_a_resident_one(learner_factory, memory_fraction):
    resident, offloaded = (learner_factory("llama", memory_fraction=memory_fraction) for _ in range(2))
    offload = HostOffload(offloaded.rank_context.device_context.device)
    for seed in range(3):
        offload.offload_tensors(offloaded.get_trained_tensors())
        assert not any(weight.to_local().untyped_storage().nbytes() for weight in offloaded.weights.values())
        offload.restore_tensors()
        for learner in (resident, offloaded):
            learner.train_step([pack_samples(make_random_samples(seed))], 1e-3)
    for name, weight in resident.weights.items():
        torch.testing.assert_close(
            offloaded.weights[name].to_local(), weight.to_local(), rtol=0, atol=1e-3 if memory_fraction else 0
        )
