"""Checks the docs: their commands and examples run, and their links and settings exist.

`tests/docs_runner.py` has the rules for what cannot run in full. With `-s`, each block prints the rules applied to it.
"""

import ast
import contextlib
import functools
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer.main
import yaml

import marl
from cluster import commands as jobs
from marl.cli import app
from marl.config.settings import iter_settings
from marl.runs import status as control
from marl.runs.run_directory import RunDirectory
from tests import docs_fakes as standins
from tests.conftest import ROOT
from tests.docs_runner import REPOSITORY_PATH_PATTERN, DocsRunner, parse_benchmark_arguments, train_with_minimal_batch
from tests.markdown_pages import PAGES, Page, iter_commands

SECRETS = r"\b[A-Z][A-Z_]*_(?:KEY|TOKEN)\b"
OTHER_PROGRAMS_KEYS = {"search.formats"}  # SearXNG's
EXAMPLES = sorted(f"examples/{path.name}" for path in ROOT.glob("examples/*.*"))


@pytest.fixture(scope="module")
def small_encyclopedia(tmp_path_factory):
    """Shrink the synthetic encyclopedia, in a cache that no other test reads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MARL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("marl.data.synthetic.encyclopedia.TOWN_COUNT", 100)
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory, small_encyclopedia, start_forking_ray):
    """Return a directory in which both quickstarts were trained, with a tiny model in place of theirs, and the runs."""
    directory = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch, contextlib.chdir(directory), start_forking_ray():
        patch.setattr(jobs, "train_team", train_with_minimal_batch)
        standins.write_referenced_files("", standins.save_model(tmp_path_factory.mktemp("model")))
        runs = [marl.train(recipe, "cluster.gpus=0", quiet=True).dir for recipe in ("quickstart", "marft-quickstart")]
        for name in ("runs/first", "runs/second", "shared/runs/first"):
            shutil.copytree(runs[0], name)
        marl.export(runs[0], "my-export")
        for name in ("my-model", "exports/v1", "exports/v2"):
            shutil.copytree("my-export", name)
    shutil.copytree(ROOT / "examples", directory / "examples")
    return directory, runs


@pytest.fixture(scope="module")
def server_url(home, fork_variables):
    """Return a function that starts `marl serve runs/first` on its first call, and returns the server's URL."""
    environment = os.environ | fork_variables  # without a page's secrets
    with contextlib.ExitStack() as stack:

        @functools.cache
        def get_url():
            command = [sys.executable, "-m", "marl", "serve", "runs/first", "refine.max_tokens=16", "--port", "0"]
            process = stack.enter_context(
                subprocess.Popen(command, cwd=home[0], stdout=subprocess.PIPE, env=environment)
            )
            stack.callback(process.terminate)
            return process.stdout.readline().decode().split()[-1]

        yield get_url


@pytest.fixture
def make_reader(home, server_url, tmp_path, monkeypatch):
    """Return a factory of docs runners in a copy of `home`, with the files and secrets that a text names."""
    shutil.copytree(home[0], tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    control.write_status(RunDirectory("shared/runs/first"), "running", pools={})  # as its job would

    def create_reader(text):
        standins.write_referenced_files(text, next(tmp_path.glob("Qwen/*")).resolve())
        for name in re.findall(SECRETS, text):
            monkeypatch.setenv(name, "placeholder")
        reader = DocsRunner(home[1], service, server_url)
        reader.install_patches(monkeypatch)
        return reader

    with standins.start_mock_service() as service:
        yield create_reader


def write_page_files(page, localize_text):
    """Write the page's definitions to `page.py` and to each Python file that the page names.

    A YAML file that a block names gets the last complete config that the page has shown by then.
    """
    kinds = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    statements = [node for block in page.blocks if block.language == "python" for node in ast.parse(block.text).body]
    definitions = [node for node in statements if isinstance(node, kinds) or re.match(r"[A-Z_]+ = ", ast.unparse(node))]
    code = "\n".join(["import asyncio", "import marl", *map(ast.unparse, definitions)])
    for name in {"page.py", *re.findall(r"(?<![\w/])(\w+\.py):\w", page.text)}:
        Path(name).write_text(localize_text(code))
    settings_text = standins.DEFAULT_CONFIG_YAML
    for block in page.blocks:
        if block.language == "yaml" and yaml.safe_load(block.text).keys() & {"model", "base"}:
            settings_text = localize_text(block.text)
        for path in map(Path, re.findall(r"(?<![\w/])\w+\.yaml", block.text)):
            path.exists() or path.write_text(
                standins.DEFAULT_CONFIG_YAML if path.stem in ("my", "mine") else settings_text
            )


@pytest.mark.parametrize("name", [name for name in PAGES if Page.from_file(name).blocks])
def test_page_commands_and_examples_run(name, make_reader, subtests):
    page = Page.from_file(name)
    reader = make_reader("".join(block.text for block in page.blocks))
    write_page_files(page, reader.localize_text)
    run_block = {
        "bash": reader.run_bash,
        "python": reader.run_python,
        "yaml": reader.check_yaml,
        "json": reader.check_json,
    }
    for block in page.blocks:
        if block.language in ("", "text"):  # diagrams, formulas and output
            assert not re.search(r"(?m)^marl \w", block.text), f"{name}:{block.line} must be marked as bash"
            continue
        for line_number, text in split_block(block):
            with subtests.test(f"{name}:{line_number}"):
                reader.applied_rules.clear()
                run_block[block.language](text)
                print(f"{name}:{line_number}", "; ".join(dict.fromkeys(reader.applied_rules)) or "runs in full")
    with subtests.test(f"{name}: what it defines"):
        reader.run_definitions("page.py")


def split_block(block):
    """Return (line number, text) pairs. A script is split into lines, so that one failure hides no others."""
    if block.language != "bash":
        return [(block.line, block.text)]
    lines = re.finditer(r"(?:.*\\\n)*.+", block.text)
    return [(block.line + block.text.count("\n", 0, line.start()), line[0]) for line in lines]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, make_reader):
    path, texts = Path(name), {example: (ROOT / example).read_text() for example in EXAMPLES}
    reader = make_reader(texts[name])
    if path.suffix == ".yaml":
        documented_command = re.search(rf'marl \w+ {name}[^"\n]*', "".join(texts.values()))
        reader.run_bash(documented_command[0] if documented_command else f"marl train {name}")
    elif path.suffix == ".py":
        reader.run_bash(f"python {name}")
        assert "__main__" in texts[name] or f"{path.name}:" in "".join(texts.values()), "nothing runs it"
    else:
        assert marl.data_show(name)


