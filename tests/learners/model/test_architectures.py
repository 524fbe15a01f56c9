"""Architectures with more than a text decoder's parameters: a vision encoder, persistent buffers, or LongRoPE."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from learners.export import export_policy
from learners.learner import Learner
from learners.messages import LearnerSpec
from marl.config.training import TrainConfig
from marl.models.hub import find_model
from marl.models.loader import get_decoder_layers
from tests import tiny
from tests.learners.trees import ROLES, make_random_samples, pack_samples, save_checkpoint

TOKENS = np.arange(3, 30, dtype=np.int32)
LAYER_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT_CONFIG = LAYER_CONFIG | {
    "vocab_size": tiny.VOCAB_SIZE,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.1,
}
MODEL_CONFIGS = {
    "gemma3": {
        "text_config": TEXT_CONFIG | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": LAYER_CONFIG | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "glm4_moe": TEXT_CONFIG | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def save_random_model(directory, model_type, **config):
    """Save a model whose persistent buffers are random too, so that an export that omits them is detected."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config))
    for name, buffer in model.named_buffers():
        if name in model.state_dict():
            buffer.uniform_()
    model.save_pretrained(directory)
    return tiny.save_tokenizer(directory)


def compute_expected_logprobs(model_directory):
    logprobs = tiny.compute_reference_logprobs(tiny.load_reference_model(model_directory), TOKENS)
    return pytest.approx(logprobs.detach().numpy(), abs=1e-4)


@pytest.mark.usefixtures("learner_factory")  # It initializes the process group.
@pytest.mark.parametrize("model_type", MODEL_CONFIGS)
def test_multimodal_and_moe_models_match_transformers_before_training_and_after_export(tmp_path, model_type):
    model_directory = save_random_model(tmp_path / "model", model_type, **MODEL_CONFIGS[model_type])
    learner = Learner(LearnerSpec(model_directory, "float32", TrainConfig(), ROLES, 512))
    assert len(get_decoder_layers(learner.sharded_model.model)) == 2
    assert learner.compute_logprobs(TOKENS) == compute_expected_logprobs(model_directory)
    learner.train_step([pack_samples(make_random_samples(0))], lr=1e-2)
    export_policy(save_checkpoint(learner, tmp_path / "checkpoint"), "a", tmp_path / "export")
    assert learner.compute_logprobs(TOKENS) == compute_expected_logprobs(tmp_path / "export")


def test_longrope_limits_max_context_to_the_original_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    config = {"original_max_position_embeddings": 16, "rope_parameters": rope, "pad_token_id": 0, "eos_token_id": 2}
    assert find_model(save_random_model(tmp_path, "phi3", **TEXT_CONFIG, **config)).max_context == 16
