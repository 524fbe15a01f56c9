"""Settings for the algorithm, the optimizer, checkpoints and experiment tracking."""

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import Field, field_validator

from marl.config.base import BaseConfig
from marl.config.metadata import Affects, OptimizerSetting, PathKind, Synonym, Trl, Verl
from marl.errors import suggest_name
from marl.plugins.algorithms import ALGORITHMS
from marl.plugins.losses import LOSSES

OBJECTIVE_HINTS = {
    **{name: f"credit.method={name}" for name in ALGORITHMS},
    **{name: f"train.loss={name}" for name in LOSSES},
    "ppo": "credit.method=marft or credit.method=ippo",
    "dapo": "train.clip_high=0.28, train.max_replacements and roles.NAME.overlong_buffer",
}
"""The settings that select an objective, for a user who writes its name under the wrong key."""


def _validate_plugin_name(name: str, built_in_names: Collection[str]) -> str:
    """Return `name`, or raise ValueError if it is neither one of `built_in_names` nor an import path."""
    if name in built_in_names or ":" in name:
        return name
    hint = (
        f" For {name}, set {OBJECTIVE_HINTS[name]}" if name in OBJECTIVE_HINTS else suggest_name(name, built_in_names)
    )
    raise ValueError(f"{name!r} is not one of {', '.join(built_in_names)} or file.py:function.{hint}".rstrip(".?"))


class RunConfig(BaseConfig):
    dir: Annotated[str | None, Affects.NEITHER, Trl("output_dir"), Verl("trainer.default_local_dir")] = None
    """The run directory, which holds checkpoints, metrics and episodes. By default it is under `runs/` and is named by
    a hash of the settings, so that the same command resumes the run."""


class CreditConfig(BaseConfig):
    method: Annotated[
        str,
        Affects.RUN,
        Verl("algorithm.adv_estimator", "selects PPO with `gae`, which is `ippo` with `ppo.level=token` here"),
        Synonym("algorithm"),
    ] = "grpo"
    """The advantage estimator: `grpo`, `dr_grpo` or `rloo`, which compare a group's episodes for each role; `marft`
    (PPO with a centralized critic); `ippo` (independent PPO for each role); `distill` (only `distill.teacher`, without
    the reward); or `file.py:function`, from a group to an advantage for each episode."""
    baseline: Annotated[Literal["samples", "episodes"] | None, Affects.RUN] = None
    """The rewards over which GRPO normalizes a role's advantages: one for each of the role's `samples` in the group
    (the default for `mars`), or one for each of the group's `episodes` (the default otherwise)."""
    balance: Annotated[Literal["weighted", "uniform", "none"] | None, Affects.RUN] = None
    """How GRPO resamples a role's samples in a group to the group size: `weighted` by absolute advantage with an
    importance correction (the default for `mars`), `uniform`, or `none` (the default otherwise)."""
    average: Annotated[
        Literal["token", "sequence", "constant", "pooled"],
        Affects.RUN,
        Trl("loss_type", "is `dapo`, `grpo` or `dr_grpo` for the first three, and also selects other losses"),
        Verl("actor_rollout_ref.actor.loss_agg_mode", "is `token-mean` or `seq-mean-token-mean` for the first two"),
    ] = "token"
    """GRPO's loss aggregation: a mean for each role over `token`s or over `sequence`s (the default for `gspo`); a sum
    divided by a `constant`, the role's sequences times its `max_tokens` (the default for `dr_grpo`); or one `pooled`
    token mean over all roles."""
    overlong_penalty: Annotated[float, Affects.RUN, Verl("reward.reward_kwargs.overlong_buffer_cfg.penalty_factor")] = (
        Field(default=1, gt=0)
    )
    """The penalty for a reply of `max_tokens` tokens, in a role that has an `overlong_buffer`."""

    @field_validator("method")
    @classmethod
    def _validate_method(cls, method: str) -> str:
        return _validate_plugin_name(method, ALGORITHMS)


