"""Detects a run that keeps stepping without learning, and diagnoses the cause."""

from collections import Counter
from collections.abc import Sequence

from marl.errors import UserError
from marl.records import Group, Metrics
from marl.reporting.console import logger

MAX_OUTAGE_STEPS = 3
MAX_NON_FINITE_STEPS = 5
IDLE_WARNING_STEPS = 5
IGNORED_SAMPLING_WARNING = (
    "A client of team.get_endpoint sets temperature, top_p or another sampling parameter, which has no effect. "
    "Training samples from the full distribution at roles.*.temperature."
)


class TrainingMonitor:
    """Counts consecutive steps with failed episodes, non-finite gradients, or no learning signal."""

    def __init__(self, needs_group_variance: bool) -> None:
        """`needs_group_variance` is the algorithm's requirement of that name."""
        self._needs_group_variance = needs_group_variance
        self._streak_lengths: Counter[str] = Counter()
        self._has_reported_sampling = False

    def check_episodes(self, groups: Sequence[Group]) -> None:
        """Raise UserError if more than half of the episodes have failed in `MAX_OUTAGE_STEPS` consecutive steps."""
        errors = [episode.error for group in groups for episode in group.episodes if episode.error]
        episode_count = sum(len(group.episodes) for group in groups)
        if self._update_streak("outage", 2 * len(errors) > episode_count) >= MAX_OUTAGE_STEPS:
            raise UserError(
                f"Most episodes failed for {MAX_OUTAGE_STEPS} steps in a row, so training stopped. "
                f"Fix the cause and resume the run. Last error: {errors[-1]}"
            )

    def check_step(self, metrics: Metrics) -> str | None:
        """Return a warning after `IDLE_WARNING_STEPS` consecutive steps without a learning signal.

        Raise UserError if the gradient was not finite in `MAX_NON_FINITE_STEPS` consecutive steps.
        """
        if self._update_streak("non_finite", metrics["skipped"] > 0) >= MAX_NON_FINITE_STEPS:
            raise UserError(
                f"The gradient was not finite for {MAX_NON_FINITE_STEPS} steps in a row. Lower train.lr: resume with "
                "`marl train RUN train.lr=LR`, or start from before the divergence with "
                "`marl train RUN/checkpoints/step-N run.dir=NEW train.lr=LR`."
            )
        if metrics.get("counts/ignored_sampling") and not self._has_reported_sampling:
            self._has_reported_sampling = True
            logger.warning(IGNORED_SAMPLING_WARNING)
        lacks_variance = self._needs_group_variance and metrics["flat_groups"] == 1
        is_idle = lacks_variance or not metrics["tokens/learned"]
        if self._update_streak("idle", is_idle) != IDLE_WARNING_STEPS:
            return None
        return f"No learning signal for {IDLE_WARNING_STEPS} steps: {_diagnose_idle_step(metrics)}"

    def _update_streak(self, name: str, condition_holds: bool) -> int:
        """Extend or reset the streak `name`, and return its length."""
        self._streak_lengths[name] = self._streak_lengths[name] + 1 if condition_holds else 0
        return self._streak_lengths[name]


def _diagnose_idle_step(metrics: Metrics) -> str:
    """Return the most likely reason why a step had no learning signal, and a hint."""
    if metrics["flat_groups"] < 1:
        return "rewards differ, but not between trainable turns. Turns sampled at temperature 0 are not trainable."
    if metrics["reward"] and metrics["reward"] > 0.5:
        hint = "The tasks are solved: stop training, or use harder tasks."
    elif any(value > 0.5 for name, value in metrics.items() if name.endswith(("/truncated", "/capped"))):
        hint = "Most episodes reach a limit: increase roles.*.max_tokens, roles.*.max_context or options.max_turns."
    else:
        hint = "Inspect the episodes in episodes/, then try easier tasks, a larger model or train.max_replacements."
    return f"all episodes of each group have the same reward. {hint}"