@pytest.mark.parametrize("name", PAGES)
def test_links_and_anchors_resolve(name):
    broken = []
    for link in Page.from_file(name).get_links():
        url = urlsplit(link)
        target = (ROOT / name).parent / unquote(url.path) if url.path else ROOT / name
        if not url.scheme and not (
            target.exists() and (not url.fragment or unquote(url.fragment) in Page(target.read_text()).iter_anchors())
        ):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("name", PAGES)
def test_settings_and_paths_in_backticks_exist(name):
    words = {word.strip("\"'") for span in Page.from_file(name).iter_code_spans() for word in span.split()}
    assert [word for word in words if not is_known_name(word.partition("=")[0])] == []
    assert [word for word in words if REPOSITORY_PATH_PATTERN.fullmatch(word) and not (ROOT / word).exists()] == []


def is_known_name(key):
    """Return False if `key` looks like a setting but is not a setting, a section, a file or a module."""
    section, _, rest = key.partition(".")
    settings = dict(iter_settings())
    if not (re.fullmatch(r"[\w*.-]+", rest) and any(name.startswith(f"{section}.") for name in settings)):
        return True
    if key in OTHER_PROGRAMS_KEYS or re.search(r"\.(md|py|json|jsonl|gz|parquet|csv|yaml|sh)$", key):
        return True
    for setting, field in settings.items():
        pairs = zip(key.split("."), setting.split("."), strict=False)
        deep_enough = key.count(".") <= setting.count(".") or "dict" in str(field.annotation)
        if deep_enough and all("*" in pair or pair[0] == pair[1] for pair in pairs):
            return True
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        return bool(pkgutil.resolve_name(key))
    return False


@pytest.mark.parametrize("name", PAGES)
def test_commands_in_backticks_exist_with_their_options(name):
    for span in Page.from_file(name).iter_code_spans():
        for words in iter_commands(span) if span.startswith(("marl ", "python -m benchmarks.")) else ():
            if words[0] == "python":
                parse_benchmark_arguments(words[2], words[3:])
                continue
            command, rest = typer.main.get_command(app), words[1:]
            while hasattr(command, "commands") and rest and rest[0].isalpha():
                command = command.commands[rest.pop(0)]
            known = {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
            assert {word.partition("=")[0] for word in rest if word.startswith("--")} <= known, span


def test_outdated_page_is_detected(make_reader):
    reader = make_reader("")
    for run_block, text in [
        (reader.run_bash, "marl train quickstart train.stepz=1"),
        (reader.run_bash, "marl ask runs/first Why? --tracing"),
        (reader.run_bash, "marl submit quickstart run.dir=/shared/runs/first train.stepz=1"),
        (reader.run_bash, "marl eval mars-hle data.eval=questions.jsonl options.max_turn=1"),
        (reader.run_bash, "make nothing"),
        (reader.run_bash, "unheard-of"),
        (reader.run_python, "marl.compare('runs/first', 'runs/second')['f2']"),
        (reader.check_yaml, "{workflow: graph, options: {graf: {}}, roles: {a: {}}}"),
    ]:
        with pytest.raises((marl.UserError, AssertionError, KeyError)):
            run_block(text)
    with pytest.raises(SystemExit):
        parse_benchmark_arguments("benchmarks.scaling", ["--repeets=1"])
    keys = ["train.lr", "roles.critic.max_tokens", "data.eval.nq", "run.json", "train.rate", "roles.critic.tokens"]
    assert list(map(is_known_name, keys)) == [True] * 4 + [False] * 2
    page = Page("# A `b.c`\n# A `b.c`\n| verl | marl |\n|-|-|\n| `theirs` | `ours` |")
    assert (list(page.iter_anchors()), list(page.iter_code_spans())) == (["a-bc", "a-bc-1"], ["b.c", "b.c", "ours"])
