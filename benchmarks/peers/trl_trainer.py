"""Trains with TRL's GRPOTrainer."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback, TrainerState, TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from benchmarks.harness import read_clock
from benchmarks.peers.job import GROUP_SIZE, Job
from benchmarks.rewards import compute_hash_reward

DEFAULT_BATCH_SIZE = 8


class StepRecorder(TrainerCallback):
    """Scores each step's replies, and reports the step's duration and token counts to the job."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._step_start = 0.0
        self._earlier_token_count = 0
        self._reply_lengths: list[int] = []

    def compute_rewards(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self._reply_lengths = list(map(len, completion_ids))
        return [compute_hash_reward(str(completion)) for completion in completions]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._step_start = read_clock()

    def on_step_end(self, arguments: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        step_end = read_clock()
        prompt_token_count = state.num_input_tokens_seen - self._earlier_token_count - sum(self._reply_lengths)
        self._job.append_metrics(
            seconds=step_end - self._step_start,
            prompt_tokens=prompt_token_count / len(self._reply_lengths),
            reply_tokens=sum(self._reply_lengths) / len(self._reply_lengths),
        )
        self._step_start = step_end
        self._earlier_token_count = state.num_input_tokens_seen


def main(job: Job) -> None:
    workload = job.workload
    conversations = job.list_conversations()
    micro_batch_size = job.settings.get("per_device_train_batch_size", DEFAULT_BATCH_SIZE)
    config = GRPOConfig(
        Path(job.directory, "trl"),
        max_steps=len(conversations) // workload.batch_size,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.max_tokens,
        gradient_accumulation_steps=workload.batch_size * GROUP_SIZE // micro_batch_size,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        **job.settings,
    )
    recorder = StepRecorder(job)
    dataset = Dataset.from_dict({"prompt": conversations})
    GRPOTrainer(workload.model, recorder.compute_rewards, config, dataset, callbacks=[recorder]).train()


if __name__ == "__main__":
    main(Job.load_from_command_line())
