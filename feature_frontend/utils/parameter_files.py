"""The structure of ROS 2 parameter files: node sections, wildcards and nested names."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

PARAMETERS_KEY = "ros__parameters"


def find_node_sections(tree: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each section's fully qualified node name pattern, and its parameters."""
    if not isinstance(tree, Mapping):
        return
    for key, branch in tree.items():
        if key == PARAMETERS_KEY:
            yield prefix or "/**", branch or {}
        else:
            yield from find_node_sections(branch, f"{prefix}/{str(key).strip('/')}".rstrip("/"))


def matches_node(pattern: str, node_name: str) -> bool:
    """Match a fully qualified node name; `*` is one name token and `**` any number of them."""
    wildcards = {"**": r"(/\w+)*", "*": r"/\w+"}
    tokens = pattern.split("/")[1:]
    expression = "".join(wildcards.get(token, f"/{re.escape(token)}") for token in tokens)
    return re.fullmatch(expression, node_name) is not None


def is_shared_section(pattern: str) -> bool:
    """Return whether a section, such as `/**`, applies to nodes of any name."""
    return pattern.endswith("*")


def flatten_parameters(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each parameter under its ROS name, in which a dot separates nested keys."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_parameters(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_misspelling(name: str, known_names: Iterable[str]) -> bool:
    """Return whether `name` is within a typing error of a known name.

    The tolerance is small, because the parameters of other nodes are often similar: `baud_rate`
    is not a misspelling of `bag_rate`, nor `mass` of `mask`.
    """
    name = name.lower().replace("-", "_")
    for known_name in known_names:
        max_edit_count = 0 if len(known_name) < 5 else 1 if len(known_name) < 12 else 2
        is_transposition = sorted(name) == sorted(known_name)
        if is_transposition or _count_edits(name, known_name) <= max_edit_count:
            return True
    return False


def _count_edits(first: str, second: str) -> int:
    operations = difflib.SequenceMatcher(None, first, second).get_opcodes()
    return sum(
        max(first_end - first_start, second_end - second_start)
        for tag, first_start, first_end, second_start, second_end in operations
        if tag != "equal"
    )
