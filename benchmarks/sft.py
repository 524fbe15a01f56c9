"""Times supervised training steps against TRL's SFTTrainer, on the same rows. Needs the `bench` extra."""

import json
import re
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants as hub_constants

import marl
from benchmarks import workloads
from benchmarks.harness import (
    DTYPE,
    GPU,
    Row,
    create_temporary_directory,
    parse_arguments,
    print_report,
    read_clock,
    summarize_timings,
)

GROUP_SIZE = 8
"""The number of replies to each prompt, in the case that shares prompts."""
WARM_UP = 8 if GPU else 1
MAX_CONTEXT = 4096
LEARNING_RATE = 2e-5
MARL = "marl"


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    groups: list[list[Row]]
    """The rows of each prompt."""
    prompts_per_step: int

    @property
    def rows_per_step(self) -> int:
        return self.prompts_per_step * len(self.groups[0])


def iter_cases(directory: Path, steps: int, smoke: bool, nq: Path) -> Iterator[Case]:
    """Yield a case with `GROUP_SIZE` rows for each prompt, and one with as many rows that share no prompt."""
    model = workloads.get_default_model(directory, smoke)
    rows_per_step = GROUP_SIZE * (8 if GPU and not smoke else 1)
    row_count = steps * rows_per_step
    prompts: list[Any]
    replies: list[Any]
    if smoke or GPU:  # The random model has no chat template, so the rows are plain text.
        prompts = workloads.generate_prompts(row_count, *((20, 45) if smoke else (500, 1500)))
        replies = [" " + " ".join(prompt.split()[::-1][: 8 if smoke else 256]) for prompt in prompts]
    else:  # A prompt is the last 40 words of a passage and its question. A reply is the first 12 of another passage.
        texts = [text.split() for text in workloads.build_nq_prompts(nq, 2 * row_count, passages=1)]
        prompts = [[{"role": "user", "content": " ".join(words[-40:])}] for words in texts[:row_count]]
        replies = [[{"role": "assistant", "content": " ".join(words[:12])}] for words in texts[row_count:]]
    for name, group_size in (("shared prompts", GROUP_SIZE), ("distinct prompts", 1)):
        groups = [
            [{"prompt": prompts[start], "completion": reply} for reply in replies[start : start + group_size]]
            for start in range(0, row_count, group_size)
        ]
        yield Case(name, model, groups, rows_per_step // group_size)


def build_trl_settings(case: Case) -> dict[str, dict[str, Any]]:
    """Return TRL's default and tuned configurations by name. On a GPU, the tuned ones give up fp32 master weights."""
    common = {"use_cpu": not GPU, "bf16": DTYPE == "bfloat16"}
    tuned = common | {"gradient_checkpointing": False, "model_init_kwargs": {"dtype": DTYPE}}
    batch = "per_device_train_batch_size"
    settings = {"defaults": common}
    settings |= {f"tuned, batch {size}": tuned | {batch: size} for size in (1, 2, 4, 8)}
    settings["tuned, padding-free"] = tuned | {"padding_free": True, "max_length": None}
    settings["tuned, packing"] = tuned | {"packing": True, "max_length": 4096 if GPU else 1024, batch: 1}
    return settings


def time_trl(case: Case, settings: dict[str, Any], steps: int, directory: Path) -> Row:
    """Return TRL's step times, on the batches of `time_marl`.

    Packing changes the batches, so its times are scaled to the mean number of tokens in one of the others.
    """
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    end_times = []

    class StepTimer(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            end_times.append(read_clock())

    order = np.random.default_rng([0, 0]).permutation(len(case.groups))  # marl's order in the first epoch
    rows = Dataset.from_list([row for index in order for row in case.groups[index]])
    accumulation_steps = case.rows_per_step // settings.get("per_device_train_batch_size", 8)
    config = SFTConfig(
        directory / "trl",
        max_steps=steps,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        gradient_accumulation_steps=accumulation_steps,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"max_length": MAX_CONTEXT} | settings,
    )
    trainer = SFTTrainer(case.model, args=config, train_dataset=rows, callbacks=[StepTimer()])
    row_lengths = [len(tokens) for tokens in trainer.train_dataset["input_ids"]]
    tokens_per_step = sum(row_lengths) / steps
    if config.packing:
        trainer.args.gradient_accumulation_steps = max(1, round(len(row_lengths) / steps))
    end_times.append(read_clock())
    trainer.train()
    history = trainer.state.log_history[:steps]
    seconds = np.diff(end_times)
    if config.packing:
        seconds *= tokens_per_step / np.diff([0, *(entry["num_tokens"] for entry in history)])
    return summarize_timings(seconds[WARM_UP:].tolist()) | {"first_loss": history[0]["loss"]}


def time_marl(case: Case, steps: int, directory: Path) -> Row:
    """Return the step times of `marl sft`, with its default settings."""
    path = directory / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for group in case.groups for row in group))
    settings = {
        "model": case.model,
        "workflow": "benchmarks.latency:ask_once",
        "roles": {"agent": {"max_context": MAX_CONTEXT}},
        "data": {"train": path},
        "train": {"steps": steps, "questions": case.prompts_per_step, "lr": LEARNING_RATE},
        "checkpoint": {"every": steps},
        "cluster": {"gpus": int(GPU)},
    }
    with create_temporary_directory() as run_directory:
        metrics = marl.sft(settings, {"run.dir": run_directory / "run"}, quiet=True).metrics
    return summarize_timings([step["seconds"] for step in metrics[WARM_UP:]]) | {
        "first_loss": metrics[0]["loss"],
        "saved_by_tree": statistics.mean(step["tokens/saved_by_tree"] for step in metrics[WARM_UP:]),
    }


def main() -> None:
    only = "a regular expression for the rows to run, such as 'shared prompts: .*(marl|batch 4)'"
    arguments = parse_arguments(__doc__, repeats=8 if GPU else 3, only=only)
    hub_constants.HF_HUB_DISABLE_TELEMETRY = True  # The environment variable has already been read.
    steps = WARM_UP + arguments.repeats
    rows = []
    speedups = {}
    with create_temporary_directory() as directory:
        for case in iter_cases(directory, steps, arguments.smoke, arguments.nq):
            trainers = {MARL: None} | {f"TRL, {name}": settings for name, settings in build_trl_settings(case).items()}
            seconds = {}
            for name, settings in trainers.items():
                if not re.search(arguments.only or "", f"{case.name}: {name}"):
                    continue
                timings = time_trl(case, settings, steps, directory) if settings else time_marl(case, steps, directory)
                seconds[name] = timings["seconds"]
                rows.append({"case": case.name, "trainer": name} | timings)
                print(rows[-1], file=sys.stderr)
            marl_seconds = seconds.pop(MARL, None)
            speedups[case.name] = min(seconds.values()) / marl_seconds if marl_seconds and seconds else None
    print_report("Seconds per SFT step", rows, arguments.json, speedup=next(iter(speedups.values())), **speedups)


if __name__ == "__main__":
    main()
