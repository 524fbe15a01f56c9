"""The settings of `marl sft`, which takes the config of an RL run and uses only a part of it."""

import math
from collections.abc import Iterable

from marl.config import Config, Overrides, Source, load_config
from marl.config.training import TrainConfig
from marl.errors import UserError

DEFAULT_EPOCHS = 3
DEFAULT_LEARNING_RATE = 2e-5
"""Both are TRL's defaults. They apply if the config sets no `train.steps` or `train.lr`."""
LOSS = "learners.losses.cross_entropy:compute_loss"
ADAM_SETTINGS = {"adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"}
OPTIMIZER_SETTINGS = {"lr", "schedule", "warmup", "max_grad_norm", *ADAM_SETTINGS}
BATCH_SETTINGS = {"steps", "questions", "episodes"}
"""With `OPTIMIZER_SETTINGS`, the settings under `train` that apply."""
RL_SECTIONS = ("credit", "ppo", "critic", "distill")


def load_supervised_config(source: Source, overrides: Iterable[Overrides]) -> Config:
    """Return the config of a supervised run, whose conversations are in `data.conversations`.

    An override of `data.train` sets them, and leaves the questions of `source` in place for evaluation and for a later
    RL run. If nothing else sets them, they are the `data.train` of `source`.
    """
    overrides = list(map(_translate_override, overrides))
    # Until the conversations are set, the config would be validated for RL, so this omits the algorithm's settings.
    data = load_config(source, [*overrides, {"credit": {}, "train": {}}]).data
    if not data.conversations:
        if not data.train:
            raise UserError("Set data.train to a file of conversations, with a `messages` column.")
        overrides.append({"data.conversations": data.train, "data.train": None})
    config = load_config(source, overrides)
    if "lr" not in config.train.model_fields_set:
        config.train.lr = DEFAULT_LEARNING_RATE
    return config


def count_steps(train: TrainConfig, group_count: int, epochs: float | None) -> int:
    """Return the number of steps for `epochs` passes over `group_count` groups, or else `train.steps` if it is set."""
    if epochs is None and "steps" in train.model_fields_set:
        return train.steps
    return math.ceil((epochs or DEFAULT_EPOCHS) * group_count / train.questions)


def build_learner_config(train: TrainConfig) -> TrainConfig:
    """Return the learner's settings: the optimizer of `train`, with one step of cross-entropy for each batch."""
    return TrainConfig(loss=LOSS, **train.model_dump(include=OPTIMIZER_SETTINGS))


def _translate_override(override: Overrides) -> Overrides:
    if not isinstance(override, str):
        return {_translate_key(key): value for key, value in override.items()}
    key, separator, value = override.partition("=")
    return _translate_key(key) + separator + value


def _translate_key(key: str) -> str:
    """Return `key` with `data.train` renamed. Raise UserError if it names a setting that only RL uses."""
    section, name, *subkeys = f"{key}.".split(".")
    if (section, name) == ("train", "epochs"):
        raise UserError("train.epochs counts PPO's passes over one batch. For passes over the data, use --epochs.")
    rl_train_names = TrainConfig.model_fields.keys() - OPTIMIZER_SETTINGS - BATCH_SETTINGS
    is_rl_setting = section in RL_SECTIONS or (section == "train" and name in rl_train_names)
    if is_rl_setting or (section, name) in (("data", "weights"), ("data", "holdout")):
        raise UserError(f"{key} has no effect on supervised training. Remove it.")
    if (section, name) == ("data", "train"):
        return ".".join(["data", "conversations", *subkeys[:-1]])
    return key
