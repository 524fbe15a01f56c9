"""The contract of `marl.engine.SleepingEngine`, and what `EngineActor` adds to it."""

import asyncio
import contextlib
import json

import numpy as np
import pytest
import torch

from actors.engine_actor import EngineActor
from actors.engines import ENGINES
from actors.engines.hf.engine import TransformersEngine
from marl.engine import EngineSpec, Request
from marl.inference.weight_transfer import SharedWeightBuffer
from marl.models.hub import find_model
from marl.models.peft_format import AdapterSpec
from marl.plugins.loader import import_object
from marl.records import Version
from tests import tiny
from tests.actors.engines.test_multi_lora import save_random_adapter

ENGINE_KINDS = ["transformers", pytest.param("vllm", marks=[pytest.mark.gpu, pytest.mark.vllm])]
PROMPT = np.arange(10, 310, dtype=np.int32)
DTYPES = {"transformers": "float32", "vllm": "bfloat16"}
TOLERANCES = {"transformers": 1e-4, "vllm": 0.1}


@contextlib.asynccontextmanager
async def open_engine(kind, model_directory, **fields):
    memory_share = 0.05 if kind == "vllm" else 0.0
    spec = EngineSpec(model_directory, DTYPES[kind], 1024, memory_share=memory_share, is_time_shared=True, **fields)
    engine = import_object(kind, "", ENGINES)(spec)
    try:
        yield engine
    finally:
        await engine.close()


def create_buffer(kind, weights):
    return SharedWeightBuffer(DTYPES[kind], {name: tuple(weight.shape) for name, weight in weights.items()})


def write_weights(buffer, weights):
    for name, tensor in buffer.file.tensors(buffer.file.map()):
        tensor.copy_(weights[name].detach())
    return buffer.file


def get_weights(model_directory):
    return dict(tiny.load_reference_model(model_directory).named_parameters())


def compute_gap(reply, reference_model):
    """Return the mean difference between the reply's log-probabilities and those of `reference_model`."""
    expected = tiny.compute_reference_logprobs(reference_model, [*PROMPT, *reply.tokens])[len(PROMPT) - 1 :]
    return abs(reply.logprobs - expected.detach().numpy()).mean()


@pytest.mark.parametrize("kind", ENGINE_KINDS)
def test_trained_engine_wakes_with_new_weights_and_finishes_paused_requests(kind, model):
    reply_tokens = 600 if kind == "vllm" else 20  # vLLM keeps decoding while the call to sleep is on its way.
    buffer = create_buffer(kind, get_weights(model()))

    async def run_test():
        async with open_engine(kind, model(), poisoned=True) as engine:
            await engine.release_memory()  # In a run, a new engine sleeps before it has any weights.
            await engine.restore_memory({})
            await engine.load(write_weights(buffer, get_weights(model())))
            for seed in (1, 2):
                in_flight = asyncio.create_task(engine.generate(Request(PROMPT[:9], reply_tokens, 1.0, 0)))
                await engine.generate(Request(PROMPT, 1, 1.0, 0))
                await engine.release_memory()
                await asyncio.sleep(0.1)
                assert not in_flight.done()
                await engine.restore_memory({None: write_weights(buffer, get_weights(model(seed=seed)))})
                reply = await engine.generate(Request(PROMPT, 8, 1.0, 0))
                assert compute_gap(reply, tiny.load_reference_model(model(seed=seed))) < TOLERANCES[kind]
                assert reply.cached <= 16  # The paused request has recomputed its prompt.
                assert np.isfinite((await in_flight).logprobs).sum() == reply_tokens
            constrained = Request(PROMPT, 20, 1.0, 0, end_tokens=(2,), schema=json.dumps({"type": "boolean"}))
            assert (await engine.generate(constrained)).stop == "end"

    asyncio.run(run_test())


@pytest.mark.parametrize("kind", ENGINE_KINDS)
def test_frozen_model_and_adapters_survive_sleep(kind, model, tmp_path):
    frozen_model, _ = save_random_adapter(model(), tmp_path / "frozen", 4, 0)
    specs = {"frozen": AdapterSpec(4, 8, str(tmp_path / "frozen")), "trained": AdapterSpec(4, 8)}
    references = {None: tiny.load_reference_model(model()), "frozen": frozen_model}
    versions = [save_random_adapter(model(), tmp_path / str(seed), 4, seed) for seed in (1, 2)]
    buffer = create_buffer(kind, versions[0][1])

    async def run_test():
        async with open_engine(kind, model(), adapters=specs) as engine:
            for trained_model, weights in versions:
                await engine.release_memory()
                await engine.restore_memory({"trained": write_weights(buffer, weights)})
                for adapter, reference_model in (references | {"trained": trained_model}).items():
                    reply = await engine.generate(Request(PROMPT, 8, 1.0, 0, adapter=adapter))
                    assert compute_gap(reply, reference_model) < TOLERANCES[kind]

    asyncio.run(run_test())


def test_sleeping_transformers_engine_has_no_weights(model):
    engine = TransformersEngine(EngineSpec(model(), "float32", 1024))
    asyncio.run(engine.release_memory())
    assert all(weight.isnan().all() and weight.untyped_storage().nbytes() == 4 for weight in engine._weights.values())


def test_sleeping_actor_is_healthy_and_answers_with_the_version_that_it_wakes_with(model):
    buffer = create_buffer("transformers", get_weights(model()))
    actor = EngineActor(None)

    async def run_test():
        await actor.initialize("transformers", find_model(model()), EngineSpec(model(), "float32", 1024, poisoned=True))
        await actor.load_weights(Version(0, 0), {None: write_weights(buffer, get_weights(model()))})
        await actor.release_memory()
        with actor._server.track_request():
            request = asyncio.create_task(actor._generate(Request(PROMPT, 8, 1.0, 0)))
            await asyncio.sleep(0.7)
            assert await actor.check_health(stall_timeout_seconds=0.05) == 1
            await actor.load_weights(Version(0, 1), {None: write_weights(buffer, get_weights(model(seed=1)))})
            await actor.restore_memory()
            assert await actor.check_health(stall_timeout_seconds=0.05) == 1  # The sleep is not a stall.
            return await request

    reply = asyncio.run(run_test())
    assert reply.versions == (Version(0, 1), Version(0, 1))
    assert compute_gap(reply, tiny.load_reference_model(model(seed=1))) < 1e-4


@pytest.mark.gpu
@pytest.mark.vllm
def test_sleeping_vllm_engine_releases_its_gpu_memory(model):
    cache_bytes = 1 << 30
    args = {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": cache_bytes, "enforce_eager": True}

    async def run_test():
        async with open_engine("vllm", model(), args=args) as engine:
            released_bytes = []
            for _ in range(5):  # The median, because other tests may allocate on the GPU at the same time.
                free_bytes = torch.cuda.mem_get_info()[0]
                await engine.release_memory()
                released_bytes.append(torch.cuda.mem_get_info()[0] - free_bytes)
                await engine.restore_memory({})
            assert np.median(released_bytes) > 0.9 * cache_bytes

    asyncio.run(run_test())
