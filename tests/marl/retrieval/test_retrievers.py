import asyncio
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from marl.api.data import search
from marl.cli import app
from marl.config import load_config
from marl.errors import Outage, UserError
from marl.network import retry
from marl.records import Passage
from marl.retrieval.batching import BatchingRetriever
from marl.retrieval.factory import create_search_tool, ensure_index, fuse_rankings, search_blocking
from tests.mock_server import MockServer, make_response

TEXTS = ["oslo fjord", "bern bears bears", "oslo fjord", "", "rome old old old", "lima sea", "quito high", "baku wind"]


def make_search_config(**settings):
    return load_config({"model": "m", "search": settings}).search


@pytest.fixture
def corpus_path(tmp_path):
    """The path, as a string, of a corpus of `TEXTS` in Search-R1's format."""
    rows = [{"id": index, "contents": text and f'"town"\n{text}'} for index, text in enumerate(TEXTS)]
    path = tmp_path / "corpus.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """The directory of a randomly initialized BERT, in which texts that share words have similar embeddings."""
    pytest.importorskip("faiss")
    from transformers import BertConfig, BertModel, BertTokenizer

    directory = tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "passage", *sorted(set(" ".join(TEXTS).split()))]
    BertTokenizer({word: token_id for token_id, word in enumerate(words)}).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(directory)
    return str(directory)


@pytest.fixture
def retrieval_server(monkeypatch):
    """A mock Search-R1 retriever that returns each query as the text of its results."""

    def handle_retrieve_request(handler):
        body = json.loads(handler.body)
        assert body["return_scores"]
        hits = [[{"document": {"contents": f'"T"\n{query}'}, "score": 2}] * body["topk"] for query in body["queries"]]
        make_response({"result": hits})(handler)

    monkeypatch.setattr(retry, "RETRY_DELAYS", (0, 0))
    monkeypatch.setenv("no_proxy", "*")
    with MockServer() as server:
        server.set_route("/retrieve", handle_retrieve_request)
        yield server


def test_embedding_is_the_mean_over_the_prefixed_text_in_any_batch(encoder):
    from transformers import AutoModel, AutoTokenizer

    from marl.retrieval.encoder import TextEncoder

    model = AutoModel.from_pretrained(encoder)
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    vectors = TextEncoder(encoder).encode([*TEXTS, "sea " * 900], "query")
    for text, vector in zip(TEXTS, vectors, strict=False):
        mean = model(**tokenizer(f"query: {text}", return_tensors="pt")).last_hidden_state[0].mean(0).detach()
        np.testing.assert_allclose(vector, mean / mean.norm(), atol=1e-5)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_dense_and_hybrid_search_find_the_passage(corpus_path, encoder, kind):
    results = search(corpus_path, "lima sea \ud83d", f"search.kind={kind}", f"search.encoder={encoder}", top_k=50)
    assert (results[0].id, results[0].text, len(results)) == ("5", "lima sea", 6)


def test_vector_index_is_written_atomically_and_cached_by_content(corpus_path, encoder):
    def interrupt_build(passage_count):
        raise KeyboardInterrupt

    config = make_search_config(corpus=corpus_path, kind="dense", encoder=encoder)
    index_directory = ensure_index(make_search_config(corpus=corpus_path))
    with pytest.raises(KeyboardInterrupt):
        ensure_index(config, interrupt_build)
    with pytest.raises(UserError, match="MARL_CACHE"):
        create_search_tool(config, index_directory)

    ensure_index(config)
    os.utime(corpus_path, (0, 0))
    progress_counts = []
    ensure_index(config, progress_counts.append)
    assert progress_counts == [6]  # Only the BM25 index is rebuilt.

    with Path(corpus_path).open("a") as file:
        file.write('{"id": "new", "text": "high wind"}')
    assert search_blocking(config, ensure_index(config), "high wind", 1)[0].id == "new"
    assert len(list(index_directory.parent.glob("*.faiss"))) == 1


def test_external_faiss_index_has_a_row_per_line_and_is_validated(corpus_path, encoder, tmp_path):
    import faiss

    from marl.retrieval.encoder import TextEncoder

    faiss_path = tmp_path / "external.index"
    overrides = {"search.kind": "dense", "search.encoder": encoder, "search.faiss": faiss_path}

    def search_vectors(vectors, index_type="Flat", metric=faiss.METRIC_INNER_PRODUCT):
        index = faiss.index_factory(vectors.shape[1], index_type, metric)
        index.train(vectors)
        index.add(vectors)
        faiss.write_index(index, str(faiss_path))
        return search(corpus_path, "lima sea", overrides)[0]

    vectors = TextEncoder(encoder).encode([f"town\n{text}" for text in TEXTS], "passage")
    top_result = search_vectors(vectors)
    assert top_result.id == "5"
    for index_type in ("HNSW8", "IVF1,Flat"):
        assert search_vectors(vectors, index_type, faiss.METRIC_L2).score == pytest.approx(top_result.score, abs=1e-3)
    invalid_cases = [(vectors[1:], "has 7 rows"), (vectors[:, :9], "9 dimensions"), (vectors[::-1], "in order")]
    for invalid_vectors, message in invalid_cases:
        with pytest.raises(UserError, match=message):
            search_vectors(invalid_vectors)
    faiss_path.write_bytes(faiss_path.read_bytes()[:-99])
    with pytest.raises(UserError, match="not a complete FAISS index"):
        search(corpus_path, "sea", overrides)


def test_missing_dense_extra_is_reported(corpus_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.delitem(sys.modules, "marl.retrieval.dense", raising=False)
    with pytest.raises(UserError, match="`dense` extra"):
        search(corpus_path, "sea", "search.kind=dense")


def test_fusion_sums_reciprocal_ranks():
    a, b, c = (Passage(name, "", name, 9) for name in "abc")
    results = fuse_rankings([[a, b], [c, b]], 2)
    assert [(passage.id, passage.score) for passage in results] == [("b", 0.03226), ("a", 0.01639)]


def test_searches_queue_during_a_batch_and_a_canceled_batch_releases_its_worker():
    batch_sizes = []

    async def search_batch(queries, top_k):
        batch_sizes.append(len(queries))
        await asyncio.sleep(3600 if queries == ["hang"] else 0)
        return [[Passage(query, "", "")] * top_k for query in queries]

    async def run_searches():
        retriever = BatchingRetriever(search_batch, max_concurrency=1)
        hung_search = asyncio.create_task(retriever.search("hang", 1))
        while not batch_sizes:
            await asyncio.sleep(0)
        queued_searches = asyncio.gather(*(retriever.search(str(index), 1 + index % 3) for index in range(200)))
        await asyncio.sleep(0)
        hung_search.cancel()
        return await asyncio.wait_for(queued_searches, 10)

    assert asyncio.run(run_searches()) == [[Passage(str(index), "", "")] * (1 + index % 3) for index in range(200)]
    assert batch_sizes == [1, 128, 72]


def test_concurrent_remote_searches_share_one_request(retrieval_server):
    tool = create_search_tool(make_search_config(url=retrieval_server.url, top_k=2), None)

    async def run_searches():
        return await asyncio.gather(*map(tool, ["a", " ", "长江"]))

    assert asyncio.run(run_searches()) == [[Passage("", "T", "a", 2)] * 2, [], [Passage("", "T", "长江", 2)] * 2]
    assert len(retrieval_server.request_log) == 1


@pytest.mark.parametrize(
    "hit",
    [{"id": 7, "contents": '"T"\nx'}, {"document": {"id": "7", "title": "T", "text": "x", "contents": '"T"\nx'}}],
)
def test_remote_hit_is_parsed_with_or_without_a_document_key(retrieval_server, hit):
    retrieval_server.set_route("/other", make_response({"result": [[hit]]}))
    assert search(f"{retrieval_server.url}/other", "q") == [Passage("7", "T", "x")]


@pytest.mark.parametrize(
    "body", [[], {"result": []}, {"result": [["x"]]}, {"result": [[{"document": {"n": 1}}]]}, "<p>"]
)
def test_malformed_remote_response_is_a_user_error_at_startup_and_an_outage_later(retrieval_server, body):
    retrieval_server.set_route("/retrieve", make_response(body))
    config = make_search_config(url=retrieval_server.url)
    with pytest.raises(UserError, match=r"search\.url: "):
        ensure_index(config)
    with pytest.raises(Outage):
        asyncio.run(create_search_tool(config, None)("q"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"corpus": "c", "url": "http://127.0.0.1"}, "not both"),
        ({"url": "http://me:secret@127.0.0.1"}, "holds a credential"),
        ({"corpus": "c", "faiss": "f"}, "needs search.kind"),
    ],
)
def test_invalid_search_settings_are_rejected(settings, message):
    with pytest.raises(UserError, match=message) as exc_info:
        make_search_config(**settings)
    assert "secret" not in str(exc_info.value)


def test_index_and_search_commands(corpus_path):
    def run_command(*arguments):
        return [json.loads(line) for line in CliRunner().invoke(app, [*arguments, "--json"]).stdout.splitlines()]

    assert [row["passages"] for row in run_command("index", corpus_path)] == [6]
    assert [(row["id"], row["title"]) for row in run_command("search", corpus_path, "bear")] == [("1", "town")]
    with pytest.raises(UserError, match="in quotes"):
        search(corpus_path, "two", "words")
