"""The parts of `make gpu-check` that need no GPU."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu_check.__main__ import TEST_PARTS
from benchmarks.gpu_check.model import build_tokenizer
from benchmarks.gpu_check.processes import Part
from benchmarks.gpu_check.report import build_part_row, read_peak_gpu_gib, run_side_by_side
from benchmarks.gpu_check.time_sharing import compute_speedup
from tests.conftest import ROOT

START_CHILD_AND_HANG = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print(child.pid, flush=True)
time.sleep(600)
"""


def test_a_failure_or_a_timeout_stops_no_other_part_and_leaves_no_process(tmp_path):
    parts = [
        Part("failing", [sys.executable, "-c", "raise SystemExit('out of memory')"], 60),
        Part("hanging", [sys.executable, "-c", START_CHILD_AND_HANG], 2),
        Part("passing", [sys.executable, "-c", "print('1 passed')"], 60),
    ]
    failing, hanging, passing = (build_part_row(result, None) for result in run_side_by_side(parts, tmp_path / "gpu"))
    assert (failing["result"], failing["last_log_line"]) == ("fail", "out of memory")
    assert (passing["result"], passing["last_log_line"]) == ("pass", "1 passed")
    assert hanging["result"] == "timeout"
    children = [process for process in psutil.process_iter() if process.pid == int(hanging["last_log_line"])]
    _, alive = psutil.wait_procs(children, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_a_part_passes_once_it_has_recorded_its_step_limit(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text("{}\n{}\n")
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    parts = [Part("complete", command, 60, path, step_limit=2), Part("partial", command, 0.1, path, step_limit=3)]
    assert [result.status for result in run_side_by_side(parts, tmp_path / "gpu")] == ["pass", "timeout"]


def test_the_speedup_of_time_sharing_needs_two_finished_runs():
    time_shared = {"part": "time-shared", "result": "pass", "seconds_per_step": 20}
    fixed_split = {"part": "fixed-split", "result": "pass", "seconds_per_step": 50}
    assert compute_speedup([time_shared, fixed_split]) == 2.5
    assert compute_speedup([time_shared, fixed_split | {"result": "timeout"}]) is None


def test_every_file_with_gpu_or_vllm_tests_belongs_to_a_part():
    marked = [path for path in ROOT.glob("tests/**/*.py") if re.search(r"mark\.(gpu|vllm)\b", path.read_text())]
    assert marked
    for path in marked:
        assert any(path.is_relative_to(ROOT / part_path) for part_path, _ in TEST_PARTS.values()), path


def test_peak_gpu_memory_ignores_unavailable_and_partly_written_samples(tmp_path):
    (tmp_path / "gpu.csv").write_text("1024, 0\n3072, 99\n[N/A], [N/A]\n2048, 50\n4096")
    assert read_peak_gpu_gib(tmp_path / "gpu.csv") == 3
    assert read_peak_gpu_gib(tmp_path / "absent.csv") is None


def test_the_random_models_tokenizer_fills_the_vocabulary_and_sets_the_line_length():
    tokenizer = build_tokenizer("encyclopedia", vocabulary_size=2000, mean_line_tokens=10)
    texts = [tokenizer.decode([token_id]) for token_id in range(2000)]
    assert all(texts)
    assert sum("\n" in text for text in texts) == 200 + 1  # with the newline byte itself
    assert tokenizer.eos_token_id == 1
    assert tokenizer.decode(tokenizer.encode("Who is the mayor?")) == "Who is the mayor?"


@pytest.mark.slow
@pytest.mark.parametrize(("check", "only", "run_count"), [("speed", "", 2), ("memory", "lora", 1)])
def test_time_sharing_check_can_be_rehearsed(check, only, run_count, tmp_path, fork_variables):
    arguments = [check, "--rehearse", "--steps=2", f"--only={only}", f"--out={tmp_path}"]
    environment = os.environ | fork_variables | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.gpu_check.time_sharing", *arguments]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    rows = json.loads((tmp_path / f"{check}.json").read_text())
    assert [(row["result"], row["steps"]) for row in rows] == [("pass", 2)] * run_count
