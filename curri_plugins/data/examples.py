"""Converts pairs and rankings to the `Example` that filters and the audit see, and applies filters."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import xxhash

from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import Row, Text, as_messages
from curri_plugins.data.table import Spool, spooling
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Example, Pair, Ranking
from curri_plugins.plugins.resolve import Plugin, resolve

# A callback that receives the reason, and the example or the part of it that is dropped.
Drop = Callable[[str, Example], None]


def as_example(item: Pair | Ranking, number: int, place: str, record: Row, chat: bool) -> Example:
    """Convert a pair or a ranking to an example, with the best response first.

    `record` is the item's record, with the `tools` and `chat_template_kwargs` that its prompt will have.
    """
    scores: list[Any] | None
    if isinstance(item, Pair):
        responses = [item.chosen, item.rejected]
        places = [place] * 2
        scores = [as_score(item.score_chosen, "score_chosen"), as_score(item.score_rejected, "score_rejected")]
        scores = None if None in scores else scores
    else:
        best_first = sorted(range(len(item.responses)), key=lambda index: -item.responses[index][1])
        responses = [item.responses[n][0] for n in best_first]
        scores = [item.responses[n][1] for n in best_first]
        places = [item.places[index] if item.places else place for index in best_first]
    prompt = item.prompt
    if prompt and (chat or any(isinstance(text, list) for text in (prompt, *responses))):
        prompt = as_messages(prompt, "user")
        responses = [as_messages(text, "assistant") for text in responses]
    tools = record.get("tools")
    prompt_key = _key([prompt, tools] if tools else prompt, 0)
    keys = [_key(text, 1) for text in responses]
    return Example(number, prompt, responses, scores, isinstance(item, Pair), places, prompt_key, keys, record)


def pair_as_example(pair: Pair, whole: Example) -> Example:
    """Convert a pair that was made from the example `whole`, keeping the locations of its responses."""
    places = [whole.places[whole.responses.index(text)] for text in (pair.chosen, pair.rejected)]
    return as_example(pair, whole.number, "", pair.record, chat=False)._replace(places=places)


def as_pair(example: Example) -> Pair:
    high, low = example.scores or (None, None)
    return Pair(example.prompt, example.responses[0], example.responses[1], high, low, example.record)


def as_item(example: Example) -> Pair | Ranking:
    if example.is_pair:
        return as_pair(example)
    scored = list(zip(example.responses, example.scores or (), strict=True))
    return Ranking(example.prompt, scored, example.record, example.places)


def without(example: Example, indices: Iterable[int]) -> Example:
    """Return `example` without the responses at `indices`."""
    kept = sorted(set(range(len(example.responses))) - set(indices))
    lists = {name: getattr(example, name) for name in ("responses", "scores", "places", "response_keys")}
    changes: dict[str, Any] = {name: [values[index] for index in kept] for name, values in lists.items() if values}
    return example._replace(**changes)


class _StoredExamples(Sequence[Example]):
    """Examples in a temporary file, so that they can be iterated over several times."""

    def __init__(self, spool: Spool, examples: Iterable[Example]) -> None:
        self._spool = spool
        self._offsets = array("q", (spool.add([*example[:-1], dict(example.record)]) for example in examples))

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: Any) -> Any:
        return Example(*self._spool.get(self._offsets[index]))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


@contextmanager
def stored(examples: Iterable[Example]) -> Iterator[_StoredExamples]:
    with spooling() as spool:
        yield _StoredExamples(spool, examples)


def resolve_filters(specs: Any) -> list[Plugin]:
    """Resolve one filter or a list of filters to plugins."""
    specs = [specs] if isinstance(specs, str | Mapping) or callable(specs) else specs
    if not isinstance(specs, list | tuple):
        raise CurriError(f"filters={specs!r} must be a list, as in ['duplicate', {{'name': 'score_gap', 'least': 1}}].")
    return [spec if isinstance(spec, Plugin) else resolve("filter", spec) for spec in specs]


def apply(filters: Sequence[Plugin], found: Iterable[Example], drop: Drop) -> Iterable[Example]:
    """Apply filters lazily and in order. Each filter sees only what the earlier ones kept."""
    for plugin in filters:
        found = _apply_filter(plugin, found, drop)
    return found


def _key(text: Text | list[Any], seed: int) -> int:
    serialised = text if isinstance(text, str) else json.dumps(text, sort_keys=True, default=str)
    return xxhash.xxh3_64_intdigest(serialised.encode(errors="surrogatepass"), seed)


def _apply_filter(plugin: Plugin, found: Iterable[Example], drop: Drop) -> Iterator[Example]:
    with ExitStack() as stack:
        plugin.traits.start()
        if scan := plugin.traits.scan:
            found = stack.enter_context(stored(found))
            scan(found)
        for example in found:
            reasons = calls.reasons_to_drop(plugin, example)
            if not reasons:
                yield example
            elif example.is_pair or (len(reasons) == len(example.responses) and len({*reasons.values()}) == 1):
                drop(next(iter(reasons.values())), example)
            else:
                for index, reason in reasons.items():
                    drop(reason, without(example, set(range(len(example.responses))) - {index}))
                if len(reasons) < len(example.responses):
                    yield without(example, reasons)
