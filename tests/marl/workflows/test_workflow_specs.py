"""What the core derives from a workflow's declaration."""

import pytest

from marl import UserError
from marl.config import load_config
from marl.config.validation import validate_training_config
from marl.plugins.workflows import WorkflowSpec, declare_workflow
from marl.runs.fingerprint import compute_run_fingerprint


@declare_workflow(WorkflowSpec(get_active_roles=lambda options: ["solver"]))
async def ask_solver(task, team):
    return (await team.agent("solver").ask(task.question)).text


@pytest.mark.parametrize(
    ("workflow", "expected_roles", "expected_baseline"),
    [("mars", ["system1", "system2"], "samples"), ("single", ["system2"], "episodes")],
)
def test_built_in_workflow_supplies_its_roles_and_baseline(workflow, expected_roles, expected_baseline):
    config = load_config({"model": "m", "workflow": workflow, "roles": {"system1": {}}})
    assert list(config.roles) == expected_roles
    assert config.credit.baseline == expected_baseline


def test_active_roles_of_a_custom_workflow_are_validated():
    config = load_config({"model": "m", "workflow": f"{__name__}:ask_solver", "roles": {"solver": {}, "idle": {}}})
    with pytest.raises(UserError, match=r"roles\.idle is not used"):
        validate_training_config(config)


def test_loading_and_fingerprinting_a_config_does_not_import_a_custom_workflow(tmp_path):
    (tmp_path / "team.py").write_text("raise RuntimeError('imported')")
    config = load_config({"model": "m", "workflow": f"{tmp_path}/team.py:run", "roles": {"a": {}}})
    assert compute_run_fingerprint(config, {})["workflow"] == "team.py:run"


def test_run_fingerprint_records_the_order_of_an_ordered_option():
    options = {"graph": {"b": [], "a": []}}
    config = load_config({"model": "m", "workflow": "graph", "roles": {"a": {}, "b": {}}, "options": options})
    assert compute_run_fingerprint(config, {})["order of options.graph"] == ["b", "a"]
