"""Groups the flags of `curri train` by purpose, and parses YAML configs. This module does not import torch."""

import argparse
import re
from typing import Any

from curri_plugins.base import limits
from curri_plugins.base.checks import flags_of
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.data.options import PairOptions, ReadingOptions
from curri_plugins.settings import (
    CurriculumSettings,
    GroupSettings,
    HealthSettings,
    MethodSettings,
    OfflineSamplingSettings,
    OnlineSamplingSettings,
    SoftLabelSettings,
    TargetKLSettings,
)

DATA = (*flags_of(ReadingOptions), *flags_of(PairOptions))
CURRICULUM = (*flags_of(CurriculumSettings),)
SAMPLING = tuple(name for name in flags_of(OnlineSamplingSettings) if name in flags_of(OfflineSamplingSettings))
ONLINE = tuple(name for name in flags_of(OnlineSamplingSettings) if name not in SAMPLING)
GROUPS = ("groups", *flags_of(GroupSettings))
HEALTH = (*flags_of(HealthSettings),)
SECTIONS = {
    "methods": (MethodSettings, TargetKLSettings),
    "data": (ReadingOptions, PairOptions),
    "curriculum; a plugin is a name, or '{name: ..., option: ...}'": (CurriculumSettings,),
    "groups, which are the default": (GroupSettings,),
    "health checks": (HealthSettings,),
    "online sampling, which --judge turns on": (OnlineSamplingSettings,),
    "offline scores, with --picker or --label_column": (OfflineSamplingSettings, SoftLabelSettings),
}
# All the flags that `curri train` adds to TRL's, each with the dataclass field that declares it.
TRAINING = {flag: field for some in SECTIONS.values() for each in some for flag, field in flags_of(each).items()}
TRAINING["resample_every"] = flags_of(OnlineSamplingSettings)["resample_every"]  # Its help covers both callbacks.
SWITCHES = tuple(flag for flag, field in TRAINING.items() if field.type is bool)


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the values of the options in `names` that are set."""
    return {name: getattr(options, name) for name in names if hasattr(options, name)}


def with_options(options: argparse.Namespace, **values: Any) -> argparse.Namespace:
    """Return a copy of `options` with these values."""
    return argparse.Namespace(**vars(options) | values)


def asks_for_groups(options: argparse.Namespace) -> bool:
    """Return whether a setting explicitly turns groups on or configures them."""
    return any(given(options, *GROUPS).values())


def wants_groups(options: argparse.Namespace) -> bool:
    """Return whether the run trains on groups. They are the default, unless a setting asks for pairs."""
    if getattr(options, "no_groups", False):
        return False
    sampler = getattr(options, "sampler", None)
    asks_for_pairs = (
        any(given(options, "picker", "listwise", "label_column").values())
        or getattr(options, "pairs", "list") != "list"
        or getattr(options, "labels", None) == "sampled"
        or (isinstance(sampler, dict) and sampler.get("weigh_loss"))
    )
    return asks_for_groups(options) or (getattr(options, "groups", True) and not asks_for_pairs)


def wants_curriculum(options: argparse.Namespace) -> bool:
    """Return whether the run uses a curriculum. Any of the curriculum's flags turns it on."""
    is_named = getattr(options, "curriculum", bool(given(options, *CURRICULUM)))
    return is_named and not getattr(options, "no_curriculum", False)


# The maximum size of a YAML config, in bytes.
MAX_BYTES = 1_000_000
# The maximum number of values in a YAML config, after all its aliases are expanded.
_MAX_VALUES = 100_000


def load_yaml(text: str | bytes, what: str) -> Any:
    """Parse YAML safely, with limits on its size. `what` names the source in errors and warnings."""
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
        # The error's own message is not shown, because it quotes the line, which may contain an API key.
        where = f" in line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise CurriError(f"{what} is not valid YAML{where}: {getattr(error, 'problem', 'unreadable')}.") from None


def _prepare(root: Any, what: str) -> None:
    """Check the size and the keys of a document before it is constructed, since nested aliases grow exponentially."""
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
    """Warn about duplicate keys, and mark an API key that looks like a number as a string."""
    seen = set()
    for key, value in ((key, value) for key, value in mapping.value if key.id == "scalar"):
        if key.value in seen:
            warn(f"{what} sets {key.value!r} twice. The value in line {key.start_mark.line + 1} is used.")
        seen.add(key.value)
        # YAML would read the API key 0123 as the octal number 83.
        if key.value.lower().endswith("api_key") and value.tag.endswith((":int", ":float")):
            value.tag = "tag:yaml.org,2002:str"
