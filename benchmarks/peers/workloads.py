"""The models and prompts on which the trainers are compared."""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks import workloads
from benchmarks.gpu_check.model import CHATML
from benchmarks.peers.job import Workload
from marl.models.hub import find_model

TEMPLATE_TOKENS = ["<pad>", "<|im_end|>", "<|im_start|>", "\n", "user", "assistant"]
"""The first ids of the vocabulary. verl requires a chat template, and of a Qwen3 model a token for the newline."""
TEMPLATE_ALLOWANCE = 16
"""An upper bound on the tokens that the chat template adds to a prompt."""
RANDOM_WORKLOADS = {
    "long": {"prompt_range": (2000, 4500), "max_tokens": 256, "mean_reply": None},
    "short": {"prompt_range": (200, 200), "max_tokens": 1024, "mean_reply": 500},
}
SMOKE_DIVISOR = 32
"""`--smoke` divides every length by this."""


def create_workload(name: str, step_count: int, smoke: bool, nq: Path, directory: Path) -> Workload:
    """Return the workload `name`, with prompts for `step_count` steps. A random model is saved in `directory`."""
    if name == "nq":
        prompts = workloads.build_nq_prompts(nq, 2 * step_count, passages=3)
        return Workload(name, find_model(workloads.SMOLLM).directory, prompts, 2, 64, 2048)
    shape, batch_size, divisor = (workloads.TINY, 2, SMOKE_DIVISOR) if smoke else (workloads.QWEN3_1_7B, 8, 1)
    lengths = RANDOM_WORKLOADS[name]
    min_prompt, max_prompt = (length // divisor for length in lengths["prompt_range"])
    max_tokens = lengths["max_tokens"] // divisor
    mean_reply = lengths["mean_reply"] and lengths["mean_reply"] // divisor
    model = workloads.create_random_model(directory, shape, mean_reply)
    create_chat_tokenizer(shape["vocab_size"]).save_pretrained(directory)
    prompts = workloads.generate_prompts(batch_size * step_count, min_prompt, max_prompt)
    max_context = max_prompt + TEMPLATE_ALLOWANCE + max_tokens
    return Workload(name, model, prompts, batch_size, max_tokens, max_context, mean_reply)


def create_chat_tokenizer(vocabulary_size: int) -> PreTrainedTokenizerFast:
    """Return a tokenizer with the ChatML template, whose token n after `TEMPLATE_TOKENS` is the word `wn`."""
    words = [f"w{token_id}" for token_id in range(len(TEMPLATE_TOKENS), vocabulary_size)]
    vocabulary = {token: token_id for token_id, token in enumerate(TEMPLATE_TOKENS + words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(TEMPLATE_TOKENS[:3])
    tokenizer.add_tokens([AddedToken("\n", normalized=False)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<|im_end|>", chat_template=CHATML
    )
