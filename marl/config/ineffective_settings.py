"""Finds the settings that differ from their defaults, but have no effect on training."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from marl.config.schema import Config
from marl.config.settings import find_setting
from marl.errors import UserError
from marl.plugins.algorithms import ALGORITHMS
from marl.plugins.losses import LOSSES


@dataclass(frozen=True)
class _Rule:
    """Settings that have no effect in a config."""

    keys: list[str]
    reason: str
    """A phrase that follows "has no effect"."""
    is_error: bool = True


def check_ineffective_settings(config: Config, is_resuming: bool) -> list[str]:
    """Raise UserError for a setting that the objective never reads, and return a note on each that has no effect here.

    A run that has started must be able to resume, so with `is_resuming` every such setting gets a note.
    """
    if config.is_supervised:  # It takes the config of an RL run, and `load_supervised_config` checks its overrides.
        return []
    notes = []
    for rule in _iter_rules(config):
        defaults = {key: _get_default(config, key) for key in rule.keys if _is_changed(config, key)}
        if not defaults:
            continue
        message = f"{', '.join(defaults)} {'has' if len(defaults) == 1 else 'have'} no effect {rule.reason}"
        if rule.is_error and not is_resuming:
            overrides = " ".join(f"{key}={json.dumps(value).strip('"')}" for key, value in defaults.items())
            raise UserError(f"{message}. Remove {'it' if len(defaults) == 1 else 'them'}, or set {overrides}.")
        notes.append(message)
    return notes


def _iter_rules(config: Config) -> Iterator[_Rule]:
    """Yield the rules that apply to `config`."""
    train = config.train
    method = f"credit.method={config.credit.method}"
    requirements = config.algorithm_requirements
    if not requirements.needs_critic:
        keys = [f"{name}.{key}" for name in ("ppo", "critic") for key in type(getattr(config, name)).model_fields]
        yield _Rule(keys, f"under {method}, which has no critic")
    else:
        yield _Rule(["credit.baseline", "credit.balance", "credit.average"], f"under {method}, which uses a critic")
        if config.ppo.level == "action":
            yield _Rule(["ppo.token_gamma", "ppo.token_lam"], "with ppo.level=action")
        else:
            yield _Rule(["ppo.normalise"], "with ppo.level=token")
        if config.ppo.level == "action" and train.loss == "gspo":
            yield _Rule(["train.loss"], "with ppo.level=action, which already has one ratio for each reply")
    if config.credit.method not in ALGORITHMS:
        yield _Rule(["credit.baseline"], "with your own advantage function")
    if requirements.needs_teacher:
        keys = ["credit.baseline", *(f"roles.{role}.overlong_buffer" for role in config.roles)]
        yield _Rule(keys, f"under {method}, which uses no reward")
    if train.importance != "mask":
        yield _Rule(["train.importance_floor"], "without train.importance=mask")
    if not any(role.overlong_buffer for role in config.roles.values()):
        yield _Rule(["credit.overlong_penalty"], "without roles.NAME.overlong_buffer")
    if not config.checkpoint.keep_best:
        yield _Rule(["checkpoint.best_mode"], "without checkpoint.keep_best")
    untrained_roles = [role for role in config.roles if role not in config.trained_roles]
    yield _Rule([f"roles.{role}.overlong_buffer" for role in untrained_roles], "on a role that is not trained")

    frozen_policies = [name for name, policy in config.policies.items() if not policy.is_trainable]
    yield _Rule([f"policies.{name}.lr" for name in frozen_policies], "on a policy that is not trained", is_error=False)
    if all(config.get_policy(role).lr is not None for role in config.trained_roles):
        yield _Rule(["train.lr"], "because every trained policy has its own lr", is_error=False)
    if train.minibatches * train.epochs == 1:
        keys = ["train.kl_gate", "critic.clip"]
        if train.loss in LOSSES:
            keys = ["train.clip_low", "train.clip_high", *keys]
        reason = "with one minibatch and one epoch, where the probability ratio is always 1. Raise train.minibatches"
        yield _Rule(keys, reason, is_error=False)
        if train.loss in LOSSES:  # It may still select the default of `credit.average`.
            yield _Rule(["train.loss"], f"on a token's gradient {reason}", is_error=False)


def _is_changed(config: Config, key: str) -> bool:
    """Return whether the setting `key` differs from its default. A stored config lists the defaults too."""
    value: Any = config
    for name in key.split("."):
        value = value[name] if isinstance(value, dict) else getattr(value, name)
    is_former_default = (key, value) == ("credit.balance", "weighted")
    return value != _get_default(config, key) and not is_former_default


def _get_default(config: Config, key: str) -> Any:
    setting = find_setting(key)
    assert setting
    return config.get_derived_defaults().get(key, setting.field.default)
