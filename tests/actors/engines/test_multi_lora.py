"""Several LoRA adapters on one engine, compared with PEFT."""

import asyncio

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from actors.engines import ENGINES
from marl.engine import EngineSpec, Request
from marl.inference.weight_transfer import SharedWeightBuffer
from marl.models.peft_format import ADAPTER_WEIGHTS_FILE, PEFT_KEY_PREFIX, AdapterSpec, read_adapter_config
from marl.plugins.loader import import_object
from tests import tiny

PROMPT = np.arange(10, 310, dtype=np.int32)


def save_random_adapter(base_directory, directory, rank, seed, target_modules="all-linear"):
    """Save a random PEFT adapter to `directory`, and return the PEFT model and the adapter's weights."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=target_modules, init_lora_weights=False)
    peft_model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base_directory), config).eval()
    peft_model.save_pretrained(directory)
    tensors = load_file(directory / ADAPTER_WEIGHTS_FILE)
    return peft_model, {key.removeprefix(PEFT_KEY_PREFIX): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize("kind", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_adapters_share_a_batch_but_not_cache_entries_and_each_update_takes_effect(kind, model, tmp_path):
    on_gpu = kind == "vllm" and torch.cuda.is_available()
    dtype, tolerance = ("bfloat16", 0.2) if kind == "vllm" else ("float32", 1e-4)  # vLLM's adapters are 16-bit.
    references = {None: tiny.load_reference_model(model())}
    references["disk"], _ = save_random_adapter(model(), tmp_path / "disk", 2, 0, ["q_proj", "down_proj"])
    specs = {"a": AdapterSpec(8, 16), "b": AdapterSpec(4, 8), "disk": read_adapter_config(str(tmp_path / "disk"))}
    buffers = {}

    async def load_random_weights(engine, name, seed):
        references[name], weights = save_random_adapter(model(), tmp_path / str(seed), specs[name].rank, seed)
        if name not in buffers:
            buffers[name] = SharedWeightBuffer(dtype, {key: tuple(weight.shape) for key, weight in weights.items()})
        file = buffers[name].file
        for key, tensor in file.tensors(file.map()):
            tensor.copy_(weights[key])
        await engine.load(file, name)

    async def verify_adapter(engine, name):
        """Assert that a reply matches the reference of `name` best, and return its cached token count."""
        reply = await engine.generate(Request(PROMPT, 8, 1.0, 0, adapter=name))
        errors = {}
        for reference_name, reference in references.items():
            expected = tiny.compute_reference_logprobs(reference, [*PROMPT, *reply.tokens])[-8:].detach().numpy()
            errors[reference_name] = abs(reply.logprobs - expected).mean()
        assert errors.pop(name) < min(tolerance, *errors.values())
        return reply.cached

    async def run_test():
        spec = EngineSpec(
            model(),
            dtype,
            max_context=1024,
            memory_share=0.05 if on_gpu else 0.0,
            args={"enforce_eager": True} if kind == "vllm" and not on_gpu else {},
            adapters=specs,
        )
        engine = import_object(kind, "", ENGINES)(spec)
        try:
            await load_random_weights(engine, "a", 1)
            await load_random_weights(engine, "b", 2)
            assert [await verify_adapter(engine, name) for name in references] == [0] * 4
            assert min(await asyncio.gather(*(verify_adapter(engine, name) for name in references))) >= 256
            for seed in range(3, 9):
                in_flight = asyncio.create_task(engine.generate(Request(PROMPT[:9], 60, 1.0, 0, adapter="a")))
                await verify_adapter(engine, "a")
                references["previous"] = references["a"]
                await load_random_weights(engine, "a", seed)
                assert await verify_adapter(engine, "a") <= 9  # The in-flight request may have recomputed its prompt.
                del references["previous"]
                assert len((await in_flight).tokens) == 60
            expected = tiny.compute_reference_logprobs(references["b"], PROMPT[:30]).detach().numpy()
            assert abs(await engine.score(PROMPT[:30], "b") - expected).mean() < tolerance
        finally:
            await engine.close()

    asyncio.run(run_test())
