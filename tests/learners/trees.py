"""Random samples that form prefix trees, a naive reference gradient, and helpers for testing learners."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import torch

from learners.checkpoint import AsyncSave
from learners.packing import build_packs
from marl.models.hub import copy_config_and_tokenizer
from marl.records import Sample
from marl.runs.checkpoint import Checkpoint
from tests import tiny

ROLES = ("a", "b")


def make_random_samples(seed, count=10, max_length=14):
    """Return samples of which most extend a prefix of an earlier one. Some equal an earlier one or its prefix."""
    rng = np.random.default_rng(seed)
    samples = []
    for _ in range(count):
        parent = samples[rng.integers(len(samples))].tokens if samples and rng.random() < 0.8 else np.array([], int)
        prefix = parent[: rng.integers(len(parent) + 3)]
        alphabet_size = rng.choice([3, tiny.VOCAB_SIZE])
        suffix = rng.integers(alphabet_size, size=rng.integers(0 if len(prefix) > 1 else 2, max_length))
        tokens = np.concatenate([prefix, suffix]).astype(np.int32)
        targets = np.sort(rng.choice(np.arange(1, len(tokens)), rng.integers(1, len(tokens)), replace=False))
        sample = Sample(
            tokens=tokens,
            targets=targets.astype(np.int32),
            logprobs=rng.normal(-6, 0.5, len(targets)).astype(np.float32),
            temperatures=rng.choice([0.5, 1, 1.5], len(targets)).astype(np.float32),
            advantages=rng.normal(size=len(targets)).astype(np.float32),
            weights=rng.uniform(0.01, 0.02, len(targets)).astype(np.float32),
            role=rng.choice(ROLES),
        )
        samples.append(sample)
    return samples


def add_critic_targets(samples):
    """Return `samples` with arbitrary old values and returns, so that a critic can train on them too."""
    return [dataclasses.replace(sample, old_values=sample.logprobs, returns=sample.advantages) for sample in samples]


def compute_sample_logprobs(model, sample):
    """Return the log-probabilities of the sample's targets under a transformers `model`."""
    logits = model(input_ids=torch.tensor(sample.tokens[None], dtype=torch.long), use_cache=False).logits[0]
    logits = logits[sample.targets - 1] / torch.tensor(sample.temperatures)[:, None]
    return logits.log_softmax(-1)[range(len(logits)), sample.tokens[sample.targets]]


def compute_reference_gradient(model_directory, samples):
    """Return the vanilla policy gradient with importance weights capped at 2, computed one sample at a time."""
    return compute_model_gradient(tiny.load_reference_model(model_directory), samples)


def compute_model_gradient(model, samples):
    """Implement `compute_reference_gradient` for a transformers `model`. Unused parameters are omitted."""
    model.zero_grad()
    for sample in samples:
        logprobs = compute_sample_logprobs(model, sample)
        importance_weights = (logprobs.detach() - torch.tensor(sample.logprobs)).exp().clamp(max=2)
        (torch.tensor(sample.weights * sample.advantages) * importance_weights * logprobs).sum().neg().backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def compute_gradient(learner, packs):
    """Accumulate the gradient of `packs`, return the learner's unsharded gradient, and reset it."""
    for pack in packs:
        learner.accumulate_gradients(pack)
    gradient = {
        name: weight.grad.full_tensor().cpu() for name, weight in learner.weights.items() if weight.grad is not None
    }
    learner.optimizer.zero_grad()
    return gradient


def pack_samples(samples, capacity=512, share_prefixes=True):
    """Return the packs of `samples` for a single rank."""
    return build_packs(samples, ROLES, capacity, share_prefixes=share_prefixes)[0]


def copy_weights(learner):
    return {name: weight.full_tensor().detach().clone() for name, weight in learner.weights.items()}


def save_checkpoint(learner, directory):
    """Write and return a checkpoint in which `learner` is the policy `a`."""
    checkpoint = Checkpoint(directory)
    spec = learner.spec
    AsyncSave({"a": learner.state_dict()}, checkpoint.shard_directory).wait()
    copy_config_and_tokenizer(Path(spec.model), checkpoint.get_model_directory("a"))
    policy = {"model": spec.model}
    if spec.adapter:
        policy |= {"rank": spec.adapter.rank, "alpha": spec.adapter.alpha, "targets": spec.adapter.targets}
    (directory / "state.json").write_text(json.dumps({"dtype": spec.dtype, "policies": {"a": policy}}))
    return checkpoint
