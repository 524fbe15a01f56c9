"""An inference engine that wraps vLLM. It uses only APIs that exist in both vLLM 0.26 and vLLM 0.36."""

import dataclasses
import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.config import StructuredOutputsConfig
from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from actors.engines.vllm import WORKSPACE_BYTES
from actors.engines.vllm.lora_registry import LoraRegistry
from marl.engine import EngineSpec, Reply, Request
from marl.errors import UserError, suggest_name
from marl.inference.weight_transfer import WeightFile
from marl.models.dimensions import ModelDimensions
from marl.models.structure import create_meta_model, get_expert_modules
from marl.records import FloatArray, IntArray, StopReason

MAX_SEQUENCES = 256
MAX_STOP_STRINGS = 256
SUPPORTED_MAX_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
FIXED_SAMPLING_PARAMS = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "ignore_eos": True,  # Each request lists its own end tokens.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "flat_logprobs": True,
    "output_kind": RequestOutputKind.FINAL_ONLY,
}


class VllmEngine:
    """Implements `marl.engine.SleepingEngine` with vLLM's `AsyncLLM`."""

    def __init__(self, spec: EngineSpec) -> None:
        os.environ.setdefault("VLLM_MAX_STOP_STRINGS", str(MAX_STOP_STRINGS))  # vLLM's default is 4.
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**build_engine_arguments(spec)))
        self._request_ids = map(str, itertools.count())
        self._needs_nan_fill = spec.poisoned
        self._lora_registry = LoraRegistry(spec.adapters, spec.model)
        # Level 2 discards the weights, and keeps only the model's buffers. Level 1 copies everything that was allocated
        # with the model to the host, which frozen weights and the LoRA kernels' tensors need.
        self._sleep_level = 2 if spec.poisoned and not spec.adapters else 1

    async def generate(self, request: Request) -> Reply:
        output = await self._run_request(
            request.prompt,
            request.adapter,
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            allowed_token_ids=list(request.allowed_tokens) or None,
            seed=request.seed,
            stop_token_ids=list(request.end_tokens),
            stop=list(request.stop),
            detokenize=bool(request.stop),
            structured_outputs=StructuredOutputsParams(json=request.schema) if request.schema else None,
            logprobs=0,
        )
        completion = output.outputs[0]
        tokens = np.array(completion.token_ids, dtype=np.int32)
        if completion.finish_reason not in ("stop", "length"):
            raise RuntimeError(
                f"vLLM ended a request with finish_reason={completion.finish_reason!r} after {len(tokens)} tokens."
            )
        stop_reason: StopReason = "length" if completion.finish_reason == "length" else "string"
        if tokens[-1] in request.end_tokens:
            stop_reason = "end"
        logprobs = _convert_logprobs(completion.logprobs, len(tokens))
        reply = Reply(tokens, logprobs, stop_reason, output.num_cached_tokens or 0)
        if completion.routed_experts is not None:  # vLLM may have run past a stop string.
            reply.routed_experts = completion.routed_experts[: len(request.prompt) + len(tokens) - 1]
        return reply

    async def load(self, weights: WeightFile, adapter: str | None = None) -> None:
        if adapter:  # The prefix cache is keyed by the version's name, so generation does not have to pause.
            await self._load_adapter(weights, adapter)
            return
        await self._llm.pause_generation(mode="keep", clear_cache=True)
        await self._load_model(weights)
        await self._llm.resume_generation()

    async def release_memory(self) -> None:
        await self._llm.sleep(self._sleep_level, mode="keep")

    async def restore_memory(self, weights: Mapping[str | None, WeightFile]) -> None:
        await self._llm.wake_up(["weights"])
        for adapter, file in weights.items():
            await (self._load_adapter(file, adapter) if adapter else self._load_model(file))
        await self._llm.wake_up(["kv_cache"])  # vLLM resumes generation once both parts are awake.

    async def score(self, tokens: IntArray, adapter: str | None = None) -> FloatArray:
        output = await self._run_request(
            tokens, adapter, max_tokens=1, temperature=1.0, prompt_logprobs=0, detokenize=False
        )
        return _convert_logprobs(output.prompt_logprobs, len(tokens) - 1)

    async def close(self) -> None:
        self._llm.shutdown()
        self._lora_registry.close()

    async def _load_model(self, weights: WeightFile) -> None:
        """Copy `weights` into the model. Generation must be paused."""
        if self._needs_nan_fill:
            # This cannot be done at startup: vLLM's warmup would write NaN to the KV cache, where it would remain.
            await self._llm.collective_rpc("marl_fill_weights_with_nan")
            self._needs_nan_fill = False
        await self._llm.collective_rpc("marl_load_weights", kwargs=dataclasses.asdict(weights))

    async def _load_adapter(self, weights: WeightFile, adapter: str) -> None:
        for unused_id in await self._lora_registry.update_adapter(adapter, weights):
            await self._llm.remove_lora(unused_id)

    async def _run_request(self, prompt: IntArray, adapter: str | None, **sampling_options: Any) -> Any:
        """Return vLLM's final `RequestOutput`. Raise UserError if vLLM rejects the request as invalid."""
        try:
            sampling_params = SamplingParams(**FIXED_SAMPLING_PARAMS, **sampling_options)
            inputs = tokens_input(prompt.tolist())
            with self._lora_registry.acquire_adapter(adapter) as lora_request:
                outputs = self._llm.generate(
                    inputs, sampling_params, next(self._request_ids), lora_request=lora_request
                )
                return [output async for output in outputs][-1]
        except (ValueError, VLLMValidationError) as error:  # Any other error causes the replica to be replaced.
            raise UserError(f"vLLM rejected a request: {' '.join(str(error).split())}") from None


