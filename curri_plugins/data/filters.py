"""The built-in filters for gaps in length and score, unusable or contradictory labels, and truncation."""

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
    """Drops a pair whose responses differ too much in length, measured in characters.

    Args:
        ratio: The largest allowed ratio of the longer response to the shorter. Defaults to 2, unless `most` is given.
        most: The largest allowed difference in length.

    Examples:
        >>> load_preferences("pairs.jsonl", filters=[{"name": "length_gap", "ratio": 3}])
    """

    of_pairs = True

    @checked
    def __init__(self, ratio: Annotated[float, Field(ge=1)] | None = None, most: NotNegative | None = None) -> None:
        if ratio is None:
            ratio = 2.0 if most is None else math.inf
        self._ratio = ratio
        self._most = math.inf if most is None else most

    def __call__(self, pair: Example) -> Verdict:
        shorter, longer = sorted(len(plain_text(text)) for text in pair.responses)
        is_far = longer > self._ratio * max(shorter, 1) or longer - shorter > self._most
        return "pairs too far apart in length" if is_far else None


class ScoreGap:
    """Drops a pair whose scores are too close.

    Args:
        least: The smallest allowed value of the chosen score minus the rejected score.

    Examples:
        >>> load_preferences("pairs.jsonl", filters=[{"name": "score_gap", "least": 1}])
    """

    of_pairs = True

    @checked
    def __init__(self, least: Positive) -> None:
        self._least = least

    def __call__(self, pair: Example) -> Verdict:
        high, low = _score_range(pair, "score_gap")
        is_close = high - low < self._least and not math.isclose(high - low, self._least)
        return f"pairs with a gap in score below {self._least:g}" if is_close else None


class RIP:
    """Keeps a prompt only if even its worst response is good: Rejecting Instruction Preferences (arXiv 2501.18578).

    The worst response must have a high score, be long, and be close in score to the best response.

    Args:
        quantile: Sets each threshold that is not given. The score and the length must reach this quantile of the data,
            and the gap must not exceed the quantile `1 - quantile`. The paper uses the median.
        least_score: The lowest allowed score of the worst response.
        least_length: The lowest allowed length of the worst response, in characters.
        most_gap: The largest allowed gap in score between the best and the worst response.

    Examples:
        >>> load_preferences("scored.jsonl", filters=[{"name": "rip", "quantile": 0.25}])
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
        self._quantile = quantile
        self._thresholds: list[float] = []

    def scan(self, examples: Sequence[Example]) -> None:
        measures = array("d", (value for each in examples if each.responses[1:] for value in _rip_measures(each)))
        columns = np.reshape(measures, (-1, 3)).T
        quantiles = (self._quantile, self._quantile, 1 - self._quantile)
        self._thresholds = []
        for threshold, values, quantile in zip(self._given.values(), columns, quantiles, strict=True):
            if threshold is None:
                threshold = float(np.quantile(values, quantile)) if measures else 0
            self._thresholds.append(threshold)

    def __call__(self, example: Example) -> Verdict:
        if not example.responses[1:]:
            return None
        score, length, gap = _rip_measures(example)
        least_score, least_length, most_gap = self._thresholds
        if score < least_score:
            return f"prompts whose rejected response scores below {least_score:g} (rip)"
        if length < least_length:
            return f"prompts whose rejected response is shorter than {least_length:g} characters (rip)"
        return f"prompts with a gap in score above {most_gap:g} (rip)" if gap > most_gap else None


class Empty:
    """Drops a response that is empty or only whitespace."""

    def __call__(self, example: Example) -> Verdict:
        texts = enumerate(map(plain_text, example.responses))
        return {index: "empty responses" for index, text in texts if not text or text.isspace()}


class ForeignTurn:
    """Drops a response that contains a user or tool turn, since the trainer would train on that turn too."""

    def __call__(self, example: Example) -> Verdict:
        found = [index for index, response in enumerate(example.responses) if foreign_role(response)]
        return dict.fromkeys(found, "responses with a turn that is not the model's")


class Tie:
    """Drops a pair or a list in which all scores are equal."""

    def __call__(self, example: Example) -> Verdict:
        return "ties" if example.scores and example.scores[1:] and example.scores[0] == example.scores[-1] else None


class Identical:
    """Drops a pair whose chosen and rejected responses are the same."""

    def __call__(self, example: Example) -> Verdict:
        is_identical = example.is_pair and example.response_keys[0] == example.response_keys[1]
        return "pairs of identical responses" if is_identical else None


class AgainstScores:
    """Drops a pair whose rejected response has the higher score."""

    def __call__(self, example: Example) -> Verdict:
        if example.scores and example.scores[0] < example.scores[-1]:
            return "pairs labelled against their scores"
        return None


class _CycleFilter:
    """Base class for the filters that find cycles in the graph of preferences.

    A node is a response to a prompt, and an edge leads from the better response to the worse one.
    """

    def __init__(self) -> None:
        self._reversed: set[tuple[int, int]] = set()
        self._in_cycles: set[tuple[int, int]] = set()

    def scan(self, examples: Sequence[Example]) -> None:
        # A single list cannot contradict itself and has many edges, so it is added only if its prompt occurs again.
        ends = array("q")
        prompts = array("Q")
        lists = array("q")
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
        """Return the indices of the example's responses that are on any of `edges`."""
        if not edges:
            return []
        return [index for indices, edge in _edges(example) if edge in edges for index in indices]


