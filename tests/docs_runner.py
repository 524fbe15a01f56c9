"""Runs the code blocks of the docs in the current directory, as a user would.

The constants below list every rule by which a block is stopped early or runs on a fake.
"""

import argparse
import ast
import asyncio
import contextlib
import inspect
import json
import os
import random
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import httpx
import yaml
from typer.testing import CliRunner

import marl
from cluster import commands
from cluster.planning import plan as plan_module
from marl.cli import app
from marl.config import load_config
from marl.reporting.console import Console
from marl.rollout.factory import validate_team
from marl.rollout.runner import RolloutRequest
from marl.runs.run_directory import RunDirectory
from tests import docs_fakes
from tests.conftest import ROOT
from tests.markdown_pages import iter_commands

STOP_FUNCTIONS = {
    "cluster.jobs.client.open_jobs_client": "needs a cluster; a job's config is loaded and its files are packaged",
    "cluster.doctor.check_cluster": "needs a cluster",
    "huggingface_hub.snapshot_download": "needs the Hugging Face hub",
}
"""A command runs unmodified until it calls one of these functions."""
NETWORK_TOOLS = {"web", "scholar", "fetch", "mcp"}
SANDBOX_SETTING_PATTERN = re.compile(r'"use":"python"|"reward":"tests"')
UNAVAILABLE_REQUIREMENTS = {
    "needs GPUs": lambda config: config.cluster.gpus or config.engine.kind == "vllm",
    "needs a cluster": lambda config: config.cluster.address or config.cluster.node_roles,
    "needs Weights & Biases": lambda config: config.tracking.wandb_project,
    "needs the web or an MCP server": lambda config: {tool.use for tool in config.tools.values()} & NETWORK_TOOLS,
    "needs bubblewrap": lambda config: (
        not shutil.which("bwrap") and SANDBOX_SETTING_PATTERN.search(config.model_dump_json())
    ),
}
"""If a predicate holds, the command stops once its config is loaded and its workflow and reward are validated."""
FAKED_OPERATIONS = {
    "train": "training is faked: it is planned, runs one scripted episode, and copies a quickstart's results",
    "rollout": "Ray is not started: episodes run in this process, on scripted engines",
    "serve": "serving is faked: the team answers in this process, and the docs' clients use `marl serve runs/first`",
}
"""Each of these would start Ray and its actors, which `tests/test_docs.py` does only once."""
SKIPPED_PROGRAMS = {
    "cd export source": "sets up the user's shell",
    "pip uv git": "installs; marl's extras must exist",
    "make": "installs or runs this suite; the target must exist",
    "pytest ruff mypy": "runs this suite or a linter",
    "docker kubectl ray sbatch ssh": "needs a cluster or another machine; tests/k8s checks its input files",
    "tensorboard wandb vllm": "is another project's service",
}
"""These are not run, but the repository paths among their arguments must exist."""
PLACEHOLDERS = {
    "FILE": "questions.jsonl",
    "QUESTIONS": "questions.jsonl",
    "PASSAGES": "passages.jsonl",
    "CORPUS": "passages.jsonl",
    "RUN": "runs/first",
}
REPOSITORY_PATH_PATTERN = re.compile(
    r"(?:marl|actors|learners|cluster|serve|k8s|tests|benchmarks|examples|\.ci)/[\w./-]*"
)
URL_ORIGIN_PATTERN = re.compile(r"""https?://[^/\s"']+""")
EXAMPLE_METADATA = {"seed": 1, "reward_model": {"ground_truth": {"target": ["Oslo"]}}}
EXAMPLE_REQUEST = RolloutRequest(0, marl.Task("0", "Which town is 1?", ("Oslo",), metadata=EXAMPLE_METADATA), 1, seed=0)

original_make_plan = plan_module.make_plan
original_train_team = commands.train_team
original_serve = marl.serve


class StopCommand(BaseException):
    """Ends a command or statement early. Its message is the rule that applied."""


