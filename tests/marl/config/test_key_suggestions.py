"""The suggestion in the error message for an unknown config key."""

import re

import pytest

from marl import UserError
from marl.config import load_config
from marl.config.settings import iter_settings
from marl.config.suggestions import suggest_setting
from marl.errors import suggest_name


def parse_suggestion(message):
    match = re.search(r"Did you mean (\S+)\?", message)
    return match[1] if match else None


def get_suggestion(key):
    """Return the key that is suggested for the override `key=1`, which must be rejected, or None."""
    with pytest.raises(UserError, match=f"Unknown setting {re.escape(key)}") as error:
        load_config("quickstart", [f"{key}=1"])
    return parse_suggestion(str(error.value))


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.learning_rate", "train.lr"),
        ("learning_rate", "train.lr"),
        ("critic.learning_rate", "critic.lr"),
        ("policies.default.learning_rate", "policies.default.lr"),
        ("group_size", "train.episodes"),
        ("train.batch_size", "train.questions"),
        ("num_generations", "train.episodes"),
        ("beta", "train.kl"),
        ("max_completion_length", "roles.NAME.max_tokens"),
        ("chat_template_kwargs.enable_thinking", "chat.options"),
        ("actor_rollout_ref.actor.optim.lr", "train.lr"),
        ("+actor_rollout_ref.rollout.n", "train.episodes"),
        ("actor.optim.lr", "train.lr"),
        ("critic.optim.lr", "critic.lr"),
        ("rollout.n", "train.episodes"),
        ("train.kl_loss_coef", "train.kl"),
        ("model.lora_rank", "policies.NAME.lora"),
    ],
)
def test_external_name_is_rejected_with_a_suggestion(key, expected):
    assert get_suggestion(key) == expected


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.stpes", "train.steps"),
        ("trian.steps", "train.steps"),
        ("trian", "train"),
        ("train_steps", "train.steps"),
        ("modle", "model"),
        ("ppo.normalize", "ppo.normalise"),
        ("polices.default.lora", "policies.default.lora"),
        ("tool.web", "tools"),
        ("option.max_turns", "options"),
        ("engine.arg.seed", "engine.args"),
        ("num_generation", "train.episodes"),
        ("lr", "train.lr"),
        ("train.seed", "seed"),
        ("train.max_tokens", "roles.NAME.max_tokens"),
        ("rollout.max_staleness", "train.max_staleness"),
    ],
)
def test_misspelled_or_misplaced_key_gets_a_suggestion(key, expected):
    assert get_suggestion(key) == expected


@pytest.mark.parametrize(
    "key",
    [
        "foo",
        "label_smoothing_factor",
        "train.momentum",
        "train.dropout",
        "data.path",
        "data.shuffle",
        "trainer.total_epochs",
        "actor_rollout_ref.ref.fsdp_config.dtype",
    ],
)
def test_unrelated_key_gets_no_suggestion(key):
    assert get_suggestion(key) is None


@pytest.mark.parametrize("name", ["top_p", "top_k"])
def test_truncated_sampling_in_training_suggests_the_evaluation_setting(name):
    assert get_suggestion(f"roles.system1.{name}") == f"eval.{name}"


def test_every_library_name_suggests_its_setting():
    for setting in iter_settings():
        for external in setting.external_names:
            if external.library:
                assert parse_suggestion(suggest_setting(external.name)) == setting.key.replace("*", "NAME")


def test_suggestion_states_a_difference_in_meaning():
    assert "train.minibatches? In verl, " in suggest_setting("actor.ppo_mini_batch_size")


def test_shared_prefix_does_not_make_names_similar():
    candidates = ["options.max_turns", "options.prefill"]
    assert parse_suggestion(suggest_name("options.max_turn", candidates)) == "options.max_turns"
    assert suggest_name("options.color", candidates) == ""