def build_engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the keyword arguments of `AsyncEngineArgs`: marl's defaults, `engine.args`, and the required values.

    Raise UserError if `engine.args` has an unknown name, or sets a value that correct training depends on.
    """
    required = {
        "model": spec.model,
        "dtype": spec.dtype,
        "logprobs_mode": "processed_logprobs",  # By default, log-probabilities are computed before the temperature.
        "generation_config": "vllm",
        "worker_extension_cls": "actors.engines.vllm.worker_extension.WeightLoaderExtension",
        "tensor_parallel_size": spec.tensor_parallel,
    }
    if spec.is_time_shared and spec.memory_share:  # vLLM's CPU build only pauses, and rejects this argument.
        required["enable_sleep_mode"] = True
    known_names = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    for name in spec.args:
        if name in required:
            raise UserError(
                f"engine.args.{name} cannot be set, because marl sets it to keep the engine consistent with the "
                "learner. Remove it."
            )
        if name not in known_names:
            raise UserError(f"engine.args.{name} is not a vLLM engine argument.{suggest_name(name, known_names)}")
    return _build_default_arguments(spec) | spec.args | required


def _build_default_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the engine arguments that `engine.args` may override."""
    defaults: dict[str, Any] = {
        "max_model_len": spec.max_context,
        "enable_prefix_caching": True,
        "max_num_seqs": MAX_SEQUENCES,
        "max_num_batched_tokens": min(8192, MAX_SEQUENCES * spec.max_context),
        "disable_log_stats": True,
        # With flexible whitespace, small models emit it until they reach max_tokens.
        "structured_outputs_config": StructuredOutputsConfig(backend="guidance", disable_any_whitespace=True),
        "load_format": "dummy" if spec.poisoned else "auto",
        "language_model_only": True,  # Prompts are text, so image and audio encoders need not be loaded.
    }
    if spec.tensor_parallel > 1:  # Ray has already assigned all of the GPUs to this actor.
        defaults["distributed_executor_backend"] = "mp"
    if spec.adapters:
        max_rank = max(adapter.rank for adapter in spec.adapters.values())
        defaults["enable_lora"] = True
        # Two versions of each adapter, because an in-flight request finishes on the version that it started with.
        defaults["max_loras"] = 2 * len(spec.adapters)
        defaults["max_lora_rank"] = min(rank for rank in SUPPORTED_MAX_LORA_RANKS if rank >= max_rank)
        defaults["enable_mixed_moe_lora_format"] = True  # Otherwise only some families read PEFT's layout of experts.
    # vLLM reports routing only from its GPU kernels, and keeps that of cached tokens with the prefix cache.
    if spec.report_routed_experts and spec.memory_share and spec.args.get("enable_prefix_caching", True):
        defaults["enable_return_routed_experts"] = ModelDimensions.from_pretrained(spec.model).experts_per_token > 0
    if not spec.memory_share:  # On a CPU, vLLM crashes on chunked prefill of a seeded request.
        defaults["enable_chunked_prefill"] = False
        defaults["max_num_batched_tokens"] = max(spec.max_context, 4096)
    elif "gpu_memory_utilization" not in spec.args:
        defaults["gpu_memory_utilization"] = spec.memory_share
        # By default vLLM sizes the KV cache from the GPU's free memory, which other processes on the GPU change.
        defaults["kv_cache_memory_bytes"] = _compute_kv_cache_bytes(spec, defaults | spec.args)
    return defaults


def _compute_kv_cache_bytes(spec: EngineSpec, arguments: dict[str, Any]) -> int:
    """Return the engine's memory on each GPU minus weights and workspace. Raise UserError if nothing is left."""
    parameter_count = ModelDimensions.from_pretrained(spec.model).parameter_count
    if spec.adapters:  # vLLM allocates every adapter slot for every expert, whatever the adapters' targets are.
        experts = get_expert_modules(create_meta_model(spec.model)).values()
        shapes = [weight.shape for module in experts for weight in module.parameters() if weight.ndim == 3]
        total_rank = arguments["max_loras"] * arguments["max_lora_rank"]
        parameter_count += total_rank * sum(expert_count * (rows + columns) for expert_count, rows, columns in shapes)
    weight_bytes = parameter_count * getattr(torch, spec.dtype).itemsize // spec.tensor_parallel
    memory_bytes = int(spec.memory_share * torch.cuda.get_device_properties(0).total_memory)
    cache_bytes = memory_bytes - weight_bytes - WORKSPACE_BYTES
    if cache_bytes <= 0:
        raise UserError(
            f"An engine has {memory_bytes / 2**30:.0f} GiB of GPU memory, but the model needs more than "
            f"{(weight_bytes + WORKSPACE_BYTES) / 2**30:.0f} GiB. Use more GPUs, or let the roles share a pool, as in "
            "roles.system1.pool=system2."
        )
    return cache_bytes


def _convert_logprobs(flat_logprobs: Any, token_count: int) -> FloatArray:
    """Convert vLLM's flat log-probabilities to an array. With no top-k alternatives, there is one for each token."""
    return np.fromiter(flat_logprobs.logprobs, np.float32).reshape(token_count)