class PpoConfig(BaseConfig):
    level: Annotated[Literal["action", "token"], Affects.RUN] = "action"
    """The unit of PPO's values, advantages and probability ratios: a whole completion (`action`), or each `token`."""
    normalise: Annotated[Literal["sum", "tokens", "words"], Affects.RUN] = "tokens"
    """The length normalization of an action's log-probability: the plain `sum` over its tokens, or that sum divided by
    its number of `tokens` or `words`."""
    gamma: Annotated[float, Affects.RUN] = Field(default=0.99, ge=0, le=1)
    """The discount factor between consecutive turns."""
    lam: Annotated[float, Affects.RUN, Synonym("gae_lambda")] = Field(default=0.95, ge=0, le=1)
    """The GAE lambda between consecutive turns."""
    token_gamma: Annotated[float, Affects.RUN, Verl("algorithm.gamma", "also applies between turns")] = Field(
        default=1, ge=0, le=1
    )
    """The discount factor between consecutive tokens of one completion."""
    token_lam: Annotated[float, Affects.RUN, Verl("algorithm.lam", "also applies between turns")] = Field(
        default=1, ge=0, le=1
    )
    """The GAE lambda between consecutive tokens of one completion."""
    decay: Annotated[float | None, Affects.RUN] = Field(default=None, gt=0, le=1)
    """Distributes the team reward over the turns: turn i of N, counted from 0, receives reward * decay^(N - 1 - i). By
    default only the last turn receives the reward."""
    kl_reward: Annotated[
        float, Affects.RUN, Verl("algorithm.kl_ctrl.kl_coef", "applies only with `use_kl_in_reward`")
    ] = Field(default=0, ge=0)
    """The coefficient of PPO's KL penalty in the reward: each token is penalized by this times its log-ratio to the
    reference model."""


class CriticConfig(BaseConfig):
    model: Annotated[
        str | None, Affects.RUN, PathKind.MODEL, Verl("critic.model.path", "is trained in full by default")
    ] = None
    """The critic's frozen backbone, on which a value head is trained. By default the top-level `model`."""
    lora: Annotated[int | None, Affects.RUN, Verl("critic.model.lora_rank")] = Field(default=None, ge=1, le=512)
    """The rank of a LoRA adapter on the critic's backbone. By default only the value head is trained."""
    per_role: Annotated[bool, Affects.RUN] = False
    """Whether each role has its own critic. `ippo` always has one critic per role."""
    lr: Annotated[float, Affects.RUN, OptimizerSetting(), Verl("critic.optim.lr"), Synonym("learning_rate")] = Field(
        default=5e-5, ge=0
    )
    """The critic's peak learning rate."""
    warmup: Annotated[int, Affects.RUN, Verl("trainer.critic_warmup")] = Field(default=0, ge=0)
    """The number of initial steps in which only the critic is trained."""
    clip: Annotated[float, Affects.RUN, Verl("critic.cliprange_value")] = Field(default=0.2, gt=0)
    """The clip range of the value loss, around the values predicted at the start of the step."""
    huber: Annotated[float, Affects.RUN] = Field(default=1, gt=0)
    """The Huber delta of the value loss: the error above which the loss is linear."""


