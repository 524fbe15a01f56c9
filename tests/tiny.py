"""Randomly initialized transformers models and a BPE tokenizer that are small enough to build in each test run."""

import functools

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from marl.data.synthetic.encyclopedia import generate_encyclopedia

VOCAB_SIZE = 512
"""Larger than the tokenizer's vocabulary, as in real models with a padded LM head."""

SMALL_VLLM_ARGS = (
    {"gpu_memory_utilization": 0.03, "kv_cache_memory_bytes": 1 << 28} if torch.cuda.is_available() else {}
)
"""A value for `engine.args` that lets several vLLM engines share one GPU."""

# ChatML with JSON tool calls. Like Qwen3's template, it drops the reasoning of earlier replies.
CHAT_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content.split('</think>')[-1] if message.role == 'assistant' else message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

ARCHITECTURES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": False},
    "sliding": {
        "model_type": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "convolution": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "capped": {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "scaled": {"model_type": "granite", "logits_scaling": 4.0, "attention_dropout": 0.5},
}


@functools.cache
def _train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=480,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(generate_encyclopedia(0).splitlines()[:200], trainer)
    tokenizer.add_tokens([AddedToken(tag) for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>")])
    return tokenizer


def save_tokenizer(directory, template=CHAT_TEMPLATE):
    """Save the tokenizer with the chat `template` to `directory`, and return the directory as a string."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=_train_tokenizer(), eos_token="<|im_end|>", chat_template=template
    )
    tokenizer.save_pretrained(directory)
    return str(directory)


def save_model(directory, architecture="llama", seed=0, template=CHAT_TEMPLATE, layers=2):
    """Save a random model and the tokenizer to `directory`, and return the directory as a string."""
    config = AutoConfig.for_model(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        max_position_embeddings=4096,
        initializer_range=0.1,
        bos_token_id=None,
        pad_token_id=None,
        eos_token_id=[2, 0],
        **ARCHITECTURES[architecture],
    )
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return save_tokenizer(directory, template)


@functools.cache
def load_reference_model(directory):
    """Load the model with unmodified transformers, in float32 with eager attention."""
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager").eval()


def compute_reference_logprobs(model, tokens, temperature=1.0):
    """Return the log-probability of each token after the first, from one ordinary forward pass."""
    tokens = torch.tensor(list(map(int, tokens)))
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
