"""Small fakes of what the documentation's examples need: data files, a model, trained runs and services."""

import asyncio
import contextlib
import gzip
import json
import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoModelForCausalLM, AutoTokenizer

from marl.config.loader import RECIPE_DIRECTORY
from marl.rollout.factory import create_runner
from marl.rollout.tool_setup import create_tool_executor
from tests import tiny
from tests.mock_endpoint import MockChatEndpoint
from tests.mock_server import make_response
from tests.scripted import END, ScriptedEngine

HUB_MODEL_PATTERN = r"\b(?:HuggingFaceTB|Qwen|intfloat)/[\w.-]*\w"
DATA_FILE_PATTERN = r"(?<![\w./*-])(?!runs/|examples/)\w[\w./*-]*\.(?:jsonl\.gz|jsonl|parquet|csv)\b"
DEFAULT_CONFIG_YAML = "{base: quickstart, data: {train: questions.jsonl}, search: {corpus: passages.jsonl}}"
"""The content of a YAML file that a page mentions but does not show."""


def save_model(directory):
    """Save a tiny model that also works as an encoder, and return `directory`.

    The recipes' words are added to its tokenizer, so that their prompts fit in their context lengths.
    """
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_model(directory), pad_token="<|endoftext|>")
    tokenizer.add_tokens(sorted(set(re.findall(r" ?[A-Za-z]{3,}", read_recipes()))))
    tokenizer.save_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory, max_position_embeddings=1 << 17)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(directory)
    return directory


def read_recipes():
    """Return the concatenated YAML of all built-in recipes."""
    return "".join(path.read_text() for path in RECIPE_DIRECTORY.glob("*.yaml"))


def write_referenced_files(text, model_directory):
    """Create the data files that `text` mentions, and link its model names to `model_directory`."""
    for model_path in map(Path, set(re.findall(HUB_MODEL_PATTERN, text + read_recipes()))):
        model_path.parent.mkdir(exist_ok=True)
        if not model_path.exists():
            model_path.symlink_to(model_directory)
    output_names = re.findall(r"curate\W+[\w./-]+\W+([\w./-]+)", text)
    output_names += re.findall(r"[\w./-]+/(?:conversations|verdicts)\.jsonl", text)
    for name in {"questions.jsonl", "passages.jsonl", *re.findall(DATA_FILE_PATTERN, text)} - set(output_names):
        write_rows(Path(re.sub(r"\*+", "one", name)))
    Path("docs").mkdir(exist_ok=True)
    Path("docs/norway.md").write_text("Oslo is the capital of Norway.")


def write_rows(path):
    """Write rows that are valid as questions, as a corpus and as predictions, in the format of the file's suffix."""
    rows = [
        {
            "question": f"Which town is {index}?",
            "answers": ["Oslo"],
            "ctxs": [{"text": f"Town {index} is Oslo."}],
            "label": "Oslo",
            "prediction": "Oslo",
        }
        for index in range(24)
    ]
    if "nq_search" in path.parts:  # Search-R1's layout, which its reward function reads.
        rows = [{"question": row["question"], "reward_model": {"ground_truth": {"target": ["Oslo"]}}} for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        path.write_text("question,answer\n" + "".join(f"{row['question']},Oslo\n" for row in rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_conversations(arguments):
    """Write a conversation to the `data.train` of a command, since scripted engines give `marl data refine` none."""
    row = {"prompt": "Which town is 1?", "completion": "Oslo"}
    for path in re.findall(r"data\.train=(\S+)", " ".join(arguments)):
        Path(path).write_text(json.dumps(row) + "\n")


def copy_results(source_run, target_run, step_count):
    """Make `target_run` look trained for `step_count` steps, with the episodes, metrics and weights of `source_run`."""
    shutil.copytree(source_run.path / "episodes", target_run.path / "episodes", dirs_exist_ok=True)
    for name in ("metrics.jsonl", "status.json"):
        shutil.copy(source_run.path / name, target_run.path)
    if target_run.get_checkpoint_step() < step_count:
        source_checkpoint = source_run.get_latest_checkpoint()
        with target_run.create_checkpoint(source_checkpoint.read_state() | {"step": step_count}, keep=2) as checkpoint:
            shutil.copytree(source_checkpoint.path, checkpoint.path, dirs_exist_ok=True)


def generate_fake_reply(prompt):
    """Return an answer that is correct half of the time, in the format that `prompt` requests."""
    town = random.choice(["Oslo", "Bergen"])
    if "Verdict" in prompt:
        return "Verdict: correct"
    if "<search>" in prompt and prompt.count("<|im_start|>assistant") == 1:
        return f"<search>{town}</search>"
    return f"<answer>{town}</answer>" if "<answer>" in prompt else town


def start_mock_service():
    """Start a mock server that is both a chat endpoint and a Search-R1 retriever."""

    def handle_retrieve_request(handler):
        hit = {"document": {"id": "1", "contents": '"Oslo"\nOslo is the capital of Norway.'}, "score": 1}
        make_response({"result": [[hit] for _ in json.loads(handler.body)["queries"]]})(handler)

    server = MockChatEndpoint(lambda body: generate_fake_reply(json.dumps(body)))
    server.set_route("/retrieve", handle_retrieve_request)
    return server


def run_with_fake_rollout_manager(plan, use_manager):
    """Pass `use_manager` a fake that runs the workflow, tools and reward of `plan` in-process on scripted engines."""
    pools = {
        pool: ScriptedEngine(plan.chat_tokenizers[role], lambda prompt: generate_fake_reply(prompt) + END)
        for role, pool in plan.config.role_pools.items()
    }
    with contextlib.closing(create_tool_executor(plan.config, plan.index_directory)) as executor:
        runner = create_runner(plan.config, plan.chat_tokenizers, pools, executor.specs, executor.call)
        return asyncio.run(use_manager(SimpleNamespace(generate_group=runner.run_group, episode_capacity=64)))
