"""Checks marl on one GPU: the GPU and vLLM tests side by side, then MARS steps at Qwen3-1.7B's shape."""

import argparse
import importlib.util
import re
import sys
from pathlib import Path

from benchmarks.gpu_check.mars import REHEARSAL_SETTINGS, build_mars_command, build_model_part, run_mars
from benchmarks.gpu_check.processes import Part
from benchmarks.gpu_check.report import build_part_row, build_step_row, read_peak_gpu_gib, run_side_by_side
from benchmarks.harness import GPU, Row, create_temporary_directory, print_report

TEST_PARTS = {
    "learner": ("tests/learners", "gpu"),
    "learner-families": ("tests/learners/model", "gpu"),
    "engine": ("tests/actors/engines/test_engines.py", "vllm"),
    "engine-adapters": ("tests/actors/engines/test_multi_lora.py", "vllm"),
    "engine-sleep": ("tests/actors/engines/test_sleep.py", "vllm"),
    "engine-families": ("tests/actors/engines/test_vllm_model_classes.py", "vllm"),
    "training": ("tests/cluster/training/test_training.py", "vllm"),
    "training-adapters": ("tests/cluster/training/test_policies.py", "vllm and not gpu"),
    "training-time-shared": ("tests/cluster/training/test_time_sharing.py", "gpu"),
    "training-critic": ("tests/cluster/training/test_policies.py", "gpu"),
    "serving": ("tests/serve/test_vllm.py", "vllm"),
}
"""Each part's path and pytest marker expression."""
TEST_TIMEOUT_SECONDS = 480
MARS_TIMEOUT_SECONDS = 280


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="encyclopedia", help="a file of questions with passages, for MARS")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="the directory for logs and metrics")
    parser.add_argument("--only", default="", help="a regular expression for the parts to run, such as 'mars'")
    parser.add_argument("--timeout-scale", type=float, default=1, help="multiplies every part's timeout")
    parser.add_argument("--rehearse", action="store_true", help="run on vLLM's CPU build, with a tiny model for MARS")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings for MARS, such as train.steps=9")
    return parser.parse_args()


def build_test_parts(timeout_seconds: float) -> list[Part]:
    pytest = [sys.executable, "-m", "pytest", "--quiet", "--durations=5", "-p", "no:cacheprovider"]
    parts = []
    for name, (path, markers) in TEST_PARTS.items():
        nested_parts = [f"--ignore={other}" for other, _ in TEST_PARTS.values() if other.startswith(f"{path}/")]
        parts.append(Part(name, [*pytest, path, *nested_parts, "-m", markers], timeout_seconds))
    return parts


def check_mars(arguments: argparse.Namespace, model_directory: Path, run_directory: Path) -> tuple[Row, list[Row]]:
    """Train the one-GPU recipe at a quarter of its batch size, and return its row and one row for each step."""
    settings = {"engine.kind": "vllm", "train.steps": 5, "train.questions": 8}
    if arguments.rehearse:
        settings |= REHEARSAL_SETTINGS | {"engine.args.enforce_eager": "true"}
    command = build_mars_command("mars-qwen3-1.7b", arguments.data, model_directory, settings, arguments.overrides)
    timeout_seconds = MARS_TIMEOUT_SECONDS * arguments.timeout_scale
    result, steps = run_mars("mars", command, timeout_seconds, run_directory, arguments.out)
    peak_gpu_gib = read_peak_gpu_gib(arguments.out / "mars-gpu.csv")
    return build_part_row(result, peak_gpu_gib, steps), [build_step_row(step) for step in steps]


def main() -> None:
    arguments = parse_arguments()
    if importlib.util.find_spec("vllm") is None:
        sys.exit("vLLM is not installed. Run the check in an environment that has marl's `gpu` extra.")
    if arguments.rehearse == GPU:
        sys.exit("--rehearse is for machines without a GPU." if GPU else "torch finds no GPU. See --rehearse.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    timeout_seconds = TEST_TIMEOUT_SECONDS * arguments.timeout_scale
    parts = [part for part in build_test_parts(timeout_seconds) if re.search(arguments.only, part.name)]
    includes_mars = re.search(arguments.only, "mars")
    if not parts and not includes_mars:
        sys.exit(f"--only={arguments.only} matches no part. The parts are {', '.join(TEST_PARTS)} and mars.")
    with create_temporary_directory() as directory:
        if includes_mars:
            shape = "tiny" if arguments.rehearse else "1.7b"
            parts.append(build_model_part(arguments.data, directory / "model", shape, timeout_seconds))
        usage_path = arguments.out / "tests-gpu.csv"
        results = run_side_by_side(parts, usage_path)
        rows = [build_part_row(result, read_peak_gpu_gib(usage_path)) for result in results]
        if includes_mars:
            mars_row, step_rows = check_mars(arguments, directory / "model", directory / "run")
            rows.append(mars_row)
            print_report("MARS steps, in seconds", step_rows, as_json=False)
    failed_count = sum(row["result"] != "pass" for row in rows)
    print_report(
        "Rehearsal" if arguments.rehearse else "GPU check",
        rows,
        False,
        failed=failed_count,
        logs=arguments.out,
    )
    sys.exit(1 if failed_count else 0)


if __name__ == "__main__":
    main()