class TrainConfig(BaseConfig):
    steps: Annotated[
        int, Affects.NEITHER, Trl("max_steps", "counts optimizer steps"), Verl("trainer.total_training_steps")
    ] = Field(default=100, ge=1)
    """The total number of training steps. Each step samples one batch and trains on it."""
    questions: Annotated[
        int,
        Affects.RUN,
        Trl("generation_batch_size", "counts completions, so it is the batch size times the group size"),
        Verl("data.train_batch_size"),
        Synonym("batch_size"),
    ] = Field(default=32, ge=1, le=65536)
    """The batch size in prompts: the number of questions, and so of groups, in one training step."""
    episodes: Annotated[
        int, Affects.RUN, Trl("num_generations"), Verl("actor_rollout_ref.rollout.n"), Synonym("group_size")
    ] = Field(default=8, ge=1, le=4096)
    """The group size: the number of episodes sampled for each question. GRPO needs at least 2."""
    max_staleness: Annotated[
        int,
        Affects.NEITHER,
        Verl("trainer.v1.sampler.max_off_policy_threshold", "limits the model versions that one trajectory spans"),
    ] = Field(default=1, ge=0, le=64)
    """The maximum off-policy lag: the number of policy versions by which a batch's rollouts may trail the learner. 0 is
    synchronous, on-policy training."""
    max_replacements: Annotated[
        int,
        Affects.RUN,
        Verl("algorithm.filter_groups.enable", "is a boolean"),
        Synonym("filter_groups"),
        Synonym("dynamic_sampling"),
    ] = Field(default=0, ge=0)
    """Dynamic sampling: the maximum number of groups with zero reward variance that one step replaces with new ones."""
    lr: Annotated[
        float, Affects.RUN, OptimizerSetting(), Trl("learning_rate"), Verl("actor_rollout_ref.actor.optim.lr")
    ] = Field(default=1e-6, ge=0)
    """The peak learning rate of AdamW for the policies."""
    schedule: Annotated[
        Literal["constant", "linear", "cosine"],
        Affects.RUN,
        OptimizerSetting(),
        Trl("lr_scheduler_type"),
        Verl("actor_rollout_ref.actor.optim.lr_scheduler_type"),
        Synonym("lr_schedule"),
    ] = "constant"
    """The learning rate schedule after warmup: `constant`, or `linear` or `cosine` decay toward 0 at `train.steps`."""
    warmup: Annotated[
        int,
        Affects.RUN,
        OptimizerSetting(),
        Trl("warmup_steps", "counts optimizer steps, or is a fraction of them"),
        Verl("actor_rollout_ref.actor.optim.lr_warmup_steps"),
        Verl("actor_rollout_ref.actor.optim.lr_warmup_steps_ratio", "is a fraction of all steps"),
        Synonym("warmup_ratio"),
    ] = Field(default=0, ge=0)
    """The number of training steps of linear learning rate warmup."""
    weight_decay: Annotated[
        float, Affects.RUN, OptimizerSetting(), Trl("weight_decay"), Verl("actor_rollout_ref.actor.optim.weight_decay")
    ] = Field(default=0, ge=0)
    """The weight decay of AdamW."""
    adam_beta1: Annotated[
        float,
        Affects.RUN,
        OptimizerSetting(),
        Trl("adam_beta1"),
        Verl("actor_rollout_ref.actor.optim.betas", "is a list of both"),
    ] = Field(default=0.9, ge=0, lt=1)
    """The decay rate of AdamW's running mean of the gradient."""
    adam_beta2: Annotated[float, Affects.RUN, OptimizerSetting(), Trl("adam_beta2")] = Field(default=0.999, ge=0, lt=1)
    """The decay rate of AdamW's running mean of the squared gradient."""
    adam_epsilon: Annotated[float, Affects.RUN, OptimizerSetting(), Trl("adam_epsilon"), Synonym("eps")] = Field(
        default=1e-8, ge=1e-30
    )
    """The term that AdamW adds to the denominator of its update."""
    max_grad_norm: Annotated[
        float,
        Affects.RUN,
        OptimizerSetting(),
        Trl("max_grad_norm"),
        Verl("actor_rollout_ref.actor.optim.clip_grad"),
        Verl("actor_rollout_ref.actor.grad_clip"),
    ] = Field(default=1, gt=0)
    """The maximum gradient norm, for gradient clipping."""
    minibatches: Annotated[
        int,
        Affects.RUN,
        Trl("steps_per_generation", "counts microbatches, so divide it by `gradient_accumulation_steps`"),
        Verl("actor_rollout_ref.actor.ppo_mini_batch_size", "is the size of a minibatch in prompts, not their number"),
    ] = Field(default=1, ge=1)
    """The number of minibatches into which a batch's groups are split. Each minibatch is one optimizer step."""
    epochs: Annotated[int, Affects.RUN, Trl("num_iterations"), Verl("actor_rollout_ref.actor.ppo_epochs")] = Field(
        default=1, ge=1, le=1000
    )
    """The number of PPO epochs: passes over the minibatches of one batch, not over the dataset."""
    take_turns: Annotated[int | None, Affects.RUN] = Field(default=None, ge=1)
    """Alternating updates: train one role at a time, for this many steps each. By default every step trains all
    roles."""
    loss: Annotated[
        str,
        Affects.RUN,
        Trl("importance_sampling_level", "is `sequence` for `gspo`, while `loss_type` selects `cispo`"),
        Verl("actor_rollout_ref.actor.policy_loss.loss_mode", "is `vanilla` for `ppo`"),
    ] = "ppo"
    """The policy loss: `ppo` (the clipped surrogate), `gspo` (one ratio for each sequence), `cispo` (the clipped ratio
    as a constant weight), or `file.py:function`."""
    clip_low: Annotated[
        float,
        Affects.RUN,
        Trl("epsilon", "also sets the upper range by default"),
        Verl("actor_rollout_ref.actor.clip_ratio_low"),
        Synonym("clip_ratio"),
        Synonym("clip_range"),
    ] = Field(default=0.2, gt=0, le=1)
    """The lower PPO clip range: the ratio to the policy at the start of the step is clipped at 1 - `clip_low`. The
    default is 0.0003 for `gspo`, and 1 for `cispo`."""
    clip_high: Annotated[float, Affects.RUN, Trl("epsilon_high"), Verl("actor_rollout_ref.actor.clip_ratio_high")] = (
        Field(default=0.2, gt=0)
    )
    """The upper PPO clip range: the ratio to the policy at the start of the step is clipped at 1 + `clip_high`. The
    default is 0.0004 for `gspo`, and 4 for `cispo`."""
    importance: Annotated[
        Literal["truncate", "mask"],
        Affects.RUN,
        Trl("vllm_importance_sampling_mode", "is `token_truncate` or `token_mask`"),
    ] = "truncate"
    """The importance sampling correction, by each token's ratio of learner to inference engine probability: `truncate`
    the ratio at `importance_cap`, or `mask` the tokens whose ratio is outside [`importance_floor`, `importance_cap`].
    The ratio corrects for off-policy lag and for numerical differences."""
    importance_floor: Annotated[float, Affects.RUN, Trl("vllm_importance_sampling_clip_min")] = Field(
        default=0.5, ge=0, le=1
    )
    """The smallest importance ratio that `train.importance=mask` keeps."""
    importance_cap: Annotated[
        float,
        Affects.RUN,
        Trl("vllm_importance_sampling_clip_max", "masks whole sequences unless the mode is `token_truncate`"),
        Verl("algorithm.rollout_correction.rollout_is_threshold", "applies only with `rollout_is`"),
    ] = Field(default=2, ge=1)
    """The largest importance ratio. The default is 5 with `train.importance=mask`."""
    kl: Annotated[
        float,
        Affects.RUN,
        Trl("beta"),
        Verl("actor_rollout_ref.actor.kl_loss_coef", "applies only with `use_kl_loss`"),
    ] = Field(default=0, ge=0)
    """The coefficient of the KL loss against the reference model, which is the model before training. At 0 this loss
    needs no reference model."""
    kl_gate: Annotated[float | None, Affects.RUN] = Field(default=None, gt=0)
    """KL early stopping: a policy skips an optimizer step once its KL divergence from the policy at the start of the
    training step reaches this value."""
    entropy: Annotated[float, Affects.RUN, Trl("entropy_coef"), Verl("actor_rollout_ref.actor.entropy_coeff")] = Field(
        default=0, ge=0
    )
    """The coefficient of the entropy bonus."""

    @field_validator("loss")
    @classmethod
    def _validate_loss(cls, loss: str) -> str:
        return _validate_plugin_name(loss, LOSSES)


