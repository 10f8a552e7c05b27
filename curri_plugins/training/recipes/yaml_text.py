"""YAML from a file or a flag."""

import re
from typing import Any

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError, warn

MAX_BYTES = 1_000_000
_MAX_VALUES = 100_000
"""With every alias written out."""


def load_yaml(text: str | bytes, what: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads 1e-3 as a number, which YAML 1.1 does not."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), [*"-+.0123456789"])
    if len(text) > MAX_BYTES:
        raise CurriError(f"{what} is longer than the limit of {MAX_BYTES:,} bytes. Is it a configuration?")
    try:
        loader = Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _prepare(root, what)
        return loader.construct_document(root)
    except CurriError:
        raise
    except RecursionError:
        raise CurriError(f"{what} {limits.TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError) as error:
        # Not the error's own text, which quotes the line: it may hold a key.
        where = f" in line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise CurriError(f"{what} is not valid YAML{where}: {getattr(error, 'problem', 'unreadable')}.") from None


def _prepare(root: Any, what: str) -> None:
    """Before anything is built, since aliases of aliases multiply."""
    nodes = [root]
    for node in nodes:
        if node.id == "sequence":
            nodes += node.value
        elif node.id == "mapping":
            nodes += [part for pair in node.value for part in pair]
            _check_keys(node, what)
        if len(nodes) > _MAX_VALUES:
            raise CurriError(f"{what} holds more than the limit of {_MAX_VALUES:,} values. Remove its nested aliases.")


def _check_keys(mapping: Any, what: str) -> None:
    seen = set()
    for key, value in ((key, value) for key, value in mapping.value if key.id == "scalar"):
        if key.value in seen:
            warn(f"{what} sets {key.value!r} twice. The value in line {key.start_mark.line + 1} is used.")
        seen.add(key.value)
        # As a number, 0123 would become 83.
        if key.value.lower().endswith("api_key") and value.tag.endswith((":int", ":float")):
            value.tag = "tag:yaml.org,2002:str"
