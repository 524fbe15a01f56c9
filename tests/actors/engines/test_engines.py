"""The contract of `marl.engine.Engine`, checked for each built-in engine against unmodified transformers."""

import asyncio
import json

import numpy as np
import pytest
import torch

from actors.engines import ENGINES
from marl import UserError
from marl.engine import EngineSpec, Request
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.weight_transfer import SharedWeightBuffer
from marl.plugins.loader import import_object
from tests import tiny

ENGINE_KINDS = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
PROMPT = np.arange(10, 310, dtype=np.int32)
"""Longer than one block of any engine's prefix cache."""


class EngineHarness:
    """An engine and its event loop. As in training, it starts with NaN weights and loads them from a shared buffer."""

    def __init__(self, kind, model_directory, **engine_args):
        on_gpu = kind == "vllm" and torch.cuda.is_available()
        dtype, self.tolerance = ("bfloat16", 0.2) if on_gpu else ("float32", 1e-4)
        self.event_loop = asyncio.new_event_loop()
        self.run = self.event_loop.run_until_complete
        parameters = tiny.load_reference_model(model_directory).named_parameters()
        self.weight_buffer = SharedWeightBuffer(dtype, {name: tuple(weight.shape) for name, weight in parameters})
        spec = EngineSpec(
            model_directory, dtype, 1024, poisoned=True, memory_share=0.05 if on_gpu else 0.0, args=engine_args
        )

        async def create_engine():
            return import_object(kind, "", ENGINES)(spec)

        self.engine = self.run(create_engine())

    async def load_weights(self, model_directory):
        """Send the model's weights to the engine, and make that model the reference."""
        self.reference_model = tiny.load_reference_model(model_directory)
        file = self.weight_buffer.file
        for name, tensor in file.tensors(file.map()):
            tensor.copy_(self.reference_model.get_parameter(name).detach())
        await self.engine.load(file)

    def generate_replies(self, *requests):
        """Run `requests` concurrently, and return their replies."""

        async def gather_replies():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return self.run(gather_replies())

    def compute_expected_logprobs(self, request, reply):
        """Return the reference model's log-probabilities of the reply's tokens, wrapped in `pytest.approx`."""
        tokens = [*request.prompt, *reply.tokens]
        logprobs = tiny.compute_reference_logprobs(self.reference_model, tokens, request.temperature or 1)
        return pytest.approx(logprobs[len(request.prompt) - 1 :].detach().numpy(), abs=self.tolerance)

    def close(self):
        self.run(self.engine.close())
        self.run(asyncio.sleep(0.1))  # Lets the engine's canceled background tasks finish.
        self.event_loop.close()


@pytest.fixture(scope="module", params=ENGINE_KINDS)
def shared_harness(request, model):
    # On a GPU, CUDA graphs stay enabled, because weight updates must work with them.
    enforce_eager = request.param == "vllm" and not torch.cuda.is_available()
    harness = EngineHarness(request.param, model(), **({"enforce_eager": True} if enforce_eager else {}))
    yield harness
    harness.close()


@pytest.fixture
def harness(shared_harness, model):
    """The module's engine, reset to the default model's weights and an empty prefix cache."""
    shared_harness.run(shared_harness.load_weights(model()))
    return shared_harness


def make_request(seed=0, prompt=PROMPT, max_tokens=12, temperature=1.0, **options):
    return Request(prompt, max_tokens, temperature, seed, **options)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
def test_logprobs_match_the_reference_at_the_requested_temperature(harness, temperature):
    requests = [make_request(seed, PROMPT[: 1 + 37 * (seed % 5)], 5 + seed, temperature) for seed in range(10)]
    for request, reply in zip(requests, harness.generate_replies(*requests), strict=True):
        assert (len(reply.tokens), reply.stop) == (request.max_tokens, "length")
        assert reply.logprobs == harness.compute_expected_logprobs(request, reply)


def test_tokens_are_sampled_from_the_untruncated_distribution(harness):
    sample_count = 600
    replies = harness.generate_replies(*(make_request(seed, PROMPT[:3], 1, 0.5) for seed in range(sample_count)))
    logits = harness.reference_model(torch.tensor(PROMPT[None, :3])).logits[0, -1].detach()
    logprobs = (logits / 0.5).log_softmax(-1)
    sampled_logprobs = logprobs[[int(reply.tokens[0]) for reply in replies]]
    standard_error = sampled_logprobs.std() / sample_count**0.5
    assert abs(sampled_logprobs.mean() - logprobs.exp() @ logprobs) < 4 * standard_error


