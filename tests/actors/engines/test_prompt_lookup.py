"""Speculative decoding in the transformers engine."""

import numpy as np
import pytest

from actors.engines.hf.prompt_lookup import propose_draft
from tests.actors.engines.test_engines import EngineHarness, make_request


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 1], [1]),
        ([1, 2, 3, 4, 1, 5, 6, 7, 1], [5, 6]),
        ([1, 2, 3, 4, 5, 6, 7, 2, 8, 1, 2], [3, 4, 5, 6]),
        ([2, 5, 6, 2, 2], [2]),
    ],
)
def test_draft_continues_the_last_occurrence_of_the_longest_suffix(tokens, expected):
    assert propose_draft(tokens) == expected


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_drafts_save_forward_passes_and_do_not_change_replies(model, architecture, monkeypatch):
    harness = EngineHarness("transformers", model(architecture))
    harness.run(harness.load_weights(model(architecture)))
    forward_passes = []
    harness.engine._cache.model.register_forward_hook(lambda *_: forward_passes.append(None))
    prompt = np.arange(10, 30, dtype=np.int32)
    requests = [make_request(seed, prompt, 15 + seed % 2) for seed in (0, 0, 1, 2)]
    monkeypatch.setattr("actors.engines.hf.engine.propose_draft", lambda tokens: [])
    expected_replies = harness.generate_replies(*requests)
    assert len(forward_passes) == 16

    def propose_partly_correct_draft(tokens):
        for reply in expected_replies:
            sequence = [*prompt.tolist(), *reply.tokens.tolist()]
            if sequence[: len(tokens)] == tokens:
                return [*sequence[len(tokens) :][:2], 7, 7]

    monkeypatch.setattr("actors.engines.hf.engine.propose_draft", propose_partly_correct_draft)
    harness.run(harness.load_weights(model(architecture)))
    for _ in range(2):  # The second time, the drafts are already in the cache.
        forward_passes.clear()
        for reply, expected in zip(harness.generate_replies(*requests), expected_replies, strict=True):
            assert reply.tokens.tolist() == expected.tokens.tolist()
            assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-5)
        assert len(forward_passes) <= 6
    harness.close()
