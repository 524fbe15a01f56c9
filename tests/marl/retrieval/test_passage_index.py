import gzip
import json
import math
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import marl
from marl.data.corpus import Corpus
from marl.errors import UserError
from marl.retrieval.bm25 import analyzer, index_writer
from marl.retrieval.index import PassageIndex, _compute_cache_key, build_index
from tests.conftest import SHARED_DATA

PASSAGES = [
    ("Oslo", "The capital of Norway lies on a fjord."),
    ("Bern", "Bears live in the capital of Switzerland, not in Zürich."),
    ("长江", "长江是亚洲最长的河流。"),
    ("黄河", "黄河流经九个省。"),
]
SPELLING_PAIRS = [
    ("U.S.", "US"),
    ("(Ph.D.)", "PhD"),
    ("J.K.", "J. K."),
    ("12,500", "12500"),
    ("İzmir", "Izmir"),
    ("οδός", "ΟΔΟΣ"),
    ("доро\u0301га", "дорога"),
    ("fjord\xadland", "fjordland"),
    ("Hawai\u02bbi", "Hawaii"),
    ("Walkman™", "Walkman"),
    ("กรุงเทพมหานครเมืองหลวงของประเทศไทยและมหานครอมรรตนโกสนทร", "เมืองหลวง"),
]


def write_corpus(directory, passages=PASSAGES):
    """Write `(title, text)` pairs as a corpus, with their indices as IDs."""
    lines = [json.dumps({"id": index, "title": title, "text": text}) for index, (title, text) in enumerate(passages)]
    path = directory / "corpus.jsonl"
    path.write_text("\n".join(lines))
    return Corpus(path)


def open_index(corpus, cache_directory, progress=None):
    return PassageIndex(build_index(corpus, cache_directory, progress))


