"""Times `marl view` in headless Chromium on runs of 100,000 episodes, with many small steps and with few large."""

import contextlib
import json
import random
import string
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml
from playwright.sync_api import Browser

from benchmarks.browser import CHROMIUM, launch_chromium
from benchmarks.harness import Row, create_temporary_directory, parse_arguments, print_report
from marl.config import load_config
from marl.records import Episode, Group, Passage, Task, ToolCall, Turn, Version
from marl.runs.episode_store import write_episodes
from marl.runs.run_directory import FORMAT_VERSION, RunDirectory

GROUP_SIZE = 5
METRICS = [
    "reward",
    *(f"system{index}/{name}" for index in (1, 2) for name in ("entropy", "logprob_gap", "reply_tokens")),
]
METRICS += [f"time/{name}" for name in ("wait", "pack", "learn", "sync")] + [f"other/{index}" for index in range(49)]


class RunGenerator:
    """Generates episodes of MARS's shape: 5 turns, 4,800 prompt tokens, 650 sampled tokens and 20 kB of text."""

    def __init__(self) -> None:
        self.rng = random.Random(0)
        numpy_rng = np.random.default_rng(0)
        words = ["".join(self.rng.choices(string.ascii_lowercase, k=self.rng.randint(2, 9))) for _ in range(30_000)]
        self.ids = (numpy_rng.zipf(1.2, 4_000_000) % len(words)).astype(np.int32)
        self.logprobs = -numpy_rng.exponential(0.5, len(self.ids)).astype(np.float32)
        self.corpus = " ".join([words[word_id] for word_id in self.ids.tolist()])

    def generate_text(self, size: int) -> str:
        start = self.rng.randrange(len(self.corpus) - size)
        return self.corpus[start : start + size]

    def generate_turn(self, index: int, role: str, prompt: int, reply: int, message: str) -> Turn:
        start = self.rng.randrange(len(self.ids) - prompt - reply)
        sampled = slice(start + prompt, start + prompt + reply)
        arrays = self.ids[start : sampled.start], self.ids[sampled], self.logprobs[sampled]
        rest = (
            (Version(1, 0), Version(1, 0)),
            "end",
            tuple(range(index))[-2:],
            0,
            message,
            "",
            self.generate_text(4 * reply),
        )
        return Turn(index, role, index, *arrays, 1.0, *rest)

    def generate_episode(self, task: Task) -> Episode:
        turns = [self.generate_turn(0, "system2", 400, 150, task.question)]
        calls = []
        for _ in range(2):
            passages = tuple(
                Passage(str(index), self.generate_text(20), self.generate_text(800), 1.0) for index in range(5)
            )
            calls.append(ToolCall("search", {"query": turns[-1].text[:40]}, passages, False, "system2"))
            documents = "".join(f"{passage.title}: {passage.text}\n" for passage in passages)
            turns.append(self.generate_turn(len(turns), "system1", 1500, 100, f"Documents:\n{documents}Purpose: more"))
            turns.append(self.generate_turn(len(turns), "system2", 700, 150, turns[-1].text))
        scores = dict.fromkeys(("reward", "em", "f1"), self.rng.random())
        return Episode(task, tuple(turns), tuple(calls), self.generate_text(20), scores, {"bins": 2})

    def write_run(self, path: Path, steps: int, episodes: int) -> None:
        """Write a run to `path`. Each step's episodes are a hard link to one file, since writing all would take
        minutes.
        """
        (path / "episodes").mkdir(parents=True)
        (path / "run.json").write_text(json.dumps({"format": FORMAT_VERSION, "incarnation": 1}))
        (path / "config.yaml").write_text(yaml.safe_dump(load_config("quickstart").model_dump(mode="json")))
        write_run = RunDirectory(path)
        tasks = (
            Task(str(index), f"{self.generate_text(100)} number {index}?", ("gold",))
            for index in range(episodes // GROUP_SIZE)
        )
        groups = [
            Group(index, tuple(self.generate_episode(task) for _ in range(GROUP_SIZE)))
            for index, task in enumerate(tasks)
        ]
        write_episodes(write_run.get_episodes_path("train", 1), ((group, None) for group in groups))
        for step in range(1, steps + 1):
            write_run.append_metrics({"step": step} | {name: self.rng.random() for name in METRICS})
            if step > 1:
                write_run.get_episodes_path("train", step).hardlink_to(write_run.get_episodes_path("train", 1))


@contextlib.contextmanager
def start_viewer(path: Path) -> Iterator[str]:
    """Run `marl view` on `path`, and yield its URL."""
    arguments = [sys.executable, "-m", "marl", "view", str(path), "--port=0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.terminate()


def measure_page_loads(browser: Browser, path: Path, steps: int, episodes: int) -> Row:
    """Return the seconds that each view takes to appear. Each page load is the first of a new server."""
    page = browser.new_page(viewport={"width": 1366, "height": 768})
    times = {}

    def wait_for_text(name: str, start: float, selector: str, text: str = "") -> None:
        has_text = "([selector, text]) => new RegExp(text).test(document.querySelector(selector).textContent)"
        page.wait_for_function(
            f"x => document.querySelector(x[0]) && ({has_text})(x)", arg=[selector, text], polling=10
        )
        times[name] = time.perf_counter() - start

    start = time.perf_counter()
    with start_viewer(path) as url:
        times["command"] = time.perf_counter() - start
        start = time.perf_counter()
        page.goto(url)
        wait_for_text("curves", start, ".plot .curve")
    with start_viewer(path) as url:
        page.goto("about:blank")
        start = time.perf_counter()
        page.goto(f"{url}#view=episodes")
        wait_for_text("episodes", start, ".turn")
        wait_for_text("all_indexed", start, "#count", f"^{steps * episodes:,} episodes$")
        for name, change, selector, text in [
            ("filter", "question=number 1?", "#count", f"^{steps * GROUP_SIZE:,} episodes$"),
            ("sort", "order=best", "#count", f"^{steps * episodes:,} episodes$"),
            (
                "last_of_a_step",
                f"file=1&row={episodes - 1}",
                "#detail .small",
                f"^step 1 · id {episodes // GROUP_SIZE - 1}E",
            ),
        ]:
            start = time.perf_counter()
            page.evaluate("change => { location.hash = `view=episodes&${change}` }", change)
            wait_for_text(name, start, selector, text)
    page.close()
    return times


def main() -> None:
    arguments = parse_arguments(__doc__, repeats=3)
    rows = []
    if not CHROMIUM:
        sys.exit("This benchmark needs chromium on PATH.")
    generator = RunGenerator()
    with launch_chromium() as browser:
        for steps, episodes in [(3, 10)] if arguments.smoke else [(10_000, 10), (400, 250), (10, 10_000)]:
            with create_temporary_directory() as directory:
                generator.write_run(directory, steps, episodes)
                repeats = [measure_page_loads(browser, directory, steps, episodes) for _ in range(arguments.repeats)]
            worst = {name: max(times[name] for times in repeats) for name in repeats[0]}
            rows.append(
                {"steps": steps, "episodes_per_step": episodes, "seconds": max(worst["curves"], worst["episodes"])}
                | worst
            )
    print_report("The viewer: seconds, the worst of the repeats", rows, arguments.json, speedup=None)


if __name__ == "__main__":
    main()