class Contradiction(_CycleFilter):
    """Drops both sides of a contradiction.

    A contradiction is two responses that are each preferred to the other, or one response with two scores.
    """

    def __call__(self, example: Example) -> Verdict:
        found = self._responses_on(self._reversed, example)
        if not example.is_pair:
            scores = Counter(key for key, _ in set(zip(example.response_keys, example.scores or (), strict=True)))
            found += [index for index, key in enumerate(example.response_keys) if scores[key] > 1]
        return dict.fromkeys(found, "contradictions")


class Cycle(_CycleFilter):
    """Drops every pair in a cycle of three or more preferences, such as a over b, b over c, and c over a."""

    def __call__(self, example: Example) -> Verdict:
        return dict.fromkeys(self._responses_on(self._in_cycles, example), "preferences in a cycle")


class StockResponse:
    """Drops a response that is the best one for many prompts and rarely loses.

    Args:
        share: The smallest fraction of all prompts for which the response must be the best.
        prompts: The smallest number of prompts for which it must be the best.

    Examples:
        >>> load_preferences("pairs.jsonl", filters=[{"name": "stock_response", "share": 0.05}])
    """

    @checked
    def __init__(self, share: Share = 0.01, prompts: Several = 5) -> None:
        self._share = share
        self._prompts = prompts
        self._stock: set[int] = set()

    def scan(self, examples: Sequence[Example]) -> None:
        prompts = array("Q")
        outcomes = (array("Q"), array("Q"))
        for example in examples:
            prompts.append(example.prompt_key)
            best = _best_indices(example)
            for index, key in enumerate(example.response_keys if best else ()):
                outcomes[index in best].extend((key, example.prompt_key))
        (losers, losses), (winners, wins) = map(_count_prompts, outcomes)
        common = wins >= max(self._prompts, self._share * len(np.unique(prompts)))
        lost = dict(zip(*(each[np.isin(losers, winners[common])].tolist() for each in (losers, losses)), strict=True))
        won = zip(winners[common].tolist(), wins[common].tolist(), strict=True)
        self._stock = {key for key, count in won if count >= 4 * lost.get(key, 0)}

    def __call__(self, example: Example) -> Verdict:
        if not self._stock:
            return {}
        found = [index for index in _best_indices(example) if example.response_keys[index] in self._stock]
        return {index: "stock responses" for index in found if plain_text(example.responses[index]).strip()}


class Tokenized:
    """An example's prompt and responses, tokenized as the trainer does it."""

    def __init__(self, example: Example, chat_tokenizer: ChatTokenizer) -> None:
        self._example = example
        self.prompt, self.responses = chat_tokenizer.encode_responses(_prompt_row(example), example.responses)
        self.lengths = [len(self.prompt) + len(ids) for ids in self.responses]

    def truncated(self, max_length: int) -> list[int]:
        """Return the indices of the responses that exceed `max_length` together with the prompt."""
        return [index for index, length in enumerate(self.lengths) if length > max_length]

    def identical_when_truncated(self, max_length: int) -> list[int]:
        """Return the indices of the responses that truncation makes equal to a response with another label."""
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


class _TokenFilter:
    """Base class for the filters that tokenize an example and compare it with `max_length`."""

    @checked
    def __init__(self, tokenizer: Any, max_length: Count = 1024) -> None:
        self._chat_tokenizer = _as_chat_tokenizer(tokenizer)
        self._max_length = max_length


