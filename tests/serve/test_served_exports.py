"""An export is self-contained: it gives its run's answers from any path, after its sources are deleted."""

import json
import shutil
import sys

import pytest
import torch
import yaml

import marl
from marl.api.loading import load_trained_config, open_inference_plan
from marl.retrieval.factory import search_blocking
from tests import tiny
from tests.marl.retrieval.test_retrievers import TEXTS, encoder  # noqa: F401  `encoder` is a fixture.
from tests.serve.checkpoints import create_project, save_checkpoint

QUESTION = "Who is the mayor of town3?"


@pytest.fixture
def project(tmp_path):
    """The directory of a run and of all its input files."""
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def export_and_relocate(run, project, **options):
    """Export `run`, move the export out of `project`, delete `project`, and return the export's path."""
    export = marl.export(run, project / "out", **options).rename(project.parent / "relocated")
    shutil.rmtree(project)
    assert str(project.parent.parent) not in (export / "marl.yaml").read_text()
    return export


def compute_logprobs(model_directory):
    return tiny.compute_reference_logprobs(tiny.load_reference_model(model_directory), range(9))


def test_export_matches_its_run_and_loads_as_a_transformers_model(model, project):
    settings = create_project(model(), project) | {"data": {"train": str(project / "questions.jsonl")}}
    run = save_checkpoint(project / "run", settings, 3, model(seed=1))
    expected = marl.ask(run, QUESTION)
    export = export_and_relocate(run, project)
    actual = marl.ask(export, QUESTION)
    assert (actual.answer, actual.calls) == (expected.answer, expected.calls)
    assert actual.calls[0].result[0].id == "3"
    assert torch.equal(compute_logprobs(export), compute_logprobs(model(seed=1)))
    with pytest.raises(marl.UserError, match="cannot be overridden"):
        marl.ask(export, QUESTION, f"model={model()}")
    with pytest.raises(marl.UserError, match=r"Set data\.eval"):
        marl.eval(export)


@pytest.mark.parametrize("merge", [False, True])
def test_export_includes_adapters_frozen_models_and_modules(model, project, monkeypatch, merge):
    base_model, frozen_model = (str(shutil.copytree(model(seed=seed), project / f"model{seed}")) for seed in (0, 1))
    module_name = f"chain_{merge}"
    (project / f"{module_name}.py").write_text(
        "async def run_chain(task, team):\n"
        "    return ''.join([(await team.agent(role).ask(task.question)).text for role in 'abc'])\n"
    )
    pools = {"a": "shared", "b": "shared", "c": None}
    settings = {
        "model": base_model,
        "dtype": "float32",
        "workflow": f"{module_name}:run_chain",
        "roles": {role: {"max_tokens": 4, "max_context": 64, "pool": pool} for role, pool in pools.items()},
        "policies": {"a": {"lora": 2}, "b": {"lora": 4}, "c": {"model": frozen_model, "frozen": True}},
        "cluster": {"gpus": 0},
    }
    run = save_checkpoint(project / "run", settings, 1, None)
    with monkeypatch.context() as patch:
        patch.chdir(project)
        patch.syspath_prepend(project)
        expected = marl.ask(run, QUESTION)
        export = export_and_relocate(run, project, merge=merge)
    del sys.modules[module_name]
    assert marl.ask(export, QUESTION).answer == expected.answer
    assert len({turn.text for turn in expected.turns}) == 3
    assert len(list(export.glob("marl.d/models/*"))) == (1 if merge else 2)


def test_dense_search_reuses_exported_embeddings_and_writes_no_files(model, project, encoder):  # noqa: F811
    settings = create_project(model(), project)
    (project / "passages.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    settings["search"] |= {"kind": "hybrid", "encoder": str(shutil.copytree(encoder, project / "encoder"))}
    export = export_and_relocate(save_checkpoint(project / "run", settings, 1, model()), project)
    exported_paths = set(export.rglob("*"))
    with open_inference_plan(*load_trained_config(export, ()), ([], []), quiet=True) as plan:
        assert search_blocking(plan.config.search, plan.index_directory, TEXTS[1], 1)[0].text == TEXTS[1]
    new_paths = set(export.rglob("*")) - exported_paths
    assert {path for path in new_paths if "__pycache__" not in path.parts} == set()


def test_missing_corpus_is_reported_and_weights_only_export_succeeds(model, project):
    run = save_checkpoint(project / "run", create_project(model(), project), 1, model())
    (project / "passages.jsonl").unlink()
    with pytest.raises(marl.UserError, match=r"passages.jsonl: no such file.*--weights-only"):
        marl.export(run, project / "out")
    assert not list(project.glob("*out*"))
    file_names = {path.name for path in marl.export(run, project / "out", weights_only=True).iterdir()}
    assert "model.safetensors" in file_names
    assert not file_names & {"marl.yaml", "marl.d"}


@pytest.mark.parametrize(
    ("manifest", "message"),
    [("[", "not an export"), (yaml.safe_dump({"format": 2, "step": 1, "settings": {"model": "."}}), "Upgrade marl")],
)
def test_invalid_or_newer_manifest_is_rejected(tmp_path, manifest, message):
    (tmp_path / "marl.yaml").write_text(manifest)
    with pytest.raises(marl.UserError, match=message):
        marl.ask(tmp_path, QUESTION)
