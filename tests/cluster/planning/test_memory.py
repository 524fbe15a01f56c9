"""The choice between time-sharing and a fixed split, for real model shapes and simulated GPUs."""

import functools
from unittest import mock

import pytest
from transformers import Qwen3Config

from benchmarks import workloads
from cluster.planning import plan as plan_module
from cluster.planning.memory import MemoryEstimate
from cluster.planning.placement import GpuMemory
from cluster.planning.summary import format_plan
from marl import UserError
from marl.config import load_config
from marl.reporting.console import Console
from tests import tiny

SHAPES = {
    "tiny": workloads.TINY,
    "0.6b": workloads.QWEN3_0_6B,
    "1.7b": workloads.QWEN3_1_7B,
    "4b": workloads.QWEN3_4B,
    "8b": workloads.QWEN3_8B,
}
H100_GIB = 79.2


class EngineWithoutSleep:
    """A custom engine that has only the methods of `Engine`."""


@pytest.fixture(scope="module")
def build_plan(tmp_path_factory):
    @functools.cache
    def save_config(shape):
        """Return a model directory whose weight file is empty, because planning reads no weights."""
        directory = tmp_path_factory.mktemp("shape")
        config = Qwen3Config(**SHAPES[shape], head_dim=128, tie_word_embeddings=shape != "8b")
        config.save_pretrained(directory)
        (directory / "model.safetensors").touch()
        return tiny.save_tokenizer(directory)

    def build_plan(recipe, shape, gpu_count, gpu_gib, *overrides):
        settings = {"model": save_config(shape), "tools.search": "benchmarks.instant:search"}
        with (
            mock.patch.object(plan_module, "count_gpus", return_value=gpu_count),
            mock.patch.object(plan_module, "measure_gpu_memory", return_value=GpuMemory(int(gpu_gib * 2**30))),
            mock.patch.object(plan_module, "check_trainable"),
        ):
            config = load_config(recipe, [settings, "engine.kind=transformers", *overrides])
            return plan_module.make_plan(config, ([], []), True, Console(quiet=True))

    return build_plan


@pytest.mark.parametrize(("recipe", "shape"), [("mars-qwen3-0.6b", "0.6b"), ("mars-qwen3-4b-lora", "4b")])
def test_small_gpu_recipes_fit_only_with_time_sharing(build_plan, recipe, shape):
    plan = build_plan(recipe, shape, 1, 23.5)
    assert plan.placement.is_time_shared
    assert MemoryEstimate(plan).is_sufficient
    assert not MemoryEstimate(build_plan(recipe, shape, 1, 23.5, "cluster.time_sharing=false")).is_sufficient


def test_one_gpu_recipe_is_time_shared_and_recomputes_nothing(build_plan):
    description = format_plan(build_plan("mars-qwen3-1.7b", "1.7b", 1, H100_GIB), include_memory=True)
    assert "time-shared" in description
    assert "recomputes 0 layers" in description


@pytest.mark.parametrize(
    ("shape", "gpu_count", "overrides", "expected"),
    [
        ("tiny", 1, [], False),
        ("1.7b", 2, [], False),
        ("8b", 8, [], False),
        ("8b", 4, [], True),
        ("8b", 4, ["pools.system2.tensor_parallel=2"], False),
        ("1.7b", 1, [f"engine.kind={__name__}:EngineWithoutSleep"], False),
    ],
)
def test_time_sharing_is_selected_only_where_memory_requires_it(build_plan, shape, gpu_count, overrides, expected):
    assert build_plan("mars-qwen3-1.7b", shape, gpu_count, H100_GIB, *overrides).placement.is_time_shared == expected


def test_time_sharing_is_rejected_for_an_engine_that_cannot_sleep(build_plan):
    overrides = ["cluster.time_sharing=true", f"engine.kind={__name__}:EngineWithoutSleep"]
    with pytest.raises(UserError, match="lacks release_memory"):
        build_plan("mars-qwen3-1.7b", "tiny", 1, H100_GIB, *overrides)
