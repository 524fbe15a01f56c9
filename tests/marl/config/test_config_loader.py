"""Loading a config from recipes, files, mappings and overrides."""

import pytest

from marl import UserError
from marl.config import list_recipes, load_config
from marl.rollout.factory import load_workflow


@pytest.mark.parametrize("recipe", list_recipes())
def test_every_recipe_loads(recipe):
    assert callable(load_workflow(load_config(recipe)))


def test_overrides_are_parsed_by_setting_type():
    overrides = ["run.dir=007", "train.lr=1e-5", "data.eval_limit=null", "chat.plain=false", "engine.args.x=1e-3"]
    config = load_config("quickstart", [*overrides, "options.prefill=[A, B]", {"seed": 3}])
    assert (config.run.dir, config.train.lr, config.data.eval_limit, config.chat.plain) == ("007", 1e-5, None, False)
    assert (config.engine.args, config.options["prefill"], config.seed) == ({"x": 0.001}, ["A", "B"], 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=1", "Unknown setting train.stpes. Did you mean train.steps"),
        ("trian.steps=1", "Unknown setting trian.steps. Did you mean train.steps"),
        ("lr=1", "Did you mean train.lr"),
        ("roles.system1.max_token=1", "Did you mean roles.system1.max_tokens"),
        ("roles.sytem1.max_tokens=1", "roles.sytem1 is not a role"),
        ("roles.system1.top_p=0.9", "Unknown setting roles.system1.top_p"),
        ("options.max_turn=1", "Did you mean options.max_turns"),
        ("options.max_turns=0", "options.max_turns"),
        ("pools.other.replicas=2", "no role uses pools.other"),
        ("train.steps=many", "'many' for train.steps"),
        ("train.lr=nan", "train.lr"),
        ("roles.system1.max_tokens=9999", "less than max_context"),
        ("model.name=x", "model is a value"),
        ("steps", "key=value"),
        ("workflow=missing.py:team", "no file"),
        ("workflow=marz", "mars, single"),
    ],
)
def test_invalid_override_raises_descriptive_error(override, message):
    with pytest.raises(UserError, match=message):
        load_workflow(load_config("quickstart", [override]))


def test_file_inherits_from_base(tmp_path):
    (tmp_path / "custom.yaml").write_bytes("\ufeffbase: quickstart\r\ntrain: {steps: 3}\r\n".encode())
    config = load_config(tmp_path / "custom.yaml")
    assert (config.train.steps, config.train.lr) == (3, load_config("quickstart").train.lr)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not valid YAML"),
        ("", "must contain a mapping"),
        ("base: {}", "cycle"),
        ("a: &a [*a]", "not valid YAML"),
        ("train: {lr: 1}\nmodel: m\ntrain: {steps: 2}", "line 3 has the duplicate key `train`"),
    ],
)
def test_invalid_file_raises_descriptive_error(tmp_path, text, message):
    path = tmp_path / "custom.yaml"
    path.write_text(text.replace("{}", str(path)))
    with pytest.raises(UserError, match=message):
        load_config(path)


def test_override_modifies_neither_yaml_aliases_nor_the_callers_mapping(tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text("model: m\nroles: {system1: &same {max_tokens: 8}, system2: *same}")
    assert [role.max_tokens for role in load_config(path, ["roles.system1.max_tokens=9"]).roles.values()] == [9, 8]
    options = {"max_bins": 2}
    load_config(path, [{"options": options}, "options.max_bins=3"])
    assert options == {"max_bins": 2}


def test_mapping_accepts_path_objects_and_dotted_keys(tmp_path):
    config = load_config({"base": "quickstart", "model": tmp_path, "train.steps": 3, "data": {"eval": {"a": tmp_path}}})
    assert (config.model, config.data.eval) == (str(tmp_path), {"a": str(tmp_path)})
    assert (config.train.steps, config.train.lr) == (3, load_config("quickstart").train.lr)


def test_relative_paths_resolve_against_the_config_file(tmp_path, monkeypatch):
    directory = tmp_path / "team [1]"
    directory.mkdir()
    for name in ("team.py", "a.csv", "part-0.jsonl", "quickstart", "prompt"):
        (directory / name).touch()
    (directory / "common.yaml").write_text("base: quickstart\nsearch.corpus: part-*.jsonl")
    lines = [
        "base: common.yaml",
        "workflow: team.py:team",
        "reward: {team.py:score: 1}",
        "data: {train: [a.csv, b.csv]}",
        "roles: {a: {system: prompt}}",
    ]
    (directory / "custom.yaml").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    config = load_config("team [1]/custom.yaml", ["data.eval=a.csv"])
    assert (config.workflow, config.reward) == ("team [1]/team.py:team", {"team [1]/team.py:score": 1})
    assert (config.data.train, config.data.eval) == ({"a": "team [1]/a.csv", "b": "b.csv"}, "a.csv")
    assert (config.search.corpus, config.roles["a"].system) == ("team [1]/part-*.jsonl", "prompt")


def test_misspelled_role_is_rejected_instead_of_added():
    team = {"model": "m", "workflow": "a:b", "roles": {"clerk": {}}}
    with pytest.raises(UserError, match=r"no role clerck\. Did you mean clerk"):
        load_config(team, ["roles.clerck.max_tokens=3"])
    config = load_config(team, ["roles.clerk2={}", "roles.clerk2.max_tokens=3", "roles.judge.max_tokens=4"])
    assert list(config.roles) == ["clerk", "clerk2", "judge"]


def test_unparsable_value_is_not_echoed():
    with pytest.raises(UserError, match="hf_token is not valid") as error:
        load_config("quickstart", ["engine.args.hf_token=@hunter2"])
    assert "hunter2" not in str(error.value)


def test_baseline_defaults_to_samples_only_for_mars():
    assert load_config("quickstart").credit.baseline == "samples"
    assert load_config({"model": "m", "workflow": "a:b", "roles": {"a": {}}}).credit.baseline == "episodes"
