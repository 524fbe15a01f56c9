"""Builds a random-weight model that can read a real corpus: `python -m benchmarks.gpu_check.model CORPUS OUTPUT`."""

import argparse
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from benchmarks import workloads
from marl.data.corpus import Corpus
from marl.data.sources import locate_source

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPES = {"tiny": workloads.TINY, "0.6b": workloads.QWEN3_0_6B, "1.7b": workloads.QWEN3_1_7B, "4b": workloads.QWEN3_4B}
SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]
"""The second has id 1, which is the end token of `workloads.create_random_model`."""


def build_tokenizer(corpus: str, vocabulary_size: int, mean_line_tokens: int) -> PreTrainedTokenizerFast:
    """Train byte-level BPE on `corpus`, and pad it to `vocabulary_size` with placeholder words.

    A random model samples almost uniformly, so its queries contain words of the corpus. One token in
    `mean_line_tokens` ends in a newline, which gives its one-line replies geometric lengths with that mean.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size // 2,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((passage.text for passage in Corpus(locate_source(corpus)).iter_passages()), trainer)
    state = json.loads(tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    first_newline_id = vocabulary_size - vocabulary_size // mean_line_tokens
    for token_id in range(len(vocabulary), vocabulary_size):
        # In the byte-level alphabet, Ġ is a space and Ċ is a newline.
        vocabulary[f"Ġw{token_id}Ċ" if token_id >= first_newline_id else f"Ġw{token_id}"] = token_id
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)), eos_token=SPECIAL_TOKENS[1], chat_template=CHATML
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1.7b", help="the size of Qwen3, or two small layers")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    workloads.create_random_model(arguments.output_directory, shape)
    mean_line_tokens = 10 if arguments.shape == "tiny" else 100
    tokenizer = build_tokenizer(arguments.corpus, shape["vocab_size"], mean_line_tokens)
    tokenizer.save_pretrained(arguments.output_directory)


if __name__ == "__main__":
    main()