def start_build_process(corpus, progress_expression):
    """Build the index of `corpus` in a subprocess, with `progress_expression` as its progress callback."""
    code = (
        "import os, pathlib, sys; from marl.retrieval.index import Corpus, build_index;"
        f"path = pathlib.Path(sys.argv[1]); build_index(Corpus(path), path.parent, {progress_expression})"
    )
    return subprocess.Popen([sys.executable, "-c", code, corpus.path], stdout=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("index")
    return open_index(write_corpus(directory), directory)


@pytest.mark.parametrize(
    ("query", "expected_titles"),
    [
        ("OSLO", ["Oslo"]),
        ("capital with a bear", ["Bern", "Oslo"]),
        ("zurich", ["Bern"]),
        ("亚洲最长的河是哪条？", ["长江", "黄河"]),
        ("not", ["Bern"]),
        ('title:(-fjord* AND "', ["Oslo"]),
        ("", []),
        ("?!", []),
        pytest.param("fjord " + "x " * 10**6 + "bears", ["Oslo"], id="long"),
    ],
)
def test_search_ranks_by_relevance(index, query, expected_titles):
    results = index.search(query, 5)
    assert [passage.title for passage in results] == expected_titles
    for passage in results:
        assert (passage.title, passage.text) == PASSAGES[int(passage.id)]
        assert passage.score > 0


@pytest.mark.parametrize("indexed_side", [0, 1])
def test_spelling_variants_match_each_other(tmp_path, indexed_side):
    index = open_index(write_corpus(tmp_path, [("", pair[indexed_side]) for pair in SPELLING_PAIRS]), tmp_path)
    results = [[passage.text for passage in index.search(pair[1 - indexed_side], 5)] for pair in SPELLING_PAIRS]
    assert results == [[pair[indexed_side]] for pair in SPELLING_PAIRS]


def test_search_api_takes_top_k_from_an_argument_or_a_setting(tmp_path):
    path = write_corpus(tmp_path, [(f"t{index}", "same") for index in range(20)]).path
    assert len(marl.search(path, "same")) == 10
    assert len(marl.search(path, "same", top_k=3)) == 3
    assert len(marl.search(path, "same", "search.top_k=2")) == 2


def test_top_k_bounds_the_result_count(index):
    assert [len(index.search("capital", top_k)) for top_k in (0, 1, 10**12)] == [0, 1, 2]


def test_fuzzed_queries_return_sorted_results(index):
    rng = random.Random(0)
    for _ in range(300):
        results = index.search("".join(rng.choices([*'+-"():^~*\\ \0\ud83d河', "OR", "capital", "bears"], k=8)), 3)
        assert results == sorted(results, key=lambda passage: -passage.score)


def test_search_is_thread_safe(index):
    queries = ["capital " * 200, "bears", "长江"] * 200
    with ThreadPoolExecutor(8) as thread_pool:
        results = list(thread_pool.map(lambda query: index.search(query, 2), queries))
    assert results == [index.search(query, 2) for query in queries]


def test_ties_are_in_corpus_order_and_builds_are_deterministic(tmp_path):
    corpus = write_corpus(tmp_path, [(f"t{index}", "same words") for index in range(300)])
    first_index = open_index(corpus, tmp_path / "a")
    second_index = open_index(corpus, tmp_path / "b")
    assert [passage.id for passage in first_index.search("same words", 3)] == ["0", "1", "2"]
    assert first_index.digest == second_index.digest
    assert first_index.search("same t7", 20) == second_index.search("same t7", 20)


@pytest.mark.parametrize("postings_per_run", [100, 10**6])
def test_scores_match_the_bm25_formula_for_any_run_size(tmp_path, monkeypatch, postings_per_run):
    monkeypatch.setattr(index_writer, "POSTINGS_PER_RUN", postings_per_run)
    monkeypatch.setattr(index_writer, "MIN_DENSE_FREQUENCY", 0)
    monkeypatch.setattr(index_writer, "MAX_CACHED_WORDS", 50)
    rng = random.Random(0)
    words = [f"w{index}" for index in range(300)]
    zipf_weights = [1 / rank for rank in range(1, 301)]
    documents = [[f"u{row}", *rng.choices(words, zipf_weights, k=rng.randrange(30))] for row in range(500)]
    index = open_index(write_corpus(tmp_path, [("", " ".join(document)) for document in documents]), tmp_path)
    mean_length = sum(map(len, documents)) / 500
    frequencies = {word: sum(word in document for document in documents) for word in words}
    idf = {word: math.log(1 + (500 - frequency + 0.5) / (frequency + 0.5)) for word, frequency in frequencies.items()}

    def compute_reference_score(document, query):
        length_norm = 1.2 * (0.25 + 0.75 * len(document) / mean_length)
        return sum(idf[word] * 2.2 * document.count(word) / (document.count(word) + length_norm) for word in query)

    for _ in range(40):
        query = {*rng.sample(words[:20], rng.randrange(9)), *rng.sample(words, 2)}
        results = index.search(" ".join(query), 500)
        expected_scores = {
            str(row): compute_reference_score(document, query)
            for row, document in enumerate(documents)
            if query & set(document)
        }
        scores = {passage.id: passage.score for passage in results}
        assert scores == pytest.approx(expected_scores, abs=0.05 * len(query))
        assert results == sorted(results, key=lambda passage: (-passage.score, int(passage.id)))
        assert all(index.search(" ".join(query), top_k) == results[:top_k] for top_k in (1, 5, 40))


def test_maximum_score_fits_in_16_bits():
    max_impact = index_writer.IMPACT_SCALE * math.log(2**index_writer.ID_BITS / 1.5)
    assert max_impact * analyzer.MAX_QUERY_TERMS < 2**16


def test_corpus_without_terms_has_no_results(tmp_path):
    assert open_index(write_corpus(tmp_path, [("", "?!")]), tmp_path).search("oslo", 3) == []


def test_directory_is_reindexed_when_a_document_is_added_or_removed(tmp_path):
    (tmp_path / "docs").mkdir()

    def search_titles():
        return [passage.title for passage in open_index(Corpus(tmp_path / "docs"), tmp_path).search("fjord", 5)]

    (tmp_path / "docs/a.txt").write_text("A fjord.")
    assert search_titles() == ["a"]
    (tmp_path / "docs/b.txt").write_text("No fjord.")
    assert sorted(search_titles()) == ["a", "b"]
    (tmp_path / "docs/a.txt").unlink()
    assert search_titles() == ["b"]


def test_missing_or_truncated_index_is_rejected_and_rebuilt(tmp_path):
    corpus = write_corpus(tmp_path)
    index_directory = build_index(corpus, tmp_path)
    (index_directory / "passages").write_text("[")
    for directory in (index_directory, tmp_path / "missing"):
        with pytest.raises(UserError, match="MARL_CACHE"):
            PassageIndex(directory)
    assert open_index(corpus, tmp_path).search("oslo", 1)


def test_index_is_built_once(tmp_path):
    corpus = write_corpus(tmp_path)
    progress_counts = []
    assert build_index(corpus, tmp_path, progress_counts.append) == build_index(
        corpus, tmp_path, progress_counts.append
    )
    assert progress_counts == [4]


def test_cache_key_is_stable_across_releases():
    assert _compute_cache_key(Corpus(Path("/corpus.jsonl"), "body", keep_all_rows=True)) == "36fa7009ee70"


def test_changed_corpus_replaces_its_index_without_breaking_open_readers(tmp_path):
    old_index = open_index(write_corpus(tmp_path), tmp_path)
    new_index = open_index(write_corpus(tmp_path, [("Rome", "A capital.")]), tmp_path)
    assert new_index.search("rome", 1)
    assert new_index.digest != old_index.digest
    assert not old_index.directory.exists()
    assert old_index.search("oslo", 1)


def test_index_of_another_format_is_rejected_and_rebuilt(tmp_path, monkeypatch):
    corpus = write_corpus(tmp_path)
    old_directory = build_index(corpus, tmp_path)
    monkeypatch.setattr("marl.retrieval.index.FORMAT_VERSION", 99)
    with pytest.raises(UserError, match="format 99"):
        PassageIndex(old_directory)
    assert build_index(corpus, tmp_path) != old_directory


def test_killed_build_is_restarted(tmp_path):
    corpus = write_corpus(tmp_path)
    progress_counts = []
    process = start_build_process(corpus, "os._exit")
    process.communicate()
    assert process.returncode == 4
    assert open_index(corpus, tmp_path, progress_counts.append).search("oslo", 1)
    assert progress_counts == [4]


def test_concurrent_processes_share_one_build(tmp_path):
    corpus = write_corpus(tmp_path)
    processes = [start_build_process(corpus, "print") for _ in range(2)]
    assert sorted(process.communicate()[0] for process in processes) == ["", "4\n"]
    assert [process.returncode for process in processes] == [0, 0]


def test_invalid_corpus_or_cache_is_reported_and_leaves_no_index(tmp_path):
    corpus = write_corpus(tmp_path)
    with pytest.raises(UserError, match="no such file"):
        build_index(Corpus(tmp_path / "missing.jsonl"), tmp_path)
    with pytest.raises(UserError, match="MARL_CACHE"):
        build_index(corpus, corpus.path)
    corpus.path.write_text(corpus.path.read_text() + "\n{")
    with pytest.raises(UserError, match="line 5"):
        build_index(corpus, tmp_path)
    assert not list(tmp_path.glob("indexes/*/*/"))


def read_gold_pairs(path):
    """Return `(question, gold paragraph)` pairs from a Natural Questions or SQuAD-format file."""
    with gzip.open(path) as file:
        if path.name.startswith("nq"):
            return [(row["question"], row["ctxs"][0]["text"]) for row in map(json.loads, file)]
        paragraphs = [paragraph for article in json.load(file)["data"] for paragraph in article["paragraphs"]]
        return [(qa["question"], paragraph["context"]) for paragraph in paragraphs for qa in paragraph["qas"]]


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs the public datasets")
@pytest.mark.parametrize(
    ("file_name", "min_recall"),
    [("nq/nq-open-oracle.jsonl.gz", 0.92), ("xquad/xquad.en.json.gz", 0.97), ("xquad/xquad.zh.json.gz", 0.97)],
)
def test_recall_at_5_on_public_datasets(tmp_path, file_name, min_recall):
    index = open_index(Corpus(SHARED_DATA / file_name), tmp_path)
    pairs = read_gold_pairs(SHARED_DATA / file_name)
    hit_count = sum(
        gold_text.strip() in [passage.text for passage in index.search(question, 5)] for question, gold_text in pairs
    )
    recall = hit_count / len(pairs)
    print(f"{file_name}: {recall:.1%}")
    assert recall >= min_recall
