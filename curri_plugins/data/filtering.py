"""Running filter plugins over a source's examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.data import examples
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Example
from curri_plugins.plugins.resolve import Plugin, resolve

Drop = Callable[[str, Example], None]
"""Told the reason, and the example or the part of it that is left out."""


def resolve_filters(specs: Any) -> list[Plugin]:
    specs = [specs] if isinstance(specs, str | Mapping) or callable(specs) else specs
    if not isinstance(specs, list | tuple):
        raise CurriError(f"filters={specs!r} must be a list, as in ['duplicate', {{'name': 'score_gap', 'least': 1}}].")
    return [spec if isinstance(spec, Plugin) else resolve("filter", spec) for spec in specs]


def apply(filters: Sequence[Plugin], found: Iterable[Example], drop: Drop) -> Iterable[Example]:
    """Each filter sees what those before it have left."""
    for plugin in filters:
        found = _apply(plugin, found, drop)
    return found


def _apply(plugin: Plugin, found: Iterable[Example], drop: Drop) -> Iterator[Example]:
    with ExitStack() as stack:
        plugin.traits.start()
        if scan := plugin.traits.scan:
            scan(found := stack.enter_context(examples.stored(found)))
        for example in found:
            reasons = calls.reasons_to_drop(plugin, example)
            if not reasons:
                yield example
            elif example.is_pair or (len(reasons) == len(example.responses) and len({*reasons.values()}) == 1):
                drop(next(iter(reasons.values())), example)
            else:
                for index, reason in reasons.items():
                    drop(reason, examples.without(example, set(range(len(example.responses))) - {index}))
                if len(reasons) < len(example.responses):
                    yield examples.without(example, reasons)
