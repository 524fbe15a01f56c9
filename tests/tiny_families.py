"""Tiny random float32 models of the supported families, saved in the layout of their published checkpoints."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

_DECODER = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": [2, 0],
}
_DENSE = _DECODER | {"intermediate_size": 96}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GATED_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_VISION_LAYERS = {"hidden_size": 32, "intermediate_size": 32}
_QWEN_VISION = {
    "vision_config": _VISION_LAYERS | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4},
    "image_token_id": 508,
    "video_token_id": 509,
    "vision_start_token_id": 510,
    "vision_end_token_id": 511,
}
_GEMMA4_TEXT = _DENSE | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 0,
}
_GEMMA4_VISION = _VISION_LAYERS | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 16,
    "use_clipped_linears": True,
}

FAMILIES = {
    "llama": _DENSE | {"model_type": "llama", "tie_word_embeddings": True},
    "qwen3": _DENSE | {"model_type": "qwen3"},
    "qwen3-moe": _DENSE | _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "norm_topk_prob": True},
    "qwen3.5-text": _DENSE | _GATED_DELTA | {"model_type": "qwen3_5_text"},
    "qwen3.5": _QWEN_VISION
    | {
        "model_type": "qwen3_5",
        "text_config": _DENSE | _GATED_DELTA | {"tie_word_embeddings": True},
        "tie_word_embeddings": True,
    },
    "qwen3.5-moe": _QWEN_VISION
    | {
        "model_type": "qwen3_5_moe",
        "text_config": _DECODER | _GATED_DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    },
    "gemma4": {
        "model_type": "gemma4",
        "text_config": _GEMMA4_TEXT,
        "vision_config": _GEMMA4_VISION,
        "image_token_id": 508,
        "video_token_id": 509,
        "audio_token_id": 510,
    },
    "glm4.5": _DENSE | _EXPERTS | {"model_type": "glm4_moe", "n_routed_experts": 4, "routed_scaling_factor": 2.5},
    "gpt-oss": _DENSE
    | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "mixtral": _DENSE | {"model_type": "mixtral", "num_local_experts": 4},
}
"""The arguments of `AutoConfig.for_model` by family. Token ids from 508 are placeholders for images and audio."""

_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
RECURRENT_FAMILIES = {
    "qwen3-next": _DENSE
    | _GATED_DELTA
    | _EXPERTS
    | {"model_type": "qwen3_next", "num_experts": 4, "shared_expert_intermediate_size": 32, "rope_parameters": None},
    "falcon-h1": _DENSE | _MAMBA2 | {"model_type": "falcon_h1", "mamba_d_ssm": 128, "lm_head_multiplier": 0.5},
    "bamba": _DENSE | _MAMBA2 | {"model_type": "bamba", "attn_layer_indices": [1]},
    "mamba": _DENSE | {"model_type": "mamba", "num_hidden_layers": 1},
    "recurrent-gemma": _DENSE | {"model_type": "recurrent_gemma", "block_types": ["recurrent", "attention"]},
}
"""Further families, for the tests of recurrent layers only."""

UNUSED_TENSORS = {
    "qwen3.5": "mtp.norm.weight",
    "qwen3.5-moe": "mtp.norm.weight",
    "glm4.5": "model.layers.2.enorm.weight",
}
"""Published checkpoints of these families have a multi-token prediction layer, which transformers does not load."""


def save_family_model(directory, family, seed=0, template=tiny.CHAT_TEMPLATE):
    """Save a random model of `family` and the tokenizer to `directory`, and return the directory as a string."""
    arguments = (FAMILIES | RECURRENT_FAMILIES)[family]
    config = AutoConfig.for_model(**arguments)
    model_class = AutoModelForImageTextToText if "vision_config" in arguments else AutoModelForCausalLM
    torch.manual_seed(seed)
    model = model_class.from_config(config, dtype=torch.float32)
    for tensor in model.state_dict().values():
        # Norms, biases, routers and buffers start as constants, which would hide a tensor that is not transferred.
        if tensor.min() == tensor.max():
            tensor += 0.1 * torch.randn_like(tensor)
    # Qwen3.5 stores all experts of a layer in one tensor, as transformers holds them in memory.
    model.save_pretrained(directory, save_original_format=family != "qwen3.5-moe")
    if family in UNUSED_TENSORS:
        path = Path(directory, "model.safetensors")
        save_file(load_file(path) | {UNUSED_TENSORS[family]: torch.randn(64)}, path, metadata={"format": "pt"})
    return tiny.save_tokenizer(directory, template)
