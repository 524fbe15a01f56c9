"""Compares the settings of a resuming command with those that the run stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marl.config import Config
from marl.config.credentials import REFERENCE_PATTERN, is_credential
from marl.config.settings import find_setting
from marl.runs.fingerprint import UNSTORED_KEY_PATTERN, compute_run_fingerprint, find_differing_keys, flatten_settings


@dataclass(frozen=True)
class SettingChange:
    """A setting of the run fingerprint whose value changes when the run resumes after `step`."""

    step: int
    key: str
    old: Any
    new: Any

    @property
    def is_allowed(self) -> bool:
        setting = find_setting(self.key)
        return setting is not None and setting.is_optimizer_setting

    def __str__(self) -> str:
        return f"{self.key} changes from {self.old} to {self.new} after step {self.step}"


def find_setting_changes(
    stored_config: Config, stored_digests: Mapping[str, str], config: Config, digests: Mapping[str, str], step: int
) -> list[SettingChange]:
    """Return the differences between two run fingerprints, sorted by key."""
    keys = find_differing_keys(
        compute_run_fingerprint(stored_config, stored_digests), compute_run_fingerprint(config, digests)
    )
    # A fingerprint omits default values.
    old_values = dict(flatten_settings(stored_config.model_dump(mode="json")))
    new_values = dict(flatten_settings(config.model_dump(mode="json")))
    changes = [SettingChange(step, key, old_values.get(key), new_values.get(key)) for key in keys]
    return [change for change in changes if not _is_credential_update(change)]


def _is_credential_update(change: SettingChange) -> bool:
    """Return whether `change` replaces a stored credential, renames a variable, or restores an omitted setting."""
    if change.old is None:
        return bool(UNSTORED_KEY_PATTERN.fullmatch(change.key))
    if not (isinstance(change.old, str) and isinstance(change.new, str) and REFERENCE_PATTERN.search(change.new)):
        return False
    is_renamed = REFERENCE_PATTERN.sub("${env}", change.old) == REFERENCE_PATTERN.sub("${env}", change.new)
    return is_renamed or is_credential(change.key, change.old)
