"""The built-in filters for gaps in length and score, contradictory labels, and truncation."""

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from curri_plugins.base.checks import Count, NotNegative, Number, Positive, Several, Share, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import PROMPT_COLUMNS, Row, foreign_role, plain_text
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import open_chat_tokenizer
from curri_plugins.plugins.protocols import Example, Verdict


class LengthGap:
    """A pair whose longer response is more than `ratio` times the shorter, or more than `most` characters longer."""

    of_pairs = True

    @checked
    def __init__(self, ratio: Annotated[float, Field(ge=1)] | None = None, most: NotNegative | None = None) -> None:
        self._ratio = ratio if ratio is not None else 2.0 if most is None else math.inf
        self._most = math.inf if most is None else most

    def __call__(self, pair: Example) -> Verdict:
        shorter, longer = sorted(len(plain_text(text)) for text in pair.responses)
        is_far = longer > self._ratio * max(shorter, 1) or longer - shorter > self._most
        return "pairs too far apart in length" if is_far else None


class ScoreGap:
    """A pair whose chosen response leads by less than `least`."""

    of_pairs = True

    @checked
    def __init__(self, least: Positive) -> None:
        self._least = least

    def __call__(self, pair: Example) -> Verdict:
        high, low = _scores(pair, "score_gap")
        is_close = high - low < self._least and not math.isclose(high - low, self._least)
        return f"pairs with a gap in score below {self._least:g}" if is_close else None


class RIP:
    """Rejecting Instruction Preferences (arXiv 2501.18578): keep a prompt only if even its worst response is good.

    That response's score and length must reach their `quantile` over the data, and its gap to the best must not pass
    the opposite one. The paper's is the median. A threshold that is given is used as it is.
    """

    @checked
    def __init__(
        self,
        quantile: Share = 0.5,
        least_score: Number | None = None,
        least_length: Number | None = None,
        most_gap: Number | None = None,
    ) -> None:
        self._given = {"least_score": least_score, "least_length": least_length, "most_gap": most_gap}
        self._quantile, self._thresholds = quantile, list[float]()

    def scan(self, examples: Sequence[Example]) -> None:
        measures = array("d", (value for each in examples if each.responses[1:] for value in _measures(each)))
        columns, quantiles = np.reshape(measures, (-1, 3)).T, (self._quantile, self._quantile, 1 - self._quantile)
        self._thresholds = [
            given if given is not None else float(np.quantile(values, quantile)) if measures else 0
            for given, values, quantile in zip(self._given.values(), columns, quantiles, strict=True)
        ]

    def __call__(self, example: Example) -> Verdict:
        if not example.responses[1:]:
            return None
        (score, length, gap), (least_score, least_length, most_gap) = _measures(example), self._thresholds
        if score < least_score:
            return f"prompts whose rejected response scores below {least_score:g} (rip)"
        if length < least_length:
            return f"prompts whose rejected response is shorter than {least_length:g} characters (rip)"
        return f"prompts with a gap in score above {most_gap:g} (rip)" if gap > most_gap else None


def _measures(example: Example) -> tuple[float, int, float]:
    high, low = _scores(example, "rip")
    return low, len(plain_text(example.responses[-1])), round(high - low, 12)


def _scores(example: Example, name: str) -> tuple[float, float]:
    if not example.scores:
        raise CurriError(f"the filter {name!r} needs scores, and {example.places[0]} has none. Remove the filter.")
    return example.scores[0], example.scores[-1]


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


class Tokenized:
    """An example's sequences, as the trainer makes them."""

    def __init__(self, example: Example, chat_tokenizer: ChatTokenizer) -> None:
        self._example = example
        self.prompt, self.responses = chat_tokenizer.encode_responses(_prompt_row(example), example.responses)
        self.lengths = [len(self.prompt) + len(ids) for ids in self.responses]

    def truncated(self, max_length: int) -> list[int]:
        return [index for index, length in enumerate(self.lengths) if length > max_length]

    def identical_when_truncated(self, max_length: int) -> list[int]:
        """The responses that cannot then be told from another, which has another label."""
        alike: dict[Sequence[int], list[int]] = {}
        for index, ids in enumerate(self.responses):
            alike.setdefault(tuple(ids[: max(0, max_length - len(self.prompt))]), []).append(index)
        labels = [1, 0] if self._example.is_pair else self._example.scores or ()
        return [
            index
            for indices in alike.values()
            for index in indices
            if any(
                labels[index] != labels[other] and self.responses[index] != self.responses[other] for other in indices
            )
        ]


class _ByTokens:
    @checked
    def __init__(self, tokenizer: Any, max_length: Count = 1024) -> None:
        self._chat_tokenizer = tokenizer if isinstance(tokenizer, ChatTokenizer) else open_chat_tokenizer(tokenizer)
        self._max_length = max_length


class Truncated(_ByTokens):
    """A response that passes `max_length`, with its prompt."""

    def __call__(self, example: Example) -> Verdict:
        found = Tokenized(example, self._chat_tokenizer).truncated(self._max_length)
        return dict.fromkeys(found, f"responses cut at max_length={self._max_length}")


class IdenticalWhenTruncated(_ByTokens):
    """Responses with different labels that differ only past `max_length`."""

    def __call__(self, example: Example) -> Verdict:
        found = Tokenized(example, self._chat_tokenizer).identical_when_truncated(self._max_length)
        return dict.fromkeys(found, f"responses that are identical within max_length={self._max_length}")


class DroppedByTemplate:
    """A response of which the chat template leaves text out, such as its reasoning."""

    def __init__(self, tokenizer: Any) -> None:
        self._template = (
            tokenizer if isinstance(tokenizer, ChatTokenizer) else open_chat_tokenizer(tokenizer)
        ).template

    def __call__(self, example: Example) -> Verdict:
        chats = [(index, text) for index, text in enumerate(example.responses) if isinstance(text, list)]
        found = [
            index for index, text in chats if example.prompt and self._template.dropped_text(_prompt_row(example), text)
        ]
        return dict.fromkeys(found, "responses of which the chat template drops text")


def _prompt_row(example: Example) -> Row:
    options = {name: example.record[name] for name in PROMPT_COLUMNS[1:] if example.record.get(name)}
    return options | {"prompt": example.prompt}
