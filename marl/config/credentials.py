"""Keeps credentials out of settings, which are stored and shown. A setting refers to one as `${env:NAME}`."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from marl.config.paths import FILE_IMPORT_PATTERN
from marl.config.settings import map_strings
from marl.errors import UserError

REFERENCE_PATTERN = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")
REFERENCE_KEY_PATTERN = re.compile(r"(options|engine\.args)(\..*)?|tools\..*\.command", re.DOTALL)
"""The settings whose references are expanded."""
MIN_CREDENTIAL_LENGTH = 12
"""A shorter value of an environment variable could occur in unrelated text."""

_REFERENCE_MARK = "\0"
"""Replaces a reference during detection, so that the next argument of a command is not taken for a flag's value."""
_PLACEHOLDER_PATTERN = re.compile(
    r"|empty|none|null|unused|dummy|not?[-_ ](needed|required|key)|ollama|true|false|yes|no|bearer|basic|token",
    re.IGNORECASE,
)
_PROVIDERS = "openai|anthropic|azure|aws|google|gemini|serper|serpapi|tavily|brave|wandb|hf|github|openrouter|deepseek"
_CREDENTIAL_NAME_PATTERN = re.compile(
    rf"(.*_)?(authorization|cookie|passw(or)?d|passphrase|(api|auth|access|bearer|client|private|secret|{_PROVIDERS})"
    r"_?(keys?|token|secret))"
)
_POSSIBLE_CREDENTIAL_NAME_PATTERN = re.compile(r"(.*_)?(key|token|secret|auth|credentials?|pass|pwd|sig)")
"""Names such as `answer_key`, `pad_token` and `secret`, which hold a credential only if the value looks random."""
_RANDOM_SEGMENT = r"(?=[A-Za-z]{0,200}\d)[A-Za-z\d]{12}"
"""Names such as `ground_truth_v2` lack such a segment, because separators divide them into words."""
_RANDOM_TEXT_PATTERN = re.compile(rf"(?=.*[A-Za-z])(?=.{{0,200}}{_RANDOM_SEGMENT})[\w+/=.:-]{{16,}}")
_CREDENTIAL_TEXT_PATTERN = re.compile(
    rf"\b(?:sk-|github_pat_|xox[bp]-|tvly-)(?=[\w-]{{0,200}}{_RANDOM_SEGMENT})[\w-]{{16}}"
    r"|\b(?:hf_|gh[pos]_)[A-Za-z\d]{30}|\b(?:AKIA|AIza)[\w-]{16}"
    r"|\bBearer (?=\S{0,200}\d)[\w+/=.-]{8}|\bBasic (?=\S{0,200}\d)[A-Za-z\d+/=]{16}"
    r"|://[^/\s:@]{0,200}:[^/\s@\0]{1,200}@"
    rf"|https?://(?=[\w-]{{0,200}}{_RANDOM_SEGMENT})[\w-]{{16,200}}:?@"
)
_NAMED_VALUE_PATTERN = re.compile(r"(?<![\w-])(?:--?([\w-]{1,60})[= ]+|([\w-]{1,60})(?:=|: ))(?=[\"']?([^\s&\"']+))")
"""A flag of a command, an assignment, a header or a query parameter, with its value."""

_logger = logging.getLogger("marl")


class StoredText(str):
    """A value that a run or an export already holds. It is not rejected, so that the directory still opens."""


def is_credential(key: str, text: str) -> bool:
    """Return whether `text`, the value of the setting `key`, is or contains a literal credential."""
    text = REFERENCE_PATTERN.sub(_REFERENCE_MARK, text)
    if _is_named_credential(key.rpartition(".")[2], text) or _CREDENTIAL_TEXT_PATTERN.search(text):
        return True
    is_command_or_url = key.endswith(("command", "dsn", "connection_string")) or re.fullmatch(r"\w+://\S+", text)
    return bool(is_command_or_url) and any(
        _is_named_credential(flag or name, value) for flag, name, value in _NAMED_VALUE_PATTERN.findall(text)
    )


def list_environment_credentials() -> list[str]:
    """Return the values of the environment variables that hold a credential. Paths and short values are omitted."""
    values = (value.strip() for name, value in os.environ.items() if is_credential(name, value))
    return [value for value in values if len(value) >= MIN_CREDENTIAL_LENGTH and not value.startswith("/")]


def validate_credentials(settings: Mapping[str, Any]) -> None:
    """Raise UserError for a literal credential, or a reference in a setting that does not expand it."""

    def validate_text(key: str, text: str) -> str:
        takes_reference = REFERENCE_KEY_PATTERN.fullmatch(key)
        if not isinstance(text, StoredText) and is_credential(key, text):
            hint = "Remove it."
            if takes_reference:
                hint = "Put it in an environment variable, and write ${env:NAME} in its place."
            elif key.startswith(("policies.", "tools.")):
                hint = "Put it in an environment variable, and name that variable in `key_env`."
            raise UserError(f"{key} holds a credential, which would be stored with the run. {hint}")
        if not takes_reference and REFERENCE_PATTERN.search(text):
            raise UserError(f"{key} cannot refer to the environment. Only options, engine.args and MCP commands can.")
        return text

    map_strings(settings, validate_text)


def expand_references(value: Any, key: str) -> Any:
    """Return `value`, which is the setting `key`, with each reference replaced by its environment variable."""
    return map_strings(
        value, lambda key, text: REFERENCE_PATTERN.sub(lambda match: get_required_env(match[1], key), text), key
    )


def get_required_env(variable: str, setting: str) -> str:
    """Return the stripped value of an environment variable. Raise `UserError`, naming `setting`, if it is empty."""
    value = os.environ.get(variable, "").strip()
    if not value:
        raise UserError(f"{setting} needs the environment variable {variable}, which is not set.")
    return value


def mark_stored_credentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings`, read from a run or an export, with each literal credential as `StoredText`."""
    return dict(map_strings(settings, lambda key, text: StoredText(text) if is_credential(key, text) else text))


def replace_credentials(settings: Mapping[str, Any], quiet: bool = False) -> dict[str, Any]:
    """Return `settings` with a reference in place of each value that holds a credential, for storing or showing.

    Only settings that come from an earlier release's run can hold one.
    """

    def replace_text(key: str, text: str) -> str:
        if not is_credential(key, text):
            return text
        variable = re.sub(r"\W", "_", key).upper()
        if not quiet:
            _logger.warning("%s holds a credential, so its copy refers to the environment variable %s.", key, variable)
        return f"${{env:{variable}}}"

    return dict(map_strings(settings, replace_text))


def _is_named_credential(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    value = value.replace(_REFERENCE_MARK, "").strip()
    if FILE_IMPORT_PATTERN.fullmatch(value):  # As in `tools.reset_password=tools.py:reset_password`
        return False
    if _CREDENTIAL_NAME_PATTERN.fullmatch(name):
        return not (_PLACEHOLDER_PATTERN.fullmatch(value) or value.startswith("-"))
    return bool(_POSSIBLE_CREDENTIAL_NAME_PATTERN.fullmatch(name) and _RANDOM_TEXT_PATTERN.fullmatch(value))