def test_greedy_decoding_selects_the_argmax(harness):
    (reply,) = harness.generate_replies(make_request(temperature=0))
    input_ids = torch.tensor([[*PROMPT, *reply.tokens[:-1]]])
    logits = harness.reference_model(input_ids).logits[0, len(PROMPT) - 1 :].detach()
    assert (logits.max(-1).values - logits[range(12), reply.tokens]).max() <= harness.tolerance


def test_schema_constrains_its_request_but_not_the_rest_of_the_batch(harness, model):
    properties = {"n": {"type": "integer", "enum": [1, 2]}, "text": {"type": "string", "maxLength": 5}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    tokenizer = ChatTokenizer(model())
    constrained_requests = [
        make_request(seed, max_tokens=80, end_tokens=tokenizer.end_tokens, schema=json.dumps(schema))
        for seed in range(4)
    ]
    unconstrained, *replies = harness.generate_replies(make_request(), *constrained_requests)
    assert unconstrained.logprobs == harness.compute_expected_logprobs(make_request(), unconstrained)
    for reply in replies:
        value = json.loads(tokenizer.decode(reply.tokens[:-1].tolist()))
        assert reply.stop == "end"
        assert value["n"] in (1, 2)
        assert len(value["text"]) <= 5


def test_logprobs_are_normalized_over_the_allowed_tokens(harness):
    requests = [make_request(max_tokens=1, temperature=0, allowed_tokens=tokens) for tokens in ((7, 9), (11, 8), ())]
    *replies, unconstrained = harness.generate_replies(*requests)
    assert unconstrained.logprobs == harness.compute_expected_logprobs(requests[-1], unconstrained)
    for request, reply in zip(requests, replies, strict=False):
        sequences = ([*request.prompt, token] for token in request.allowed_tokens)
        logprobs = [tiny.compute_reference_logprobs(harness.reference_model, tokens, 1)[-1] for tokens in sequences]
        expected = torch.stack(logprobs).detach().log_softmax(-1)[request.allowed_tokens.index(reply.tokens[0])]
        assert reply.logprobs[0] == pytest.approx(float(expected), abs=harness.tolerance)
        assert reply.logprobs[0] >= np.log(0.5)


def test_seed_determines_the_reply(harness):
    first, other, repeated = (
        harness.generate_replies(make_request(seed, PROMPT[:9]))[0].tokens.tolist() for seed in (1, 2, 1)
    )
    assert first == repeated != other


def test_any_end_token_stops_generation_and_is_included_even_at_max_tokens(harness):
    (baseline,) = harness.generate_replies(make_request(prompt=PROMPT[:9]))
    end_tokens = (2, int(baseline.tokens[3]))
    for max_tokens in (4, 12):
        request = make_request(prompt=PROMPT[:9], max_tokens=max_tokens, end_tokens=end_tokens)
        (reply,) = harness.generate_replies(request)
        assert (reply.tokens.tolist(), reply.stop) == (baseline.tokens[:4].tolist(), "end")


def test_generation_stops_at_the_token_that_completes_a_stop_string(harness, model):
    tokenizer = ChatTokenizer(model())
    (baseline,) = harness.generate_replies(make_request(prompt=PROMPT[:9], max_tokens=200))
    texts = [tokenizer.decode([token]) for token in baseline.tokens.tolist()]
    # The stop string spans two tokens and ends inside the second.
    candidates = [
        (index, texts[index - 1] + texts[index][0])
        for index in range(1, 200)
        if texts[index - 1] and len(texts[index]) > 1
    ]
    stop_index, stop_string = next(
        (index, text) for index, text in candidates if text.isascii() and text not in "".join(texts[:index])
    )
    for max_tokens in (stop_index + 1, 200):
        request = make_request(prompt=PROMPT[:9], max_tokens=max_tokens, stop=(stop_string,))
        (reply,) = harness.generate_replies(request)
        assert (reply.tokens.tolist(), reply.stop) == (baseline.tokens[: stop_index + 1].tolist(), "string")
        assert reply.logprobs == harness.compute_expected_logprobs(request, reply)


def test_request_accepts_many_stop_strings(harness):
    (reply,) = harness.generate_replies(make_request(stop=tuple(f"never {index}" for index in range(20))))
    assert reply.stop == "length"


def test_invalid_schema_raises_user_error_and_the_engine_stays_usable(harness):
    with pytest.raises(UserError, match="strung"):
        harness.generate_replies(make_request(schema='{"type": "strung"}'))
    assert len(harness.generate_replies(make_request())[0].tokens) == 12


def test_token_id_beyond_the_tokenizer_vocabulary_is_accepted(harness):
    request = make_request(prompt=np.array([5, tiny.VOCAB_SIZE - 1], np.int32), stop=("never",))
    (reply,) = harness.generate_replies(request)
    assert reply.logprobs == harness.compute_expected_logprobs(request, reply)


def test_repeated_prompt_hits_the_prefix_cache(harness):
    (first,) = harness.generate_replies(make_request())
    (second,) = harness.generate_replies(make_request(1))
    assert first.cached == 0
    assert second.cached >= 256
    assert second.logprobs == harness.compute_expected_logprobs(make_request(1), second)


def test_weight_update_applies_to_in_flight_and_later_requests(harness, model):
    tiny.load_reference_model(model(seed=1))  # Loaded in advance, or vLLM would finish the request in the meantime.

    async def update_during_request():
        in_flight = asyncio.create_task(harness.engine.generate(make_request(max_tokens=700)))
        await harness.engine.generate(make_request(max_tokens=2))
        await harness.load_weights(model(seed=1))
        assert not in_flight.done()
        return await in_flight

    reply = harness.run(update_during_request())
    assert len(reply.tokens) == len(reply.logprobs) == 700
    expected_last_logprob = harness.compute_expected_logprobs(make_request(), reply).expected[-1]
    assert reply.logprobs[-1] == pytest.approx(expected_last_logprob, abs=harness.tolerance)
    (later_reply,) = harness.generate_replies(make_request(3))
    assert later_reply.logprobs == harness.compute_expected_logprobs(make_request(3), later_reply)


def test_score_uses_the_most_recently_loaded_weights(harness, model):
    for seed in (1, 0):
        harness.run(harness.load_weights(model(seed=seed)))
        expected = tiny.compute_reference_logprobs(harness.reference_model, PROMPT[:30]).detach().numpy()
        assert harness.run(harness.engine.score(PROMPT[:30])) == pytest.approx(expected, abs=harness.tolerance)


@pytest.mark.parametrize("kind", ENGINE_KINDS)
def test_error_names_an_unknown_engine_argument(kind, model):
    with pytest.raises(UserError, match="max_num_seq"):
        import_object(kind, "", ENGINES)(EngineSpec(model(), "float32", 64, args={"max_num_seq": 1}))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_transformers_engine_matches_each_architecture_when_its_cache_overflows(model, architecture):
    harness = EngineHarness("transformers", model(architecture), cache_tokens=1, max_batch=9)
    assert np.isnan(harness.run(harness.engine.score(PROMPT[:5]))).all()
    harness.run(harness.load_weights(model(architecture)))
    requests = [make_request(seed, np.roll(PROMPT, seed // 2), 6) for seed in range(20)]
    for request, reply in zip(requests, harness.generate_replies(*requests), strict=True):
        assert reply.logprobs == harness.compute_expected_logprobs(request, reply)
    harness.close()


def test_transformers_engines_use_the_node_copy_of_the_weights_in_place(model):
    harness = EngineHarness("transformers", model())
    harness.run(harness.load_weights(model()))
    harness.weight_buffer.file.map()[:] = 0
    uniform_logprobs = np.full(4, -np.log(tiny.VOCAB_SIZE))
    assert harness.run(harness.engine.score(PROMPT[:5])) == pytest.approx(uniform_logprobs, abs=1e-5)
    harness.close()


def test_load_discards_a_prefix_cached_from_a_partly_updated_file(model):
    harness = EngineHarness("transformers", model())
    harness.run(harness.load_weights(model()))
    bits = harness.weight_buffer.file.map()
    bits[: len(bits) // 2 : 2] = 0
    request = make_request()
    (reply_during_update,) = harness.generate_replies(request)
    assert reply_during_update.logprobs != harness.compute_expected_logprobs(request, reply_during_update)
    harness.run(harness.load_weights(model()))
    (reply,) = harness.generate_replies(request)
    assert reply.cached == 0
    assert reply.logprobs == harness.compute_expected_logprobs(request, reply)
    harness.close()


def test_trimming_memory_does_not_change_an_in_flight_reply(model):
    harness = EngineHarness("transformers", model())
    harness.run(harness.load_weights(model()))
    request = make_request(max_tokens=40)

    async def trim_during_request():
        in_flight = asyncio.create_task(harness.engine.generate(request))
        await harness.engine.generate(make_request(max_tokens=2))
        await harness.engine.trim_memory()
        assert not in_flight.done()
        return await in_flight

    reply = harness.run(trim_during_request())
    assert reply.logprobs == harness.compute_expected_logprobs(request, reply)
    harness.close()
