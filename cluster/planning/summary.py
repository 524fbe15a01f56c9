"""Formats a plan for the terminal."""

from collections.abc import Sequence

from cluster.planning.memory import MemoryEstimate
from cluster.planning.plan import Plan
from marl.config import Config
from marl.config.team import PolicyConfig
from marl.supervised.dataset import SupervisedDataset


def format_plan(plan: Plan, include_memory: bool = False, extra_rows: Sequence[tuple[str, str]] = ()) -> str:
    """Return a table of the plan's policies, data, batch size and placement, and optionally its memory estimates."""
    config = plan.config
    roles_by_policy: dict[str, list[str]] = {}
    for role, role_config in config.roles.items():
        roles_by_policy.setdefault(role_config.policy, []).append(role)
    rows = [
        ("policy", f"{', '.join(roles)}: {_format_policy(config.get_policy(roles[0]))}")
        for roles in roles_by_policy.values()
    ]
    rows += [("teacher", f"{role}: {teacher}") for role, teacher in config.role_teachers.items()]
    rows += _list_supervised_rows(plan, plan.dataset) if plan.dataset else _list_rl_rows(plan)
    rows += [
        ("engine", f"{plan.engine_kind}, {plan.dtype}") if plan.has_rollouts else ("dtype", plan.dtype),
        ("placement", plan.placement.format_summary()),
    ]
    if config.learner.sequence_parallel > 1:
        rows.append(("learner", f"sequence parallel over groups of {config.learner.sequence_parallel} ranks"))
    if include_memory:
        rows += [("memory", line) for line in _format_memory_estimates(plan)]
    return "\n".join(f"{label:<10} {text}" for label, text in [*rows, *extra_rows])


def _list_rl_rows(plan: Plan) -> list[tuple[str, str]]:
    train = plan.config.train
    return [
        ("workflow", f"{plan.config.workflow}, trained by {_format_objective(plan.config)}"),
        ("questions", f"{len(plan.train_tasks):,} to train on, {len(plan.eval_tasks):,} to evaluate on"),
        ("steps", f"{train.steps} of {train.questions} x {train.episodes} episodes, staleness {train.max_staleness}"),
    ]


def _list_supervised_rows(plan: Plan, dataset: SupervisedDataset) -> list[tuple[str, str]]:
    train = plan.config.train
    counts = [f"{count:,} of {role}" for role, count in dataset.count_conversations().items()]
    if dataset.skipped_count:
        counts.append(f"{dataset.skipped_count:,} skipped because their role is not trained")
    evaluation = "none: set data.eval to conversations or to questions"
    if plan.eval_tasks:
        evaluation = f"{len(plan.eval_tasks):,} questions"
    elif dataset.eval_conversations:
        evaluation = f"{len(dataset.eval_conversations):,} conversations"
    epochs = train.steps * train.questions / len(dataset.groups)
    return [
        ("rows", ", ".join(counts)),
        ("evaluation", evaluation),
        ("steps", f"{train.steps} of {train.questions} prompts, {epochs:.2f} epochs, lr {train.lr:g}"),
    ]


def _format_objective(config: Config) -> str:
    loss = config.train.loss
    return config.credit.method if loss == "ppo" else f"{config.credit.method} with the loss {loss}"


def _format_policy(policy: PolicyConfig) -> str:
    description = str(policy.model)
    if policy.lora:
        description += f" with an adapter of rank {policy.lora}"
    elif policy.adapter:
        description += f" with the adapter {policy.adapter}"
    if policy.endpoint:
        description += ", on an endpoint"
    elif policy.frozen:
        description += ", frozen"
    return description


def _format_memory_estimates(plan: Plan) -> list[str]:
    """Return one line for the minimum memory of a learner rank, and one for the engines of each pool."""
    estimate = MemoryEstimate(plan)
    rank = estimate.rank
    on_gpu = plan.placement.gpu_count > 0
    lines = [f"each learner rank: about {_format_bytes(rank.required_bytes)}, and faster with more"]
    if on_gpu:
        lines[0] += f"; it has {_format_bytes(rank.budget_bytes)}, and recomputes {rank.recomputed_layer_count} layers"
    for pool, engine in estimate.engines.items():
        scope = ", on each GPU" if len(plan.placement.engines[pool][0].gpu_indices) > 1 else ""
        capacity = f"; {engine.cached_conversation_count} fit in its {_format_bytes(engine.budget_bytes)}"
        lines.append(
            f"each engine of {pool}{scope}: {_format_bytes(engine.weight_bytes)} of weights, and "
            f"{_format_bytes(engine.conversation_bytes)} of cache for each conversation of "
            f"{engine.max_context:,} tokens{capacity if on_gpu else ''}"
        )
    return lines


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 2**30:.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MiB"
