"""Trains MARINE's operator on a file of questions with passages, and compares all methods on the held-out ones.

The same command resumes. The table is printed and written to OUT/table.md.
"""

import argparse
import asyncio
from pathlib import Path

import marl
from benchmarks.operators.methods import run_methods
from benchmarks.operators.report import format_table
from marl.api.loading import load_trained_config, open_inference_plan
from marl.api.tasks import load_tasks
from marl.config import load_config
from marl.evaluation.fingerprint import compute_weights_digest
from marl.workflows.refine.judge import MAX_LOG_ODDS

RECIPE = Path(__file__).with_name("recipe.yaml")
TRAINING_ATTEMPTS = 6


def train_operator(arguments: argparse.Namespace) -> Path:
    """Sample attempts at the training questions, and fine-tune the operator on their pairs. Return the run's path."""
    questions = str(arguments.questions.resolve())
    # As an override of `marl.sft`, data.train would name the conversations, and the run would lose the questions.
    config = load_config(RECIPE, [{"data.train": questions, "search.corpus": questions}, *arguments.set])
    settings = config.model_dump(mode="json", exclude_unset=True)
    row_directory = arguments.out / "rows"
    run_directory = arguments.out / "operator"
    verdict_path = row_directory / "verdicts.jsonl"
    # The rows need only the attempts, and this margin skips the untrained operator's verdicts.
    sampling = {"refine.rounds": 1, "refine.batch": TRAINING_ATTEMPTS, "refine.margin": MAX_LOG_ODDS}
    marl.data_refine(settings, row_directory, sampling, limit=arguments.train_questions)
    training = {"data.conversations": str(verdict_path), "run.dir": str(run_directory)}
    marl.sft(settings, training, epochs=arguments.epochs)
    return run_directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="questions with their passages, which form the corpus")
    parser.add_argument("--out", type=Path, default=Path("runs/operators"), help="the output directory")
    parser.add_argument("--train-questions", type=int, default=250, help="the number of questions to train on")
    parser.add_argument("--eval-questions", type=int, default=250, help="the number of held-out questions")
    parser.add_argument("--epochs", type=float, default=1, help="passes over the training rows")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="overrides a setting")
    arguments = parser.parse_args()
    arguments.out = arguments.out.resolve()

    config, run = load_trained_config(train_operator(arguments), ({"data.eval_limit": arguments.eval_questions},))
    _, tasks = load_tasks(config, training=False, quiet=True)
    cache_path = arguments.out / f"replies-{compute_weights_digest(config, run)}.jsonl"
    with open_inference_plan(config, run, ([], tasks), quiet=True) as plan:
        table = format_table(asyncio.run(run_methods(plan, tasks, cache_path)))
    (arguments.out / "table.md").write_text(table)
    print(f"{len(tasks)} held-out questions, at most {config.refine.calls} calls each\n\n{table}")


if __name__ == "__main__":
    main()
