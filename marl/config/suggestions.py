"""Suggest a setting for an unknown config key."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_origin

from marl.config.metadata import ExternalName
from marl.config.schema import Config
from marl.config.settings import WILDCARD, Setting, iter_settings
from marl.errors import find_closest_name, suggest_name

MIN_CROSS_SECTION_SIMILARITY = 0.88
"""Stricter than within a section, because there are many more candidates to resemble by chance."""
SAMPLING_SECTIONS = ("roles", "policies", "train", "eval", "rollout", "engine", "refine")
"""The sections in which `top_k` would mean top-k sampling, which is unrelated to `search.top_k`."""


@dataclass(frozen=True)
class _Candidate:
    """A setting under one of its names: its own key, or an external name."""

    setting: Setting
    external_name: ExternalName | None = None

    @property
    def name(self) -> str:
        return self.external_name.name if self.external_name else self.setting.key

    @property
    def section(self) -> str:
        """The key of the setting without its last component."""
        return self.setting.key.rpartition(".")[0]

    @property
    def short_name(self) -> str | None:
        """The last component of the name, or None if it is as generic as the `path` of verl's `model.path`."""
        prefix, _, suffix = self.name.rpartition(".")
        is_generic = self.external_name and prefix and "_" not in suffix
        return None if is_generic else suffix


def suggest_setting(key: str) -> str:
    """Return " Did you mean X?" for an unknown dotted `key`, or "" if no setting is related to it.

    The key may be misspelled, be in the wrong section, or be the name that TRL or verl uses. It may also continue
    into the value of a setting, as in `chat_template_kwargs.enable_thinking`.
    """
    parts = key.lstrip("+").split(".")  # Hydra, which verl uses, adds a key with `+key=value`.
    candidates = list(_iter_candidates())
    candidate = (
        _match_external_key(parts, candidates)
        or _match_short_name(parts, candidates)
        or _match_mapping_prefix(parts, candidates)
    )
    if candidate is None:
        return _suggest_section(parts)

    is_same_section = candidate.section == _find_section(parts[:-1], candidates)
    suggested_key = candidate.setting.key.replace(WILDCARD, parts[1] if is_same_section and parts[2:] else "NAME")
    external_name = candidate.external_name
    if external_name and external_name.difference:
        note = f"In {external_name.library}, {external_name.name} {external_name.difference}."
        return f" Did you mean {suggested_key}? {note}"
    return f" Did you mean {suggested_key}?"


def _iter_candidates() -> Iterator[_Candidate]:
    for setting in iter_settings():
        yield _Candidate(setting)
        for external_name in setting.external_names:
            yield _Candidate(setting, external_name)


def _match_external_key(parts: list[str], candidates: list[_Candidate]) -> _Candidate | None:
    """Match a dotted external name, whose leading components may be omitted, as in `actor.optim.lr`."""
    if len(parts) == 1:
        return None
    suffix = "." + ".".join(parts).lower()
    for candidate in candidates:
        if candidate.external_name and f".{candidate.name}".endswith(suffix):
            return candidate
    return None


def _match_mapping_prefix(parts: list[str], candidates: list[_Candidate]) -> _Candidate | None:
    """Match a key that continues into the value of a setting that takes a mapping, as in `engine.arg.seed`."""
    for length in range(len(parts) - 1, 0, -1):
        prefix = parts[:length]
        if _find_section(prefix, candidates):  # `train.x` is not an entry of `data.train`.
            continue
        candidate = _match_external_key(prefix, candidates) or _match_short_name(prefix, candidates)
        if candidate and candidate.setting.accepts_mapping and candidate.setting.key != ".".join(prefix):
            return candidate
    return None


def _suggest_section(parts: list[str]) -> str:
    """Suggest a section for a key that names no setting inside it, as in `trian` or `tool.web`."""
    if len(parts) > 2 or parts[0] in Config.model_fields:
        return ""
    # The second component can only be a name that the user chose, which requires a section that is a mapping.
    fields = Config.model_fields.items()
    sections = [name for name, field in fields if len(parts) == 1 or get_origin(field.annotation) is dict]
    return suggest_name(parts[0], sections)


def _match_short_name(parts: list[str], candidates: list[_Candidate]) -> _Candidate | None:
    """Match the last component of a key: exactly, then as a misspelling, and each time in the same section first."""
    section = _find_section(parts[:-1], candidates)
    name = parts[-1].lower()
    if section is None and len(parts) > 2:  # a nested key of another library, whose last component says little
        return None
    if name == "top_k" and parts[0] in SAMPLING_SECTIONS:
        candidates = [candidate for candidate in candidates if candidate.section == "eval"]

    def get_rank(candidate: _Candidate) -> tuple[bool, bool, bool, int]:
        is_library_name = bool(candidate.external_name and candidate.external_name.library)
        is_rarely_meant = candidate.section == "refine"  # It repeats names such as `max_tokens` and `schedule`.
        return candidate.section != section, not is_library_name, is_rarely_meant, len(candidate.setting.key)

    candidates_by_name: dict[str, _Candidate] = {}
    for candidate in sorted(candidates, key=get_rank):
        if candidate.short_name:
            candidates_by_name.setdefault(candidate.short_name, candidate)
    for candidate in candidates:  # `train_steps` for `train.steps`
        if candidate.external_name is None:
            candidates_by_name.setdefault(candidate.name.replace(".", "_"), candidate)
    if name in candidates_by_name:
        return candidates_by_name[name]

    siblings = {
        candidate.name: candidate
        for candidate in candidates
        if candidate.section == section and candidate.external_name is None
    }
    if closest := find_closest_name(name, siblings):
        return siblings[closest]
    closest = find_closest_name(name, candidates_by_name, MIN_CROSS_SECTION_SIMILARITY)
    return candidates_by_name[closest] if closest else None


def _find_section(parts: list[str], candidates: list[_Candidate]) -> str | None:
    """Return the section that `parts` names, allowing for a misspelling: "" for the top level, or None if unknown."""
    if not parts:
        return ""
    sections = {candidate.section for candidate in candidates}
    closest = find_closest_name(parts[0], sorted({section.partition(".")[0] for section in sections}))
    if closest is None:
        return None
    section = ".".join([closest, *(WILDCARD for _ in parts[1:])])
    return section if section in sections else None
