"""The YAML dialect of config files: no duplicate keys, bounded aliases, and numbers as people write them."""

import re
from typing import Any

import yaml

MAX_EXPANDED_NODES = 1_000_000
"""The limit on a document's keys and values once its aliases are expanded."""

_NUMBER_TEXT_TAG = "!number-text"
_NUMBER_TEXT_PATTERN = re.compile(r"[-+]?(?:0\d+|(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+)$")
_SEXAGESIMAL_OR_DATE_PATTERN = re.compile(r"[-+]?\d[\d_]*(?::\d\d?)+(?:\.\d*)?$|\d{4}-\d\d?-\d\d?(?:[Tt ]|$)")


class NumberText(str):
    """An unquoted value such as `1e-3` or `010`, which YAML 1.1 reads as a string and as octal.

    It stays text until its setting's type is known, so that `run.dir: 1e-3` is not the directory 0.001.
    """


class _ConfigResolver(yaml.resolver.Resolver):
    """Resolves unquoted values. Times such as `1:30`, and dates, are strings."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            if _NUMBER_TEXT_PATTERN.match(value):
                return _NUMBER_TEXT_TAG
            if _SEXAGESIMAL_OR_DATE_PATTERN.match(value):
                return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)


class _ConfigLoader(yaml.SafeLoader, _ConfigResolver):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reject duplicate keys. PyYAML silently keeps the last one."""
        node = super().compose_mapping_node(anchor)
        seen_keys = set[str]()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen_keys:
                line_number = key.start_mark.line + 1
                raise yaml.YAMLError(f"line {line_number} has the duplicate key `{key.value}`. Merge the two entries.")
            seen_keys.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        if _count_expanded_nodes(node, {}) > MAX_EXPANDED_NODES:
            raise yaml.YAMLError(f"its aliases expand to more than {MAX_EXPANDED_NODES:,} values.")
        return super().construct_document(node)


class _ConfigDumper(yaml.SafeDumper):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Make the emitter quote a string that `_ConfigLoader` would read as a number."""
        tag = super().resolve(kind, value, implicit)
        is_plain_string = kind is yaml.ScalarNode and implicit[0] and tag == self.DEFAULT_SCALAR_TAG
        return _NUMBER_TEXT_TAG if is_plain_string and _NUMBER_TEXT_PATTERN.match(value) else tag


_ConfigLoader.add_constructor(_NUMBER_TEXT_TAG, lambda _, node: NumberText(node.value))
_ConfigDumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str.__str__(text)))


def parse_yaml(content: str | bytes) -> Any:
    """Parse one document, in which some numbers are `NumberText`. Raise `yaml.YAMLError` if it is invalid."""
    return yaml.load(content, _ConfigLoader)


def format_yaml(content: dict[str, Any]) -> str:
    """Return `content` as YAML in its key order, such that both `parse_yaml` and other parsers read it back."""
    return yaml.dump(content, Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)


def parse_number_text(text: NumberText) -> int | float:
    return float(text) if "e" in text.lower() else int(text)


def _count_expanded_nodes(node: yaml.Node, counts_by_id: dict[int, float]) -> float:
    """Return the size of `node` with its aliases expanded, which is infinite if it contains itself."""
    if id(node) not in counts_by_id:
        counts_by_id[id(node)] = float("inf")
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
        counts_by_id[id(node)] = 1 + sum(_count_expanded_nodes(child, counts_by_id) for child in children)
    return counts_by_id[id(node)]
