"""Reject settings that are valid for inference, but would train nothing or train the wrong thing."""

from marl.config.schema import Config
from marl.errors import UserError, suggest_name
from marl.plugins.workflows import load_workflow_spec


def validate_training_config(config: Config) -> None:
    """Raise UserError if `config` cannot be trained as intended. The workflow's `options` must be validated first."""
    trained_roles = config.trained_roles
    if not trained_roles:
        raise UserError("Every role's policy is frozen or on an endpoint, so there is nothing to train.")
    if config.is_supervised:
        return
    if not any(config.roles[role].temperature for role in trained_roles):
        raise UserError(
            "Every trained role has temperature 0, and greedy turns are not trained. Raise roles.NAME.temperature."
        )
    used_roles = _list_used_roles(config)
    for name, role in config.roles.items():
        if name in trained_roles and name not in used_roles:
            hint = suggest_name(name, used_roles)
            raise UserError(f"roles.{name} is not used by the workflow, but would be trained.{hint}")
        if role.reward and name not in trained_roles:
            raise UserError(f"roles.{name}.reward has no effect, because the role's policy is not trained. Remove it.")
    _validate_teachers(config)
    requirements = config.algorithm_requirements
    if config.train.max_replacements and not requirements.needs_group_variance:
        raise UserError(
            "train.max_replacements replaces groups with zero variance, which only GRPO needs. Set it to 0."
        )
    if requirements.needs_critic and config.critic.warmup >= config.train.steps:
        raise UserError(
            f"critic.warmup is {config.critic.warmup}, so the policies would never be trained. "
            f"Set it below train.steps ({config.train.steps})."
        )


def _validate_teachers(config: Config) -> None:
    """Raise UserError if a teacher has no student, or if `credit.method` would leave a policy without a loss."""
    teachers = config.role_teachers
    for role in teachers.keys() - set(config.trained_roles):
        raise UserError(
            f"distill.teacher.{role} does not name a trained role. The trained roles are "
            f"{', '.join(config.trained_roles)}."
        )
    if not teachers and config.distill.weight != 1:
        raise UserError("distill.weight has no effect without a teacher. Set distill.teacher, or remove it.")
    student_policies = {config.roles[role].policy for role in teachers}
    for role in config.trained_roles:
        if config.algorithm_requirements.needs_teacher and config.roles[role].policy not in student_policies:
            raise UserError(
                f"credit.method={config.credit.method} needs a teacher for the role {role}. "
                "Set distill.teacher to a model, or freeze the role's policy."
            )


def _list_used_roles(config: Config) -> list[str]:
    """Return the roles that the workflow declares as active and `refine.role`, or all roles if it declares none."""
    get_active_roles = load_workflow_spec(config.workflow).get_active_roles
    if get_active_roles is None:
        return list(config.roles)
    roles = get_active_roles(config.options)
    return [*roles, config.refine.role] if config.refine.role else roles
