"""Models, prompts and samples that both sides of a comparison use."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

import marl
from benchmarks.harness import GPU, Row, create_temporary_directory
from marl.models.hub import find_model
from marl.records import Sample

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3_1_7B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
}
QWEN3_0_6B = QWEN3_1_7B | {"hidden_size": 1024, "intermediate_size": 3072}
QWEN3_4B = QWEN3_8B | {"hidden_size": 2560, "intermediate_size": 9728}
TINY = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def create_random_model(directory: Path, shape: dict[str, int], mean_reply: int | None = None) -> str:
    """Save a Qwen3 model with random weights, whose token n is the word `wn`, and return its directory.

    It samples almost uniformly, so replies reach their token limit. With `mean_reply`, enough of its tokens are end
    tokens that reply lengths are geometric with that mean.
    """
    size = shape["vocab_size"]
    end_token_ids = list(range(1, 1 + round(size / mean_reply))) if mean_reply else [1]
    config = Qwen3Config(
        **shape, head_dim=128, tie_word_embeddings=True, max_position_embeddings=40960, eos_token_id=end_token_ids
    )
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    torch.cuda.empty_cache()
    vocabulary = {"<pad>": 0, "<end>": 1} | {f"w{token}": token for token in range(2, size)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>").save_pretrained(directory)
    return str(directory)


def get_default_model(directory: Path, smoke: bool) -> str:
    """Return a tiny model if `smoke`, else Qwen3-1.7B's shape on a GPU and the real SmolLM2-135M on a CPU."""
    return (
        create_random_model(directory, TINY if smoke else QWEN3_1_7B) if smoke or GPU else find_model(SMOLLM).directory
    )


def generate_prompts(count: int, min_tokens: int, max_tokens: int) -> list[str]:
    """Return `count` random prompts for `create_random_model`, of `min_tokens` to `max_tokens` tokens."""
    rng = np.random.default_rng(0)
    words = (rng.integers(500, TINY["vocab_size"], size) for size in rng.integers(min_tokens, max_tokens + 1, count))
    return [" ".join(f"w{token}" for token in tokens) for tokens in words]


def build_nq_prompts(nq: Path, count: int, passages: int) -> list[str]:
    """Return the first `count` questions of `nq`, each preceded by its top `passages` BM25 results."""
    return [
        "\n".join([*(hit.text for hit in marl.search(nq, task.question, top_k=passages)), f"Question: {task.question}"])
        for task in marl.data_show(nq)[:count]
    ]


def generate_samples(
    count: int, prompt_range: tuple[int, int], reply_range: tuple[int, int], seed: int = 0
) -> list[Sample]:
    """Return `count` random samples with no common prefix. Both length ranges are inclusive."""
    rng = np.random.default_rng(seed)
    samples = []
    for index in range(count):
        start, length = rng.integers(*prompt_range, endpoint=True), rng.integers(*reply_range, endpoint=True)
        tokens = rng.integers(TINY["vocab_size"], size=start + length, dtype=np.int32)
        tokens[0] = index % TINY["vocab_size"]
        ones = np.ones(length, np.float32)
        targets = np.arange(start, start + length, dtype=np.int32)
        samples.append(
            Sample("agent", tokens, targets, -30 * ones, ones, ones * rng.normal(), ones / count / int(length))
        )
    return samples


def write_questions(path: Path, questions: Iterable[str]) -> str:
    path.write_text("".join(json.dumps({"question": question, "answer": "none"}) + "\n" for question in questions))
    return str(path)


def run_timed_steps(settings: dict[str, Any], overrides: dict[str, Any], warm_up: int, repeats: int) -> list[Row]:
    """Train, and return the metrics of the `repeats` steps that follow `warm_up` steps.

    The run continues for `max_staleness` more steps, so that every timed step also samples for a later one.
    """
    steps = warm_up + repeats + overrides["train.max_staleness"]
    fixed_overrides = {"train.steps": steps, "data.eval_limit": 0, "checkpoint.every": steps}
    fixed_overrides["reward"] = "benchmarks.rewards:compute_hash_reward"
    fixed_overrides["data.eval"] = settings["data"]["train"]  # so that nothing is held out
    with create_temporary_directory() as directory:  # a checkpoint of 1.7B takes 20 GB
        result = marl.train(settings, overrides, fixed_overrides, {"run.dir": directory / "run"}, quiet=True)
    return result.metrics[warm_up : warm_up + repeats]
