"""The experiments and their arms."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Experiment:
    """A task and the arms that train on it."""

    name: str
    """The name of its recipe in this directory."""
    arms: dict[str, tuple[str, ...]]
    """Each arm's overrides of the recipe. The others are compared with the first."""
    question_includes_record: bool

    @property
    def recipe(self) -> str:
        return str(Path(__file__).with_name(f"{self.name}.yaml"))


CRITIC_SETTINGS = ("critic.lr=1e-3",)
EXPERIMENTS = (
    Experiment(
        "search",
        {
            "joint": (),
            "frozen System 1": ("policies.system1.frozen=true", "roles.system1.pool=null"),
            "naive credit": ("credit.baseline=episodes", "credit.average=pooled", "credit.balance=none"),
            "single agent": ("workflow=single", 'options={prefill: ["Search:", "Answer:"]}'),
        },
        question_includes_record=False,
    ),
    Experiment(
        "planning",
        {
            "MARFT": ("credit.method=marft", *CRITIC_SETTINGS),
            "IPPO": ("credit.method=ippo", *CRITIC_SETTINGS),
            "GRPO": (),
        },
        question_includes_record=True,
    ),
)