class DocsRunner:
    """Runs or checks the bash, Python, YAML and JSON blocks of one page."""

    def __init__(self, trained_runs, mock_service, get_server_url):
        """`trained_runs` holds a full fine-tuning run and a LoRA run. `get_server_url` starts `marl serve` once."""
        self._trained_runs = trained_runs
        self._mock_service = mock_service
        self._get_server_url = get_server_url
        self._namespace = {"__name__": "docs", "marl": marl, "asyncio": asyncio}
        self._unassigned_names = set()
        self.applied_rules = []

    def install_patches(self, monkeypatch):
        """Replace the functions that need a cluster, the network or Ray."""
        random.seed(0)
        for target, reason in STOP_FUNCTIONS.items():
            monkeypatch.setattr(target, mock.Mock(side_effect=StopCommand(reason)))
        monkeypatch.setattr(plan_module, "make_plan", self._make_plan)
        monkeypatch.setattr(commands, "train_team", self._fake_training)
        monkeypatch.setattr(commands, "run_with_rollout_manager", self._run_with_fake_rollout_manager)
        for target in ("marl.serve", "marl.api.serving.serve"):
            monkeypatch.setattr(target, self._fake_serving)
        monkeypatch.setattr("serve.viewer.server.Viewer.wait", lambda viewer: httpx.get(viewer.url).raise_for_status())
        monkeypatch.setattr("signal.signal", lambda *_: None)
        monkeypatch.setattr("sys.path", [str(Path.cwd()), *sys.path])

    def run_bash(self, script):
        for words in iter_commands(self.localize_text(script)):
            with self._record_stop():
                self._run_command(expand_words(words, script))

    def run_python(self, code):
        """Run each statement of `code`. One that reads a variable that a stopped statement assigns is stopped too."""
        for statement in ast.parse(self.localize_text(code)).body:
            name_nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            assigned_names = {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}
            read_names = {node.id for node in name_nodes} - assigned_names
            missing_names = self._unassigned_names & read_names
            self._unassigned_names |= assigned_names
            with self._record_stop():
                if missing_names:
                    raise StopCommand(f"needs {min(missing_names)}, which was not assigned")
                for directory in re.findall(r"""marl\.export\([^,]+, '([^']+)'""", ast.unparse(statement)):
                    remove_existing_export(directory)
                exec(compile(ast.Module([statement], []), "docs", "exec"), self._namespace)
                self._unassigned_names -= assigned_names

    def check_yaml(self, text):
        """Load and validate a config, or a fragment of one."""
        settings = yaml.safe_load(self.localize_text(text))
        if settings.keys() & {"apiVersion", "applications"}:
            self.applied_rules.append("is for Kubernetes or Ray Serve, and is only parsed")
            return
        config = load_config(settings if settings.keys() & {"model", "base"} else complete_config_fragment(settings))
        validate_team(config)
        for tool in config.tools.values():
            file, _, name = tool.use.rpartition(":")
            assert not file.endswith(".py") or f"def {name}(" in Path(file).read_text()

    def check_json(self, text):
        """Parse one JSON value, or several as in JSON Lines."""
        while text := text.strip():
            _, end = json.JSONDecoder().raw_decode(text)
            text = text[end:]

    def run_definitions(self, file):
        """Run each workflow, tool and reward that a Python file defines in an episode. Other functions are helpers."""
        functions = {
            name: function
            for name, function in runpy.run_path(file).items()
            if inspect.isfunction(function) and function.__code__.co_filename == file
        }
        parameters = {name: [*inspect.signature(function).parameters] for name, function in functions.items()}
        workflows = [name for name in functions if parameters[name][:2] == ["task", "team"]]
        rewards = [name for name in functions if parameters[name][1:] == ["task"]]
        tools = [name for name in functions if functions[name].__doc__ and name not in workflows + rewards]
        roles = {"a", *re.findall(r"""(?:\.agent\(|\.get_endpoint\(|Role = )["'](\w+)""", Path(file).read_text())}
        settings = {
            "base": "quickstart",
            "chat": {"plain": False},
            "workflow": "tests.docs_runner:call_each_tool",
            "search": {"corpus": "passages.jsonl"},
            "reward": {"f1": 1} | {f"{file}:{name}": 1 for name in rewards},
            "tools": {name: f"{file}:{name}" for name in tools},
        }
        for workflow in [settings["workflow"], *(f"{file}:{name}" for name in workflows)]:
            config = load_config(settings, [{"workflow": workflow, "roles": {role: {} for role in roles}}])
            episode = run_scripted_episode(self._make_plan(config, ([], []), False, Console(quiet=True)))
            assert episode.answer and all(f"reward/{name}" in episode.scores for name in rewards), workflow

    def localize_text(self, text):
        """Replace each URL, port and shared directory in `text` with one that the test controls."""
        is_client_code = re.search(r"import (openai|httpx|requests)|from openai", text)
        text = URL_ORIGIN_PATTERN.sub(self._get_server_url() if is_client_code else self._mock_service.url, text)
        return re.sub(r"(port[ =])\d+", r"\g<1>0", text).replace("/shared/", f"{Path.cwd()}/shared/")

    def _run_command(self, words):
        for path in filter(REPOSITORY_PATH_PATTERN.fullmatch, words):
            assert (ROOT / path).exists(), f"{path} does not exist"
        match [Path(words[0]).name, *words[1:]]:
            case ["marl", "sft", *arguments]:
                docs_fakes.write_conversations(arguments)
                run_marl_command(["sft", *arguments])
            case ["marl", *arguments] | ["python", "-m", "marl", *arguments]:
                run_marl_command(arguments)
            case ["python", "-m", module, *arguments] if module.startswith("benchmarks."):
                parse_benchmark_arguments(module, arguments)
                raise StopCommand("takes minutes; its arguments are parsed, and tests/test_benchmarks.py runs some")
            case ["python", "-m", module, *arguments]:
                with mock.patch("sys.argv", [module, *arguments]):
                    runpy.run_module(module, run_name="__main__")
            case ["python", file, *arguments]:
                with mock.patch("sys.argv", [file, *arguments]):
                    runpy.run_path(str(Path(file).resolve()), run_name="__main__")
            case ["ln" | "mkdir" | "cp", *arguments]:
                assert all(Path(word).expanduser().resolve().is_relative_to(Path.cwd()) for word in arguments)
                subprocess.run(words, check=True)
            case ["curl", *arguments]:
                self._run_curl(arguments)
            case [program, *arguments]:
                raise StopCommand(check_skipped_program(program, arguments))

    def _run_curl(self, arguments):
        if not shutil.which("curl"):
            raise StopCommand("needs curl")
        server_url = self._get_server_url()
        arguments = [word.replace(self._mock_service.url, server_url) for word in arguments]
        assert any(word.startswith(server_url) for word in arguments), "write the URL with http://"
        subprocess.run(["curl", "--fail", "--noproxy", "*", *arguments], check=True, capture_output=True)

    @contextlib.contextmanager
    def _record_stop(self):
        try:
            yield
        except StopCommand as stop:
            self.applied_rules.append(str(stop))

    def _make_plan(self, config, *arguments, **keywords):
        """Plan `config` for the CPU, or stop the command if it needs something that the test lacks."""
        for reason, is_required in UNAVAILABLE_REQUIREMENTS.items():
            if is_required(config):
                validate_team(config)
                raise StopCommand(reason)
        assert set(URL_ORIGIN_PATTERN.findall(repr([config.policies, config.search]))) <= {self._mock_service.url}
        config.cluster.gpus = 0
        if config.refine.method != "none":
            config.refine.max_tokens = 16  # A random model would otherwise generate for several seconds.
        return original_make_plan(config, *arguments, **keywords)

    def _fake_training(self, plan, run, console):
        self.applied_rules.append(FAKED_OPERATIONS["train"])
        if plan.train_tasks:  # A supervised run has none.
            run_scripted_episode(plan, replace(EXAMPLE_REQUEST, task=plan.train_tasks[0]))
        full_run, lora_run = self._trained_runs
        docs_fakes.copy_results(RunDirectory(lora_run if plan.adapters else full_run), run, plan.config.train.steps)

    def _run_with_fake_rollout_manager(self, plan, callback):
        self.applied_rules.append(FAKED_OPERATIONS["rollout"])
        return docs_fakes.run_with_fake_rollout_manager(plan, callback)

    def _fake_serving(self, source, *overrides, **options):
        inspect.signature(original_serve).bind(source, *overrides, **options)
        marl.ask(source, EXAMPLE_REQUEST.task.question, *overrides)
        raise StopCommand(FAKED_OPERATIONS["serve"])


