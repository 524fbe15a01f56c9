"""vLLM's own model classes, built in this process without an engine, after marl's weight and adapter updates.

No kernel runs, so with VLLM_TARGET_DEVICE=cpu these tests work on a CPU with vLLM's ordinary wheel.
"""

import asyncio
import contextlib
import shutil
import uuid
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors.engines.vllm.worker_extension import WeightLoaderExtension
from marl.engine import EngineSpec
from marl.inference.weight_transfer import SharedWeightBuffer
from marl.models.lora import compute_adapter_shapes
from marl.models.peft_format import AdapterSpec
from marl.models.structure import get_text_parameters
from tests import tiny
from tests.tiny_families import FAMILIES

CPU_REPACKING_FUNCTIONS = (
    "utils.dispatch_cpu_unquantized_gemm",
    "vocab_parallel_embedding.dispatch_cpu_unquantized_gemm",
    "fused_moe.experts.cpu_moe.CPUUnquantizedExperts.process_weights_after_loading",
)

pytestmark = pytest.mark.vllm


@pytest.fixture
def open_vllm_model(tmp_path, monkeypatch):
    """Return a context manager from an `EngineSpec` to (vLLM's config, vLLM's model)."""
    pytest.importorskip("vllm.model_executor.model_loader.reload.inplace", reason="needs vLLM 0.36")
    from vllm import AsyncEngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.model_loader import get_model

    from actors.engines.vllm.engine import build_engine_arguments

    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    # vLLM would start a Python process to inspect each architecture.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
    # The CPU platform repacks weights for its kernels, which only vLLM's CPU build has.
    for function_name in CPU_REPACKING_FUNCTIONS:
        monkeypatch.setattr(f"vllm.model_executor.layers.{function_name}", lambda *args, **kwargs: None)
    # Adapters on a mixture of experts need the Triton kernels, which refuse to be selected on a CPU.
    monkeypatch.setattr(TritonExperts, "_supports_current_device", staticmethod(lambda: True))

    @contextlib.contextmanager
    def open_model(spec):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            config = AsyncEngineArgs(**build_engine_arguments(spec)).create_engine_config()
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path / uuid.uuid4().hex}", 0, "gloo")
            try:
                distributed.initialize_model_parallel()
                yield config, get_model(vllm_config=config)
            finally:
                distributed.destroy_model_parallel()
                distributed.destroy_distributed_environment()

    return open_model


def copy_with_bfloat16_parameters(source, destination):
    """Copy a model, and round its parameters as the learner does. Its buffers stay float32, as in real checkpoints."""
    shutil.copytree(source, destination)
    buffer_names = dict(tiny.load_reference_model(source).named_buffers())
    tensors = load_file(f"{source}/model.safetensors")
    tensors = {name: tensor if name in buffer_names else tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(tensors, destination / "model.safetensors")
    return str(destination)


def write_weight_file(weights, dtype):
    buffer = SharedWeightBuffer(dtype, {name: tuple(weight.shape) for name, weight in weights.items()})
    for name, tensor in buffer.file.tensors(buffer.file.map()):
        tensor.copy_(weights[name].detach())
    return buffer.file


@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_gives_what_a_load_from_disk_gives(model, open_vllm_model, tmp_path, family):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    directory = copy_with_bfloat16_parameters(model(family), tmp_path / "model")
    with open_vllm_model(EngineSpec(directory, "bfloat16", 64)) as (_, loaded_model):
        expected = {name: tensor.clone() for name, tensor in loaded_model.state_dict().items()}

    parameters = get_text_parameters(tiny.load_reference_model(model(family)))
    with open_vllm_model(EngineSpec(model(family), "bfloat16", 64, poisoned=True)) as (config, updated_model):
        worker = WeightLoaderExtension()
        worker.model_config = config.model_config
        worker.get_model = lambda: updated_model
        worker.reload_weights = lambda weights_iterator: reload_weights(
            config, updated_model, weights_iterator, None, True
        )
        worker.marl_fill_weights_with_nan()
        file = write_weight_file({name: -weight for name, weight in parameters.items()}, "bfloat16")
        worker.marl_load_weights(**vars(file))
        for name, tensor in file.tensors(file.map()):
            tensor.copy_(parameters[name].detach())
        worker.marl_load_weights(**vars(file))
    assert all(tensor.numel() for tensor in expected.values())
    torch.testing.assert_close(dict(updated_model.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, ("all-linear",)) for family in FAMILIES),
        *((family, ("v_proj", "experts")) for family in ("qwen3-moe", "qwen3.5-moe", "glm4.5", "gpt-oss", "mixtral")),
        ("qwen3.5", ("in_proj_qkv", "in_proj_a")),
        ("qwen3.5", ("in_proj_z", "up_proj")),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_every_weight_of_an_adapter_reaches_a_layer(model, open_vllm_model, family, targets):
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    from actors.engines.vllm.lora_registry import LoraRegistry

    spec = AdapterSpec(8, 8, targets=targets)
    torch.manual_seed(0)
    weights = {name: torch.randint(-2, 3, shape) for name, shape in compute_adapter_shapes(model(family), spec).items()}
    registry = LoraRegistry({"a": spec}, model(family))
    asyncio.run(registry.update_adapter("a", write_weight_file(weights, "bfloat16")))
    with open_vllm_model(EngineSpec(model(family), "bfloat16", 64, adapters={"a": spec})) as (config, vllm_model):
        manager = LRUCacheWorkerLoRAManager(config, config.device_config.device, vllm_model.embedding_modules)
        vllm_model = manager.create_lora_manager(vllm_model, config)
        with registry.acquire_adapter("a") as request:
            manager.add_adapter(request)
    registry.close()

    # vLLM splits and fuses layers, which leaves the sum of squares of all B A unchanged. Integers make it exact.
    expected_pairs = [
        (weights[name], weights[name.replace("lora_A", "lora_B")]) for name in weights if "lora_A" in name
    ]
    loaded_pairs = [
        pair
        for layer in vllm_model.modules()
        for prefix in (("w13_", "w2_") if hasattr(layer, "w2_lora_a_stacked") else ("",))
        for pair in zip(*(getattr(layer, f"{prefix}lora_{matrix}_stacked", ()) for matrix in "ab"), strict=True)
    ]
    loaded_sum, expected_sum = (
        sum((lora_b.double() @ lora_a.double()).square().sum().item() for lora_a, lora_b in pairs)
        for pairs in (loaded_pairs, expected_pairs)
    )
    assert loaded_sum == expected_sum
