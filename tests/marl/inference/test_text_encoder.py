"""The word cache returns the tokenizer's own ids, and is disabled for a tokenizer whose words depend on each other."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from marl.inference import text_encoder
from marl.inference.text_encoder import TextEncoder

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_OSS_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FRAGMENTS = [*"      \n\n\r\t\x00\x1c\x85\xa0\u2000\u3000\u0301aeB17./'中😀", "the", "'s", "<end>", "<|x|>"]
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTES_ONLY = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def split_on_pattern(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES_ONLY])


def generate_texts(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(30))) for _ in range(1000)]


@pytest.mark.parametrize(
    ("pre_tokenizer", "normalizer", "added_token", "splits_words"),
    [
        (BYTE_LEVEL, None, "<end>", True),
        (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTE_LEVEL]), None, "<end>", True),
        (split_on_pattern(QWEN_PATTERN), normalizers.NFC(), "<end>", True),
        (split_on_pattern(GPT_OSS_PATTERN), None, AddedToken("<end>", lstrip=True), True),
        (BYTE_LEVEL, None, AddedToken("<end>", rstrip=True), False),
        (BYTE_LEVEL, None, "a e", False),
        (BYTE_LEVEL, normalizers.Prepend("_"), "<end>", False),
        (BYTES_ONLY, None, "<end>", False),
        (split_on_pattern(r"\S+ ?|\s"), None, "<end>", False),
        (None, normalizers.Replace(" ", "▁"), "<end>", False),
    ],
)
def test_ids_equal_the_tokenizers_on_random_texts(monkeypatch, pre_tokenizer, normalizer, added_token, splits_words):
    monkeypatch.setattr(text_encoder, "MAX_CACHE_BYTES", 100_000)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.normalizer = normalizer
    trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=["<|x|>"], show_progress=False)
    tokenizer.train_from_iterator(generate_texts(0), trainer)
    tokenizer.add_tokens([added_token])
    encoder = TextEncoder(tokenizer)
    assert encoder.splits_words == splits_words
    for text in generate_texts(1):
        assert encoder.encode_text(text).tolist() == tokenizer.encode(text, add_special_tokens=False).ids, repr(text)
    if splits_words:
        assert 0 < len(encoder._tokens_by_word) < 1000
