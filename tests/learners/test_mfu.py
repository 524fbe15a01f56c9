"""The numerator and the denominator of model FLOPs utilization."""

import pytest
from transformers import AutoConfig

from learners.peak_flops import find_listed_peak_flops
from marl.models.dimensions import ModelDimensions


def test_flops_count_only_the_experts_that_a_token_uses(tmp_path):
    # Qwen3-30B-A3B's layer has 18.9M attention, 0.3M router and 128 x 4.7M expert parameters, of which 8 are used.
    AutoConfig.for_model("qwen3_moe", num_hidden_layers=1, head_dim=128).save_pretrained(tmp_path)
    active_count = 2048 * (2 * 4096 + 2 * 512) + 2048 * 128 + 8 * 3 * 2048 * 768
    flops = ModelDimensions.from_pretrained(str(tmp_path)).compute_training_flops(1, 0, 0)
    assert flops == pytest.approx(6 * active_count, rel=1e-3)


@pytest.mark.parametrize(("family", "pair_count"), [("qwen3.5", 5050), ("gpt-oss", 5050 + 5 * 100)])
def test_attention_flops_skip_linear_layers_and_respect_windows(model, family, pair_count):
    dimensions = ModelDimensions.from_pretrained(model(family))
    attention_flops = dimensions.compute_training_flops(100, 5050, 0) - dimensions.compute_training_flops(100, 0, 0)
    assert attention_flops == 12 * 64 * pair_count


def test_the_peak_is_looked_up_by_the_gpus_name():
    expected = {
        "NVIDIA H100 80GB HBM3": 989e12,
        "NVIDIA H100 PCIe": 756e12,
        "NVIDIA H200": 989e12,
        "NVIDIA H20": 148e12,
        "NVIDIA A100-SXM4-80GB": 312e12,
        "NVIDIA L40S": 362e12,
        "NVIDIA A100-SXM4-80GB MIG 3g.40gb": None,
        "NVIDIA RTX A4000": None,
    }
    assert {name: find_listed_peak_flops(name) for name in expected} == expected
