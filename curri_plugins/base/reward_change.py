"""Compares the rewards of held-out prompts before and after training, prompt by prompt."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from curri_plugins.base.files import Record
from curri_plugins.base.intervals import paired_test

# The key of the total reward, which the run trains on, among the rewards of the single functions.
TOTAL = ""
_MEAN_REWARD = "mean reward"
# The number of characters that are kept of a prompt or a response. They are its last, where the answer usually is.
_MAX_CHARACTERS = 1000

Rewards = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class PromptResult:
    """How one set of weights did on one prompt.

    Attributes:
        prompt: The end of the prompt.
        worst: The end of the sampled response with the lowest total reward.
        best: The end of the one with the highest.
        rewards: The rewards of the sampled responses, by reward function and under `TOTAL`. None is left out.
        greedy: The same for the greedy response, if one was generated.
    """

    prompt: str
    worst: str
    best: str
    rewards: Rewards
    greedy: Rewards | None = None

    @classmethod
    def of(cls, prompt: str, scored: Sequence[tuple[float, str]], by_function: Rewards) -> Self:
        """Build the result from the total reward and the text of each response that has a reward."""
        _, worst = min(scored, default=(0, ""))
        _, best = max(scored, default=(0, ""))
        rewards = {TOTAL: [reward for reward, _ in scored], **by_function}
        return cls(prompt[-_MAX_CHARACTERS:], worst[-_MAX_CHARACTERS:], best[-_MAX_CHARACTERS:], rewards)


# The results of one set of weights, by the prompt's row in the evaluation dataset.
Measurement = Mapping[int, PromptResult]


@dataclass(frozen=True)
class _Metric:
    """One figure: `combine` turns a function's rewards for a prompt's responses into the prompt's value."""

    kind: str
    function: str
    combine: Callable[[Sequence[float]], float] = fmean
    is_greedy: bool = False

    @property
    def name(self) -> str:
        return self.kind if self.function == TOTAL else f"{self.kind} ({self.function})"

    @property
    def is_rate(self) -> bool:
        return self.kind != _MEAN_REWARD

    def values(self, measurement: Measurement) -> dict[int, float]:
        """Return the value of each prompt that has a reward."""
        values = {}
        for row, result in measurement.items():
            by_function = (result.greedy or {}) if self.is_greedy else result.rewards
            if rewards := by_function.get(self.function):
                values[row] = self.combine(rewards)
        return values


def right_or_wrong(results: Sequence[PromptResult]) -> list[str]:
    """Return the reward functions, with `TOTAL`, that gave at least one reward and none but 0 and 1."""
    seen: dict[str, set[float]] = {}
    for result in results:
        for function, rewards in (*result.rewards.items(), *(result.greedy or {}).items()):
            seen.setdefault(function, set()).update(rewards)
    return [function for function, rewards in seen.items() if rewards and rewards <= {0, 1}]


def compare(before: Measurement | None, after: Measurement, samples: int) -> Record:
    """Compute the figures of two measurements, and test each change.

    Args:
        before: The results of the initial weights. With None, the figures have only their value after training.
        after: The results of the final weights, on the same prompts.
        samples: The number of sampled responses for each prompt, which is the k of pass@k.

    Returns:
        The `figures`, of which the first decides the verdict, and `by_prompt`, with each prompt's values.
    """
    figures: list[Record] = []
    by_prompt: dict[int, Record] = {
        row: {"row": row, "prompt": result.prompt, "before": {}, "after": {}} for row, result in after.items()
    }
    for metric in _metrics([*after.values(), *(before or {}).values()], samples):
        old = metric.values(before or {})
        new = {row: value for row, value in metric.values(after).items() if before is None or row in old}
        if not new:
            continue
        figure = {"name": metric.name, "is_rate": metric.is_rate, "prompts": len(new), "after": fmean(new.values())}
        if before is not None:
            figure |= _change([old[row] for row in new], list(new.values()), metric.is_rate)
        figures.append(figure)
        for row, value in new.items():
            by_prompt[row]["after"][metric.name] = value
            if before is not None:
                by_prompt[row]["before"][metric.name] = old[row]
    if before is not None and figures:
        for row, record in by_prompt.items():
            record |= _gain_or_loss(record, figures[0]["name"], before.get(row), after[row])
    return {"figures": figures, "by_prompt": list(by_prompt.values())}


def _metrics(results: Sequence[PromptResult], samples: int) -> Iterator[_Metric]:
    """Yield the metrics of the total reward, and then those of each reward function."""
    functions = list(dict.fromkeys(function for result in results for function in result.rewards))
    # A single function is the total, unless a weight or a penalty makes them differ.
    if len(functions) == 2 and all(result.rewards.get(functions[1]) == result.rewards[TOTAL] for result in results):
        functions = [TOTAL]
    binary = right_or_wrong(results)
    for function in functions:
        if function not in binary:
            yield _Metric(_MEAN_REWARD, function)
            continue
        yield _Metric("pass@1", function)
        yield _Metric("greedy accuracy", function, is_greedy=True)
        if samples > 1:
            yield _Metric(f"pass@{samples}", function, combine=max)


def _change(before: Sequence[float], after: Sequence[float], is_rate: bool) -> Record:
    test = paired_test((new - old for old, new in zip(before, after, strict=True)), bound=1 if is_rate else None)
    low, high = test.interval
    interval = [max(low, -1.0), min(high, 1.0)] if is_rate else [low, high]
    return {"before": fmean(before), "change": test.mean, "interval": interval, "test": test.record()}


def _gain_or_loss(record: Record, name: str, before: PromptResult | None, after: PromptResult) -> Record:
    """Return a prompt's `change` in the figure `name`, and the two `responses` that show it. Empty if there is none."""
    change = record["after"].get(name, 0) - record["before"].get(name, 0)
    if before is None or not change:
        return {}
    old, new = (before.worst, after.best) if change > 0 else (before.best, after.worst)
    return {"change": change, "responses": {"before": old, "after": new}}
