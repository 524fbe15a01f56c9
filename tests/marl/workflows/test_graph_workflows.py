"""The workflows whose teams are declared in settings: `graph` and `routed`."""

import functools

import pytest

from marl import Task, UserError
from marl.config import list_recipes, load_config
from marl.config.validation import validate_training_config
from marl.rollout.factory import validate_team
from marl.rollout.runner import RolloutRequest
from marl.workflows.graph import graph
from marl.workflows.routed import parse_route, routed
from tests.scripted import END, ScriptedEngine, run_workflow

ROLE_GRAPH = {"left": [], "right": [], "middle": ["left"], "last": ["right", "middle"]}
TASK = Task("t", "Who?", ("Tam Dor",))


def create_engine(chat, *texts):
    """Return an engine that replies with `texts` in order, each followed by the end token."""
    return ScriptedEngine(chat, *(text + END for text in texts))


def test_role_reads_exactly_its_dependencies_and_independent_roles_run_concurrently(chat):
    root_engine = create_engine(chat, "L1", "R1")
    engines = {
        "left": root_engine,
        "right": root_engine,
        "middle": create_engine(chat, "M1"),
        "last": create_engine(chat, "Tam Dor"),
    }
    (episode,) = run_workflow(functools.partial(graph, graph=ROLE_GRAPH), engines).episodes
    assert episode.reward == 1
    assert root_engine.max_running_count == 2
    assert [turn.message.splitlines()[1:] for turn in episode.turns] == [
        [],
        [],
        ["Left: L1"],
        ["Right: R1", "Middle: M1"],
    ]
    assert {turn.role: [episode.turns[index].role for index in turn.after] for turn in episode.turns} == ROLE_GRAPH


@pytest.mark.parametrize(
    ("allow_checks", "horizon", "expected_attempts", "expected_reward"),
    [(True, 5, 3, 1), (True, 2, 2, 2 / 3), (False, 5, 1, 0)],
)
def test_team_retries_with_feedback_only_if_checks_are_allowed(
    chat, allow_checks, horizon, expected_attempts, expected_reward
):
    engines = {"plan": create_engine(chat, "Think"), "solve": create_engine(chat, "Bo", "Tam", "Tam Dor")}
    workflow = functools.partial(graph, graph={"plan": [], "solve": ["plan"]}, horizon=horizon)
    request = RolloutRequest(0, TASK, 1, 0, allow_checks=allow_checks)
    (episode,) = run_workflow(workflow, engines, request=request).episodes
    assert len(episode.turns) == 2 * expected_attempts
    assert episode.reward == pytest.approx(expected_reward)
    assert not any("Tam Dor" in turn.message for turn in episode.turns)
    if expected_attempts == 3:
        assert episode.turns[4].after == (1, 3)
        assert "Solve: Bo\nThat is wrong. Try again.\nSolve: Tam\nThat is only 67% right." in episode.turns[4].message


def test_orchestrator_is_trainable_and_its_routes_are_recorded_as_dependencies(chat):
    engines = {
        "orchestrator": create_engine(chat, "Ask the Planner.", "hm", "solver", "Done"),
        "planner": create_engine(chat, "P"),
        "solver": create_engine(chat, "Tam Dor"),
    }
    (episode,) = run_workflow(functools.partial(routed, specialists=["solver", "planner"]), engines).episodes
    assert [(turn.role, turn.after) for turn in episode.turns] == [
        ("orchestrator", ()),
        ("planner", (0,)),
        ("orchestrator", (0, 1)),
        ("orchestrator", (1, 2)),
        ("solver", (1, 3)),
        ("orchestrator", (3, 4)),
    ]
    assert episode.reward == 1
    assert episode.counts == {"bad_routes": 1}
    assert all(turn.trainable for turn in episode.turns)


def test_orchestrator_is_stopped_at_max_calls(chat):
    engines = {"orchestrator": create_engine(chat, "solver"), "solver": create_engine(chat, "A")}
    (episode,) = run_workflow(functools.partial(routed, specialists=["solver"]), engines).episodes
    assert (len(episode.turns), episode.counts, episode.answer) == (20, {"capped": 1}, "A")


def test_route_is_a_complete_word():
    texts = ["The re-solver", "resolver", "SOLVER, then done"]
    assert [parse_route(text, ["solver", "re-solver"]) for text in texts] == ["re-solver", None, "solver"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("options.graph={a: [b], b: [a]}", "cycle: a -> b -> a"),
        ("options.graph={a: [a]}", "cycle"),
        ("options.graph={a: [], c: [a]}", "c is not a role"),
        ("options.graph={a: [b]}", "depends on b, which is not in the graph"),
        ("options.prefill.c=x", "c is not a role"),
        ("workflow=routed;options={specialists: [a]}", "orchestrator is not a role"),
        ("roles.a.policy=c", "not under `policies`"),
        ("policies.c.lora=4", "no role uses policies.c"),
        ("policies.a.model=other;roles.a.pool=b", "cannot share the pool b"),
        ("policies.a.lora=4;roles.a.pool=b", "cannot share the pool b"),
        ("seed=0", "roles.b is not used by the workflow"),
        ("roles={a: {}};credit.method=marft;train.max_replacements=1", "only GRPO"),
        ("roles={a: {}};credit.method=marft;critic.warmup=100", "would never be trained"),
        ("roles={a: {}};policies.a.frozen=true", "nothing to train"),
        ("credit.method=marft;roles.a.reward=nope", "nope"),
    ],
)
def test_invalid_team_is_rejected_before_training(overrides, expected_message):
    settings = {"model": "m", "workflow": "graph", "roles": {"a": {}, "b": {}}, "options": {"graph": {"a": []}}}
    with pytest.raises(UserError, match=expected_message):
        config = load_config(settings, overrides.split(";"))
        validate_team(config)
        validate_training_config(config)


@pytest.mark.parametrize("recipe", [name for name in list_recipes() if name.startswith("marft")])
def test_marft_recipe_has_one_adapter_per_role_in_one_pool(recipe):
    config = load_config(recipe)
    validate_team(config)
    validate_training_config(config)
    assert set(config.role_pools.values()) == {"adapters"}
    assert list(config.local_policies) == list(config.roles)
