"""Reading questions and conversations, and what a run computes from them before it starts."""

import csv
import functools
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

import marl
from benchmarks.features.feature import Calls, Feature, build_calls, write_config, write_rows
from benchmarks.workloads import SMOLLM

SENTENCE = "The town lies on a river, and was founded long ago by settlers who came over the hills."


def generate_questions(count: int) -> list[dict[str, Any]]:
    return [{"question": f"Who is the mayor of town {index}?", "answer": f"Tam Dor {index}"} for index in range(count)]


def prepare_jsonl(directory: Path, row_count: int, overrides: tuple[str, ...] = ()) -> Calls:
    return build_calls("data show", write_rows(directory / "rows.jsonl", generate_questions(row_count)), *overrides)


def prepare_verl_parquet(directory: Path, row_count: int) -> Calls:
    rows = [
        {
            "prompt": [{"role": "system", "content": SENTENCE}, {"role": "user", "content": row["question"]}],
            "data_source": "towns",
            "reward_model": {"style": "rule", "ground_truth": row["answer"]},
            "extra_info": {"index": index, "split": "train"},
        }
        for index, row in enumerate(generate_questions(row_count))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), directory / "rows.parquet")
    return build_calls("data show", str(directory / "rows.parquet"))


def prepare_choice_csv(directory: Path, row_count: int) -> Calls:
    with (directory / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["question", *"ABCD", "answer"])
        for index, row in enumerate(generate_questions(row_count)):
            writer.writerow([row["question"], row["answer"], "Bel Mar", "Gal Pel", "Nobody", "ABCD"[index % 4]])
    return build_calls("data show", str(directory / "rows.csv"))


def prepare_rows_in_memory(_: Path, row_count: int) -> Calls:
    return {"Python": functools.partial(marl.data_show, generate_questions(row_count))}


def prepare_dry_run(directory: Path, row_count: int) -> Calls:
    """Plan a run, which reads, splits and hashes its questions."""
    data = {"train": write_rows(directory / "rows.jsonl", generate_questions(row_count))}
    config = write_config(directory, {"model": SMOLLM, "workflow": "direct", "data": data})
    return build_calls("train", config, dry_run=True)


def prepare_local_modules(directory: Path, module_count: int) -> Calls:
    """Plan a run whose reward imports `module_count` modules, which its code fingerprint covers."""
    names = [f"helper_{module_count}_{index}" for index in range(module_count)]
    for name in names:
        (directory / f"{name}.py").write_text("".join(f"def f{index}(x):\n    return x\n" for index in range(50)))
    (directory / "reward.py").write_text(f"import {', '.join(names)}\ndef score(answer, task):\n    return 0\n")
    settings = {"model": SMOLLM, "workflow": "direct", "reward": f"{directory}/reward.py:score"}
    return build_calls("train", write_config(directory, settings | {"data": {"train": "encyclopedia"}}), dry_run=True)


def prepare_function_object(_: Path, item_count: int) -> Calls:
    """Plan a run whose reward is a closure over a dict of `item_count` items."""
    scores = {f"answer {index}": index for index in range(item_count)}
    settings = {"model": SMOLLM, "workflow": "direct", "data": {"train": "encyclopedia"}, "cluster": {"gpus": 0}}
    settings["reward"] = lambda answer, task: scores.get(answer, 0)
    return {"Python": functools.partial(marl.train, settings, dry_run=True)}


def generate_conversation(index: int, turn_count: int) -> dict[str, Any]:
    roles = ["user", "assistant"] * turn_count
    return {"messages": [{"role": role, "content": f"{index} {turn} {SENTENCE}"} for turn, role in enumerate(roles)]}


def prepare_sft_rows(directory: Path, row_count: int, turn_count: int) -> Calls:
    """Plan a supervised run, which tokenizes all of its conversations."""
    rows = (generate_conversation(index, turn_count) for index in range(row_count))
    settings = {"model": SMOLLM, "workflow": "direct", "roles": {"assistant": {"max_context": 8192}}}
    settings["data"] = {"train": write_rows(directory / "rows.jsonl", rows)}
    return build_calls("sft", write_config(directory, settings), dry_run=True)


MAPPER = "data.mapper=benchmarks.features.user_code:map_row"
FEATURES = [
    Feature("data show, JSON Lines", 10_000, "rows", prepare_jsonl),
    Feature("data show, data.mapper", 10_000, "rows", functools.partial(prepare_jsonl, overrides=(MAPPER,))),
    Feature("data show, verl's Parquet", 3000, "rows", prepare_verl_parquet),
    Feature("data show, multiple choice in CSV", 3000, "rows", prepare_choice_csv),
    Feature("data show, rows in memory", 10_000, "rows", prepare_rows_in_memory),
    Feature("train --dry-run", 5000, "rows", prepare_dry_run),
    Feature("train --dry-run, local modules", 20, "modules", prepare_local_modules),
    Feature("train --dry-run, a closure", 10_000, "items", prepare_function_object),
    Feature("sft --dry-run, one turn", 300, "rows", functools.partial(prepare_sft_rows, turn_count=1)),
    Feature("sft --dry-run, 20 rows", 12, "turns", lambda directory, size: prepare_sft_rows(directory, 20, size)),
]