def expand_words(words, script):
    """Substitute `PLACEHOLDERS` and expand globs. As in a shell, a glob that is quoted or matches nothing is kept."""
    expanded = []
    for word in words:
        word = re.sub(r"(?<![^=])[A-Z]+$", lambda match: PLACEHOLDERS.get(match[0], match[0]), word)
        is_unquoted_glob = "*" in word and f" {word}" in script
        paths = sorted(map(str, Path().glob(word))) if is_unquoted_glob else []
        expanded += paths or [word]
    return expanded


def run_marl_command(arguments):
    if arguments[0] == "export" and len(arguments) > 2:
        remove_existing_export(arguments[2])
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    # `marl doctor` exits with 1 for a problem with this machine, which is not a fault in the command.
    assert result.exit_code in ((0, 1) if arguments[0] == "doctor" else (0,)), result.output


def remove_existing_export(directory):
    """Remove the export that a fixture or an earlier example left in `directory`, since marl does not overwrite it."""
    path = Path(directory)
    if path.exists():
        assert path.resolve().is_relative_to(Path.cwd())
        shutil.rmtree(path)


def check_skipped_program(program, arguments):
    """Check the make target or the extras among `arguments`, and return the reason why `program` is not run."""
    reasons = [reason for names, reason in SKIPPED_PROGRAMS.items() if program in names.split()]
    assert reasons, f"tests/docs_runner.py has no rule for {program}"
    if program == "make":
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    if program in ("pip", "uv"):
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        for names in re.findall(r"(?:\.|marl-agents)\[([\w,]+)\]", " ".join(arguments)):
            assert set(names.split(",")) <= extras.keys()
    return reasons[0]


