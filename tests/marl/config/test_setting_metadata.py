"""The metadata of settings: fingerprint classification, paths, external names and the generated reference."""

import dataclasses
import inspect
from typing import Literal, get_args, get_origin

import pytest

from marl.config import load_config
from marl.config.base import BaseConfig
from marl.config.metadata import Affects, PathKind, Trl
from marl.config.paths import list_paths, map_paths
from marl.config.reference import render_reference
from marl.config.settings import find_setting, iter_settings
from marl.runs.fingerprint import compute_run_fingerprint, hash_fingerprint, select_settings
from tests.conftest import ROOT

NON_PATH_STRING_SETTINGS = {
    "checkpoint.keep_best",
    *("workflow", "reward", "run.dir", "judge.role", "engine.kind", "cluster.address", "serve.name"),
    *("tools.*.use", "tools.*.url", "tools.*.key_env", "tools.*.command", "tools.*.env", "tools.*.only"),
    *("roles.*.policy", "roles.*.system", "roles.*.reward", "roles.*.pool"),
    *("policies.*.endpoint", "policies.*.key_env", "policies.*.lora_targets", "tracking.wandb_project"),
    *("data.question_column", "data.answer_column", "data.mapper", "data.exclude"),
    *("search.url", "search.text_column", "search.title_column"),
    *("refine.hints", "refine.blind", "refine.role", "credit.method", "train.loss"),
}
"""The settings that hold strings, but no path of an input model or dataset."""


def has_string_values(annotation):
    if get_origin(annotation) is Literal:
        return False
    arguments = get_args(annotation)[1:] if get_origin(annotation) is dict else get_args(annotation)
    return annotation is str or any(has_string_values(argument) for argument in arguments)


def test_every_setting_declares_what_it_affects_and_has_a_description():
    for setting in iter_settings():
        assert isinstance(setting.affects, Affects)
        assert setting.field.description, setting.key
        assert find_setting(setting.key.replace("*", "name")) == setting


def test_unclassified_setting_raises():
    class UnclassifiedConfig(BaseConfig):
        momentum: float = 0

    [setting] = iter_settings(UnclassifiedConfig)
    with pytest.raises(TypeError, match="momentum must be annotated"):
        _ = setting.affects


def test_every_string_setting_is_classified_as_a_path_or_not():
    string_settings = [setting for setting in iter_settings() if has_string_values(setting.field.annotation)]
    assert {setting.key for setting in string_settings if setting.path_kind is None} == NON_PATH_STRING_SETTINGS


def test_settings_are_selected_by_what_they_affect():
    settings = {"seed": 1, "train": {"lr": 1, "steps": 2}, "engine": {"args": {"a": 1}}, "roles": {"a": {"pool": "b"}}}
    assert select_settings(settings, Affects.RUN) == {"seed": 1, "train.lr": 1}
    assert select_settings(settings, Affects.PREDICTIONS) == {"seed": 1, "engine.args.a": 1}


def test_default_run_directory_hash_is_stable():
    """A different hash would make a command start a new run instead of resuming its stored one."""
    settings = {
        "credit": {"balance": "weighted"},  # The former default. `select_run` finds such a run without this line.
        "model": "m",
        "dtype": "float32",
        "workflow": "/code/team.py:run",
        "roles": {"b": {"max_tokens": 8, "pool": "p"}, "a": {}},
        "policies": {"a": {"endpoint": "http://localhost/v1", "key_env": "KEY"}},
        "tools": {"web": {"top_k": 3, "rate": 1}},
        "data": {"train": ["x.csv", "y.csv"], "weights": {"x": 2}},
        "train": {"steps": 7, "lr": 0.5, "take_turns": 2},
    }
    fingerprint = compute_run_fingerprint(load_config(settings), {"data.train": "1", "data.eval": "2"})
    assert hash_fingerprint(fingerprint) == "ebbd0f"


def test_paths_are_found_by_setting_type_and_by_import_syntax():
    settings = {
        "model": "qwen3:latest",
        "reward": {"score.py:reward": 1},
        "options": {"steps": ["package.module:step"], "model": "not a path"},
        "data": {"train": {"nq": "nq.csv"}, "question_column": "question"},
        "policies.a.adapter": "adapter",
    }
    assert [(path.key, path.kind, path.value) for path in list_paths(settings)] == [
        ("model", PathKind.MODEL, "qwen3:latest"),
        ("reward", PathKind.FILE_IMPORT, "score.py:reward"),
        ("options.steps", PathKind.MODULE_IMPORT, "package.module:step"),
        ("data.train.nq", PathKind.DATA, "nq.csv"),
        ("policies.a.adapter", PathKind.MODEL, "adapter"),
    ]
    mapped = map_paths(settings, lambda path: f"/root/{path.value}", PathKind.DATA, PathKind.FILE_IMPORT)
    assert mapped == settings | {
        "reward": {"/root/score.py:reward": 1},
        "data": {"train": {"nq": "/root/nq.csv"}, "question_column": "question"},
    }


def test_trl_names_exist_in_trl():
    trl = pytest.importorskip("trl")
    actual_names = {field.name for config in (trl.GRPOConfig, trl.ModelConfig) for field in dataclasses.fields(config)}
    actual_names |= inspect.signature(trl.GRPOTrainer.__init__).parameters.keys()
    external_names = [external for setting in iter_settings() for external in setting.external_names]
    assert {external.name for external in external_names if isinstance(external, Trl)} <= actual_names


def test_reference_page_is_up_to_date():
    assert (ROOT / "docs" / "config.md").read_text() == render_reference()