class CheckpointConfig(BaseConfig):
    every: Annotated[int, Affects.NEITHER, Trl("save_steps"), Verl("trainer.save_freq")] = Field(default=50, ge=1)
    """The number of training steps between checkpoints. A checkpoint is also saved before each evaluation, at the last
    step, and on Ctrl-C, SIGTERM or SIGHUP."""
    minutes: Annotated[float, Affects.NEITHER] = Field(default=30, gt=0)
    """The time in minutes since the previous checkpoint after which the next completed step saves a checkpoint."""
    keep: Annotated[int, Affects.NEITHER, Trl("save_total_limit"), Verl("trainer.max_actor_ckpt_to_keep")] = Field(
        default=2, ge=1
    )
    """The number of most recent checkpoints to keep."""
    keep_every: Annotated[int | None, Affects.NEITHER] = Field(default=None, ge=1)
    """Also keep every checkpoint whose step is a multiple of this number."""
    keep_best: Annotated[str | None, Affects.NEITHER, Trl("metric_for_best_model")] = Field(default=None, min_length=1)
    """An evaluation metric, such as `eval/reward`. The checkpoint with its best value is also kept, and
    `checkpoints/best` links to it."""
    best_mode: Annotated[Literal["max", "min"] | None, Affects.NEITHER, Trl("greater_is_better", "is a boolean")] = None
    """Whether the best value of `keep_best` is its `max` or its `min`. By default `min` for a metric whose name ends in
    `loss` or `kl`, and `max` otherwise."""


class TrackingConfig(BaseConfig):
    tensorboard: Annotated[
        bool, Affects.NEITHER, Trl("report_to", "lists the trackers"), Verl("trainer.logger", "lists the trackers")
    ] = False
    """Whether to write TensorBoard event files to `tensorboard/` in the run directory."""
    wandb_project: Annotated[str | None, Affects.NEITHER, Verl("trainer.project_name")] = Field(
        default=None, pattern=r"^[^/\\#?%:]+$", max_length=128
    )
    """The Weights & Biases project to log to. The environment variable `WANDB_ENTITY` sets the entity."""
