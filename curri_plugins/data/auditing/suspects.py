"""The labels that a model, trained on the other prompts, disagrees with most."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from curri_plugins.base.errors import warn
from curri_plugins.base.text import PROMPT_COLUMNS, Row
from curri_plugins.curriculum.scoring.scores import Scoring
from curri_plugins.data import examples as forms
from curri_plugins.data.auditing.findings import Finding
from curri_plugins.data.pairing import Pairing
from curri_plugins.data.table import build_dataset
from curri_plugins.plugins.protocols import Example, Pair
from curri_plugins.plugins.resolve import Plugin

_SHARE = 0.05


def find_suspects(examples: Sequence[Example], scorer: Plugin, scoring: Scoring) -> tuple[Finding, np.ndarray]:
    """Of the pairs with the lowest twentieth of the margins, those below 0, the lowest first; and all margins."""
    origins, prompts, finding = list[tuple[int, int]](), set[int](), Finding()

    def rows() -> Iterator[Row]:
        for position, example in enumerate(examples):
            for number, pair in enumerate(_pairs(example)):
                origins.append((position, number))
                prompts.add(example.prompt_key)
                row = {name: example.record[name] for name in PROMPT_COLUMNS[1:] if example.record.get(name)}
                yield {"prompt": pair.prompt, "chosen": pair.responses[0], "rejected": pair.responses[1], **row}

    dataset = build_dataset(rows())
    if dataset is None or len(prompts) < 2:
        warn("Wrong labels cannot be looked for: that takes pairs for two prompts or more.")
        return finding, np.zeros(0)
    margins, counted = scoring.score(scorer, dataset), set[str]()
    for row in np.argsort(margins, kind="stable")[: math.ceil(_SHARE * len(margins))]:
        position, number = origins[row]
        pair = _pairs(examples[position])[number]
        if margins[row] < 0 and (new := [n for n, place in enumerate(pair.places) if place not in counted]):
            counted.update(pair.places)
            finding.add(pair, new, f"margin {margins[row]:.3g}")
    return finding, margins


def _pairs(example: Example) -> list[Example]:
    if not example.prompt or len(example.responses) < 2:
        return []
    item = forms.as_item(example)
    pairs = (
        [example]
        if isinstance(item, Pair)
        else [forms.of_pair(p, example) for p in Pairing("balanced", Counter())(item)]
    )
    return [
        pair for pair in pairs if len({*pair.response_keys}) == 2 and not (pair.scores and len({*pair.scores}) == 1)
    ]