def complete_config_fragment(fragment):
    """Return `fragment` with a model, and with the workflow, roles and judge that it implies."""
    if "judge" in fragment.get("reward", "") and "judge" not in fragment:
        fragment = {"judge": {"role": "judge"}, "policies": {"judge": {"frozen": True}}} | fragment
    roles = fragment.get("roles", {})
    implied_roles = {*fragment.get("policies", ()), *fragment.get("pools", ())} - {"default", "adapters"}
    implied_roles -= {role.get("policy") for role in roles.values()}
    roles = {name: {} for name in implied_roles} | roles
    mars_roles = {"system1", "system2", *(fragment.get(section, {}).get("role") for section in ("judge", "refine"))}
    workflow = "mars" if roles.keys() <= mars_roles else "tests.scripted:ask_once"
    return {"model": "unused", "workflow": workflow} | fragment | {"roles": roles}


def run_scripted_episode(plan, request=EXAMPLE_REQUEST):
    """Run one episode of `plan` on scripted engines, and assert that it succeeds."""
    (episode,) = docs_fakes.run_with_fake_rollout_manager(
        plan, lambda manager: manager.generate_group(request)
    ).episodes
    assert episode.error is None and episode.turns, episode.error
    return episode


async def call_each_tool(task, team):
    """Call each tool with example arguments, then ask role `a` the question."""
    examples = {"string": "Oslo", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
    for tool in team.tools:
        schema = tool.schema()["function"]["parameters"]
        await team.call(tool.name, **{key: examples[schema["properties"][key]["type"]] for key in schema["required"]})
    return (await team.agent("a").ask(task.question)).text


def train_with_minimal_batch(plan, run, console):
    """Train on Ray for all steps, with one group per step. The run's stored config remains the original one."""
    config = load_config(plan.config.model_dump(), ["train.questions=1", "train.episodes=2", "cluster.threads=1"])
    for role in config.roles.values():
        role.max_tokens = 2
    original_train_team(replace(plan, config=config, eval_tasks=plan.eval_tasks[:2]), run, console)


def parse_benchmark_arguments(module, arguments):
    """Run a benchmark module until its argument parser has parsed `arguments`."""
    original_parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        original_parse_args(parser, arguments)
        raise StopCommand

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(os, "execve"),  # Some benchmarks restart their process with it.
        contextlib.suppress(StopCommand),
    ):
        runpy.run_module(module, run_name="__main__")
