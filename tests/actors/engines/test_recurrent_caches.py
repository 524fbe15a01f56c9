"""The transformers engine on models with recurrent layers, attention sinks or shared KV layers."""

import numpy as np
import pytest

from actors.engines.hf import recurrent_cache
from tests.actors.engines.test_engines import PROMPT, EngineHarness, make_request


@pytest.fixture
def harness(model, family):
    harness = EngineHarness("transformers", model(family))
    harness.run(harness.load_weights(model(family)))
    yield harness
    harness.close()


@pytest.fixture
def token_counts(harness):
    """The number of tokens in each forward pass of the engine."""
    counts = []
    embeddings = harness.engine._cache.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def generate_and_verify(harness, *requests):
    replies = harness.generate_replies(*requests)
    for request, reply in zip(requests, replies, strict=True):
        assert reply.logprobs == harness.compute_expected_logprobs(request, reply)
    return replies


@pytest.mark.parametrize("family", ["qwen3.5", "gpt-oss", "gemma4", "bamba"])
def test_decoding_computes_each_token_once(harness, token_counts, monkeypatch):
    monkeypatch.setattr("actors.engines.hf.engine.propose_draft", lambda tokens: [])  # A draft adds tokens.
    generate_and_verify(harness, make_request(0, PROMPT[:20], 5), make_request(1, PROMPT[30:33], 4))
    assert sum(token_counts) == (20 + 4) + (3 + 3)


@pytest.mark.parametrize("family", ["qwen3.5"])
def test_hybrid_model_resumes_after_a_prompt_a_reply_and_a_shared_prefix(harness, token_counts):
    prompt = PROMPT[:40]
    first, _ = generate_and_verify(harness, make_request(0, prompt, 4), make_request(1, prompt, 4))
    assert token_counts[0] == 40
    next_turn = np.concatenate([prompt, first.tokens, PROMPT[:3]])
    questions = [np.concatenate([prompt[:25], PROMPT[start : start + 5]]) for start in (100, 200)]
    requests = [make_request(2, tokens, 2) for tokens in (prompt, next_turn, *questions)]
    # The first question finds no snapshot where it leaves the prompt, and takes one for the second.
    assert [reply.cached for reply in generate_and_verify(harness, *requests)] == [39, 43, 0, 25]


@pytest.mark.parametrize("family", ["qwen3.5"])
def test_random_prompts_stay_exact_when_snapshots_are_evicted(harness, monkeypatch):
    monkeypatch.setattr(recurrent_cache, "MAX_SNAPSHOT_BYTES", 0)
    rng = np.random.default_rng(0)
    for _ in range(4):
        prompts = [rng.integers(3, 5, rng.integers(1, 7), dtype=np.int32) for _ in range(5)]
        generate_and_verify(harness, *(make_request(0, prompt, 3, temperature=0) for prompt in prompts))
        assert len(harness.engine._cache._snapshots) <= len(prompts) * 2
