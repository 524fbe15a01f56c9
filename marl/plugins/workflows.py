"""How a workflow declares its roles and defaults, and how the core looks up a workflow without importing one.

The built-in workflows are plugins too. `marl.workflows.registry` maps their names to import paths, and they are
imported on demand, in the same way as a user's workflow.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from marl.plugins.loader import import_object

WORKFLOW_REGISTRY_PATH = "marl.workflows.registry:WORKFLOWS"
REFINEMENT_WRAPPER_PATH = "marl.workflows.registry:REFINEMENT_WRAPPER"
_SPEC_ATTRIBUTE = "__marl_workflow_spec__"

WorkflowOptions = Mapping[str, Any]
"""The value of the setting `options`: a workflow's keyword arguments, without its defaults."""


@dataclass(frozen=True)
class WorkflowSpec:
    """What a workflow declares about itself. The defaults describe a workflow that declares nothing.

    Loading or fingerprinting a config must not execute a user's code. So `roles`, `ignored_roles`, the `credit_*`
    defaults and `ordered_options` take effect only for a workflow that the config names by its key in the registry.
    """

    roles: tuple[str, ...] = ()
    """The workflow's fixed roles, which a config need not list. If empty, the setting `roles` defines them."""
    ignored_roles: tuple[str, ...] = ()
    """Roles that are dropped from a config instead of being rejected, so that workflows can share a config."""
    credit_baseline: Literal["episodes", "samples"] = "episodes"
    """The default of `credit.baseline`."""
    credit_balance: Literal["weighted", "none"] = "none"
    """The default of `credit.balance`."""
    ordered_options: tuple[str, ...] = ()
    """The mapping-valued options whose key order affects training, and so belongs in a run's fingerprint."""
    requires_tools: bool = False
    """Whether a config without tools is rejected."""
    get_active_roles: Callable[[WorkflowOptions], list[str]] | None = None
    """Returns the roles that take turns under the given options. If None, every configured role may."""
    estimate_calls_per_turn: Callable[[WorkflowOptions], Mapping[str, float]] | None = None
    """Returns the mean model calls per workflow turn by role, to size engine pools. An omitted role makes 1."""
    list_rows: Callable[[WorkflowOptions], list[dict[str, Any]]] | None = None
    """Returns the rows that stand for `data.train` if it is not set."""
    adds_rewards: bool = False
    """Whether a built-in workflow calls `team.add_reward`, and so needs no gold answers."""


def declare_workflow[F: Callable[..., Any]](spec: WorkflowSpec) -> Callable[[F], F]:
    """Return a decorator that attaches `spec` to a workflow function."""

    def attach_spec(function: F) -> F:
        setattr(function, _SPEC_ATTRIBUTE, spec)
        return function

    return attach_spec


def import_workflow(workflow: str) -> Any:
    """Import and return the function that `workflow` names, by a built-in name or by an import path."""
    return import_object(workflow, "workflow", _get_registry())


def load_workflow_spec(workflow: str) -> WorkflowSpec:
    """Import `workflow`, which may execute a user's module, and return its declaration."""
    return getattr(import_workflow(workflow), _SPEC_ATTRIBUTE, WorkflowSpec())


def get_built_in_spec(workflow: str) -> WorkflowSpec:
    """Return the declaration of a built-in `workflow`. For any other, return the defaults without importing it."""
    return load_workflow_spec(workflow) if workflow in _get_registry() else WorkflowSpec()


def import_refinement_wrapper() -> Any:
    """Import and return the `WorkflowWrapper` class that implements the `refine` settings."""
    return import_object(import_object(REFINEMENT_WRAPPER_PATH, "refine"), "refine")


def _get_registry() -> Mapping[str, str]:
    return import_object(WORKFLOW_REGISTRY_PATH, "workflow")
