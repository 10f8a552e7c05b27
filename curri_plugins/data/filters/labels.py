"""Labels that cannot all be right, or that teach nothing."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from curri_plugins.base.checks import Several, Share, checked
from curri_plugins.base.text import foreign_role, plain_text
from curri_plugins.plugins.protocols import Example, Verdict


class Empty:
    """A response with nothing but white space."""

    def __call__(self, example: Example) -> Verdict:
        texts = enumerate(map(plain_text, example.responses))
        return {index: "empty responses" for index, text in texts if not text or text.isspace()}


class ForeignTurn:
    """A response that holds a turn of the user's, or of a tool. The trainer would train on that too."""

    def __call__(self, example: Example) -> Verdict:
        found = [index for index, response in enumerate(example.responses) if foreign_role(response)]
        return dict.fromkeys(found, "responses with a turn that is not the model's")


class Tie:
    """A pair, or a whole list, with equal scores."""

    def __call__(self, example: Example) -> Verdict:
        return "ties" if example.scores and example.scores[1:] and example.scores[0] == example.scores[-1] else None


class Identical:
    """A pair with the same response on both sides."""

    def __call__(self, example: Example) -> Verdict:
        is_identical = example.is_pair and example.response_keys[0] == example.response_keys[1]
        return "pairs of identical responses" if is_identical else None


class AgainstScores:
    """A pair whose rejected response has the higher score."""

    def __call__(self, example: Example) -> Verdict:
        return (
            "pairs labelled against their scores" if example.scores and example.scores[0] < example.scores[-1] else None
        )


class _InLoops:
    """Preferences that lead back to where they began. They are edges, from a prompt's better response to its worse."""

    def __init__(self) -> None:
        self._reversed: set[tuple[int, int]] = set()
        self._in_cycles: set[tuple[int, int]] = set()

    def scan(self, examples: Sequence[Example]) -> None:
        # One list cannot disagree with itself, and has many edges. So those are made only where its prompt comes again.
        ends, prompts, lists = array("q"), array("Q"), array("q")
        for position, example in enumerate(examples):
            prompts.append(example.prompt_key)
            if example.is_pair:
                ends.extend(_nodes(example))
            else:
                lists.append(position)
        _, inverse, counts = np.unique(prompts, return_inverse=True, return_counts=True)
        for position in np.array(lists, int)[counts[inverse[np.array(lists, int)]] > 1]:
            ends.extend(node for _, edge in _edges(examples[position]) for node in edge)
        nodes, indices = np.unique(ends, return_inverse=True)
        better, worse = indices.reshape(-1, 2).T
        looped: set[tuple[int, int]] = set()
        if len(nodes):
            graph = coo_array((np.ones(len(better)), (better, worse)), shape=(len(nodes),) * 2)
            component = connected_components(graph, connection="strong")[1]
            within = (component[better] == component[worse]) & (better != worse)
            looped = set(zip(nodes[better[within]].tolist(), nodes[worse[within]].tolist(), strict=True))
        self._reversed = {edge for edge in looped if edge[::-1] in looped}
        self._in_cycles = looped - self._reversed

    @staticmethod
    def _responses_on(edges: set[tuple[int, int]], example: Example) -> list[int]:
        return [index for indices, edge in (_edges(example) if edges else ()) if edge in edges for index in indices]


class Contradiction(_InLoops):
    """Both sides: two responses that are each preferred to the other, or one response with two scores."""

    def __call__(self, example: Example) -> Verdict:
        found = self._responses_on(self._reversed, example)
        if not example.is_pair:
            scores = Counter(key for key, _ in set(zip(example.response_keys, example.scores or (), strict=True)))
            found += [index for index, key in enumerate(example.response_keys) if scores[key] > 1]
        return dict.fromkeys(found, "contradictions")


class Cycle(_InLoops):
    """Every pair of a longer loop, such as a over b, b over c, and c over a."""

    def __call__(self, example: Example) -> Verdict:
        return dict.fromkeys(self._responses_on(self._in_cycles, example), "preferences in a cycle")


class StockResponse:
    """A response that is the best for a `share` of the prompts, and at least `prompts` of them, and seldom is not."""

    @checked
    def __init__(self, share: Share = 0.01, prompts: Several = 5) -> None:
        self._share, self._prompts = share, prompts
        self._stock: set[int] = set()

    def scan(self, examples: Sequence[Example]) -> None:
        prompts, outcomes = array("Q"), (array("Q"), array("Q"))
        for example in examples:
            prompts.append(example.prompt_key)
            best = _best(example)
            for index, key in enumerate(example.response_keys if best else ()):
                outcomes[index in best].extend((key, example.prompt_key))
        (losers, losses), (winners, wins) = map(_count_prompts, outcomes)
        common = wins >= max(self._prompts, self._share * len(np.unique(prompts)))
        lost = dict(zip(*(each[np.isin(losers, winners[common])].tolist() for each in (losers, losses)), strict=True))
        won = zip(winners[common].tolist(), wins[common].tolist(), strict=True)
        self._stock = {key for key, count in won if count >= 4 * lost.get(key, 0)}

    def __call__(self, example: Example) -> Verdict:
        found = [
            index for index in (_best(example) if self._stock else ()) if example.response_keys[index] in self._stock
        ]
        return {index: "stock responses" for index in found if plain_text(example.responses[index]).strip()}


def _nodes(example: Example) -> list[int]:
    return [hash((example.prompt_key, key)) for key in example.response_keys]


def _edges(example: Example) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The indices and the nodes of each. A response that has two scores is left out: that is known without a graph."""
    nodes = _nodes(example)
    if example.is_pair:
        yield (0, 1), (nodes[0], nodes[1])
        return
    scores = example.scores or ()
    counts = Counter(node for node, _ in set(zip(nodes, scores, strict=True)))
    for better, worse in itertools.combinations((n for n, node in enumerate(nodes) if counts[node] == 1), 2):
        if scores[better] > scores[worse]:
            yield (better, worse), (nodes[better], nodes[worse])


def _best(example: Example) -> range:
    """The responses that beat some other, and that none beats."""
    if example.is_pair or not example.scores:
        return range(int(example.is_pair))
    return range(example.scores.count(example.scores[0]) % len(example.scores))


def _count_prompts(outcomes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """From each response's key and its prompt's, in turn, to the distinct responses and their numbers of prompts."""
    responses, prompts = np.array(outcomes, np.uint64).reshape(-1, 2).T
    return np.unique(responses[np.unique(responses ^ prompts, return_index=True)[1]], return_counts=True)
