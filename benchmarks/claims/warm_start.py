"""Creates the tiny model, and trains it on the demonstrations with `marl sft`. Every run starts from the result."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

import marl
from benchmarks.claims.demonstrations import generate_demonstrations
from marl.system.atomic_write import write_atomically, write_text_atomically

MODEL_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 24,
}
EXAMPLE_COUNT = 12000
TRAIN_SETTINGS = {"questions": 32, "episodes": 1, "lr": 3e-3, "warmup": 20, "schedule": "linear"}


def create_warm_model(directory: Path, example_count: int = EXAMPLE_COUNT) -> Path:
    """Return the directory of the fine-tuned model in `directory`, after doing whatever an earlier call has not."""
    random_model, run, warm_model = directory / "random", directory / "run", directory / "model"
    if warm_model.exists():
        return warm_model
    directory.mkdir(parents=True, exist_ok=True)
    conversations = generate_demonstrations(example_count)
    data_path = directory / "conversations.jsonl"
    write_text_atomically(data_path, "".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    if not random_model.exists():
        with write_atomically(random_model) as path:
            _save_random_model(path, (message["content"] for messages in conversations for message in messages))
    settings = {"model": str(random_model), "workflow": "direct", "dtype": "float32", "train": TRAIN_SETTINGS}
    marl.sft(settings, {"data.train": str(data_path), "run.dir": run, "cluster.gpus": 0}, epochs=1, quiet=True)
    return marl.export(run, warm_model, weights_only=True)


def _save_random_model(directory: Path, texts: Iterable[str]) -> None:
    """Save a Qwen3 model with random weights, whose tokens are the line break and the words of `texts`."""
    words = ["<end>", "<unknown>", "\n", *sorted({word for text in texts for word in text.split()})]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated")]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(directory)
    config = Qwen3Config(**MODEL_SHAPE, vocab_size=len(words), tie_word_embeddings=True, eos_token_id=0)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
