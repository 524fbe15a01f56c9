"""Times indexing and BM25 search of a million passages against bm25s, and loading a million questions.

A passage is 100 words, sampled by their frequencies in real paragraphs. The questions' gold paragraphs are inserted
among them, and recall is the fraction of questions whose gold paragraph is in the top 5. Both sides stem, skip the same
stop words in queries, use k1 = 1.2 and b = 0.75, and are timed from a query's text to its passages.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import (
    Row,
    create_temporary_directory,
    measure_seconds,
    parse_arguments,
    print_report,
    summarize_timings,
)
from marl.data.corpus import Corpus
from marl.data.readers.rows import parse_rows
from marl.data.sources import locate_source
from marl.retrieval.index import PassageIndex

TOP_K = 5
MEASUREMENT_SCRIPT = """
import sys, time, marl.api.data, marl.config.data, marl.data.sources
start = time.perf_counter()
result = {}
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(time.perf_counter() - start, int(peak) / 2**20, result)
"""
INDEX = "marl.api.data.index(sys.argv[1], quiet=True).dir"
LOAD = "len(marl.data.sources.load_tasks(marl.config.data.DataConfig(train=sys.argv[1]), True)[0])"


def write_corpus(path: Path, nq: Path, count: int) -> None:
    other_files = [*nq.parent.parent.glob("hotpotqa/*.jsonl.gz"), *nq.parent.parent.glob("xquad/*.en.json.gz")]
    words = np.array(
        [
            word
            for file in [nq, *sorted(other_files)]
            for passage in Corpus(file).iter_passages()
            for word in passage.text.split()
        ],
        object,
    )
    rng = np.random.default_rng(0)
    gold = list(Corpus(nq).iter_passages())
    gold_by_row = dict(zip(rng.choice(count, len(gold), replace=False).tolist(), gold, strict=True))
    with path.open("w") as file:
        for row in range(count):
            title, text = "", " ".join(words[rng.integers(len(words), size=100)].tolist())
            if row in gold_by_row:
                title, text = gold_by_row[row].title, gold_by_row[row].text
            file.write(json.dumps({"id": row, "title": title, "text": text}) + "\n")


def write_questions(path: Path, nq: Path, count: int) -> None:
    real_rows = list(parse_rows(nq, lambda row: [row]))
    with path.open("w") as file:
        for index in range(count):
            row = real_rows[index % len(real_rows)]
            file.write(
                json.dumps({"id": index, "question": f"{row['question']} {index}", "answers": row["answers"]}) + "\n"
            )


def measure_in_subprocess(description: str, code: str, file: Path, cache: Path) -> tuple[Row, str]:
    """Evaluate `code` in a new process, to isolate its peak memory, and return a row and the printed result."""
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT.format(code), str(file)]
    time, peak, result = subprocess.check_output(command, env=os.environ | {"MARL_CACHE": str(cache)}).split(maxsplit=2)
    return {"work": description, "seconds": float(time), "peak_GiB": float(peak)}, result.decode().strip()


def build_searchers(index: PassageIndex, rows: list[Row]) -> dict[str, Callable[[list[str]], list[list[str]]]]:
    """Return each search function by name, and append bm25s's indexing time to `rows`.

    bm25s uses its numba backend, and keeps its texts in memory.
    """
    import bm25s
    import Stemmer

    passages = [index.get_passage(row) for row in range(index.passage_count)]
    texts = [passage.text for passage in passages]
    stemmer = Stemmer.Stemmer("english")
    model = bm25s.BM25(k1=1.2, b=0.75, backend="numba")

    def tokenize(texts: list[str], **more: Any) -> Any:
        return bm25s.tokenize(texts, stopwords="en", stemmer=stemmer, show_progress=False, **more)

    def build_index() -> None:
        model.index(tokenize([f"{passage.title}\n{passage.text}" for passage in passages]), show_progress=False)

    def search_bm25s(queries: list[str], threads: int) -> list[list[str]]:
        results = model.retrieve(tokenize(queries, return_ids=False), k=TOP_K, show_progress=False, n_threads=threads)
        return [[texts[row] for row in top_rows] for top_rows in results.documents.tolist()]

    rows.append(
        {
            "work": f"bm25s: index {index.passage_count:,} passages that are in memory",
            "seconds": measure_seconds(build_index),
        }
    )
    return {
        "marl": lambda queries: [[hit.text for hit in index.search(query, TOP_K)] for query in queries],
        "bm25s, all in one batch": lambda queries: search_bm25s(queries, 0),
        "bm25s, all in one batch, on every core": lambda queries: search_bm25s(queries, -1),
    }


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=3, keep="a directory that keeps the generated files for the next run")
    nq, count = (locate_source("encyclopedia"), 10_000) if arguments.smoke else (arguments.nq, 1_000_000)
    pairs = list(parse_rows(nq, lambda row: [(row["question"], row["ctxs"][0]["text"].strip())]))
    queries = [question for question, _ in pairs]
    rows = []
    with create_temporary_directory() as cache:
        directory = Path(arguments.keep or cache)
        for write, code, description, size in [
            (write_questions, LOAD, "load {:,} questions, and hold a tenth out", count),
            *([] if arguments.smoke else [(write_corpus, INDEX, "index {:,} passages", count // 10)]),
            (write_corpus, INDEX, "index {:,} passages", count),
        ]:
            file = directory / f"{write.__name__}-{size}.jsonl"
            if not file.exists():
                write(file, nq, size)
            row, result = measure_in_subprocess(f"marl: {description.format(size)}", code, file, cache)
            rows.append(row)
        for name, search in build_searchers(PassageIndex(Path(result)), rows).items():
            recall = np.mean([gold in results for (_, gold), results in zip(pairs, search(queries), strict=True)])
            times = summarize_timings(
                [measure_seconds(lambda search=search: search(queries)) for _ in range(arguments.repeats)]
            )
            per_query = {"ms_per_query": 1000 * times["seconds"] / len(queries), "recall": float(recall)}
            rows.append({"work": f"{name}: search {len(queries):,} times", **times, **per_query})
    print_report("Search", rows, arguments.json, speedup=rows[-2]["seconds"] / rows[-3]["seconds"])


if __name__ == "__main__":
    main()