class Truncated(_TokenFilter):
    """Drops a response that exceeds `max_length` together with its prompt.

    Args:
        tokenizer: The model's tokenizer, or its name or path.
        max_length: The trainer's `max_length`, in tokens.

    Examples:
        >>> load_preferences("pairs.jsonl", filters=[{"name": "truncated", "tokenizer": tokenizer}])
    """

    def __call__(self, example: Example) -> Verdict:
        found = Tokenized(example, self._chat_tokenizer).truncated(self._max_length)
        return dict.fromkeys(found, f"responses cut at max_length={self._max_length}")


class IdenticalWhenTruncated(_TokenFilter):
    """Drops responses that have different labels but differ only after `max_length`.

    Args:
        tokenizer: The model's tokenizer, or its name or path.
        max_length: The trainer's `max_length`, in tokens.

    Examples:
        >>> load_preferences("pairs.jsonl", filters=[{"name": "identical_when_truncated", "tokenizer": tokenizer}])
    """

    def __call__(self, example: Example) -> Verdict:
        found = Tokenized(example, self._chat_tokenizer).identical_when_truncated(self._max_length)
        return dict.fromkeys(found, f"responses that are identical within max_length={self._max_length}")


class DroppedByTemplate:
    """Drops a response from which the chat template removes text, such as its reasoning.

    Args:
        tokenizer: The model's tokenizer, or its name or path.

    Examples:
        >>> load_preferences("pairs.jsonl", filters=[{"name": "dropped_by_template", "tokenizer": tokenizer}])
    """

    def __init__(self, tokenizer: Any) -> None:
        self._template = _as_chat_tokenizer(tokenizer).template

    def __call__(self, example: Example) -> Verdict:
        chats = [(index, text) for index, text in enumerate(example.responses) if isinstance(text, list)]
        found = [
            index for index, text in chats if example.prompt and self._template.dropped_text(_prompt_row(example), text)
        ]
        return dict.fromkeys(found, "responses of which the chat template drops text")


def _rip_measures(example: Example) -> tuple[float, int, float]:
    """Return the worst response's score, its length, and its gap in score to the best response."""
    high, low = _score_range(example, "rip")
    return low, len(plain_text(example.responses[-1])), round(high - low, 12)


def _score_range(example: Example, name: str) -> tuple[float, float]:
    """Return the scores of the best and the worst response, which the filter `name` needs."""
    if not example.scores:
        raise CurriError(f"the filter {name!r} needs scores, and {example.places[0]} has none. Remove the filter.")
    return example.scores[0], example.scores[-1]


def _nodes(example: Example) -> list[int]:
    return [hash((example.prompt_key, key)) for key in example.response_keys]


def _edges(example: Example) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Yield each preference in an example, as two response indices and two graph nodes.

    A response that has two scores is skipped, because that contradiction is found without the graph.
    """
    nodes = _nodes(example)
    if example.is_pair:
        yield (0, 1), (nodes[0], nodes[1])
        return
    scores = example.scores or ()
    counts = Counter(node for node, _ in set(zip(nodes, scores, strict=True)))
    for better, worse in itertools.combinations((n for n, node in enumerate(nodes) if counts[node] == 1), 2):
        if scores[better] > scores[worse]:
            yield (better, worse), (nodes[better], nodes[worse])


def _best_indices(example: Example) -> range:
    """Return the indices of the responses that beat some other response and lose to none."""
    if example.is_pair or not example.scores:
        return range(int(example.is_pair))
    return range(example.scores.count(example.scores[0]) % len(example.scores))


def _count_prompts(outcomes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct response keys, and the number of distinct prompts for each.

    `outcomes` alternates between the key of a response and the key of its prompt.
    """
    responses, prompts = np.array(outcomes, np.uint64).reshape(-1, 2).T
    return np.unique(responses[np.unique(responses ^ prompts, return_index=True)[1]], return_counts=True)


def _as_chat_tokenizer(tokenizer: Any) -> ChatTokenizer:
    return tokenizer if isinstance(tokenizer, ChatTokenizer) else open_chat_tokenizer(tokenizer)


def _prompt_row(example: Example) -> Row:
    options = {name: example.record[name] for name in PROMPT_COLUMNS[1:] if example.record.get(name)}
    return options | {"prompt": example.prompt}
