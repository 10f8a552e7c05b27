"""Scorers that ask a judge, for data that has no scores of its own."""

from collections.abc import Sequence
from contextlib import ExitStack
from statistics import stdev
from typing import Any, Self

from curri_plugins.base.text import Row, as_completion
from curri_plugins.curriculum.scorers.sampled import Sampling
from curri_plugins.judges.log import JudgeLog
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import ScoringContext
from curri_plugins.plugins.resolve import Spec


class _Judged:
    version = 1
    may_abstain = True

    def __init__(self, judge: Any) -> None:
        self._judge, self._entered = resolve_judge(judge), ExitStack()

    def __enter__(self) -> Self:
        self._entered.enter_context(self._judge.entered())
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)


class JudgedGap(_Judged):
    """The gap between a judge's rewards for the two responses.

    With `signed`, a pair on which the judge disagrees with the label is harder than one that it cannot tell apart.
    """

    uses_model = False

    def __init__(self, judge: Any, signed: bool = False) -> None:
        super().__init__(judge)
        self._signed = signed

    def cache_key(self) -> Any:
        return (key := self._judge.cache_key()) and [key, self._signed]

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float | None]:
        end = getattr(context.tokenizer, "eos_token", None) or ""  # TRL has added it to plain text.
        groups = [
            [
                calls.Completion(
                    text.removesuffix(end) if isinstance(text := row[side], str) else text, row.get(f"{side}_ids")
                )
                for side in ("chosen", "rejected")
            ]
            for row in rows
        ]
        gaps = [
            None if a is None or b is None else a - b
            for a, b in calls.judge_groups(self._judge, rows, groups, JudgeLog().keywords)
        ]
        return [gap if self._signed or gap is None else abs(gap) for gap in gaps]


class RewardSpread(_Judged):
    """The sample standard deviation of a judge's rewards for `samples` responses from the starting model."""

    def __init__(
        self,
        judge: Any,
        samples: int = 10,
        max_new_tokens: int = 128,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: Spec = "local",
    ) -> None:
        self._sampling = Sampling(samples, max_new_tokens, temperature, top_k, top_p, generator)
        self.uses_model, self.sampled_tokens = self._sampling.uses_model, self._sampling.tokens
        self.sampling_backend = self._sampling.backend
        super().__init__(judge)

    def cache_key(self) -> Any:
        return self._sampling.cache_key(self._judge.cache_key())

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float | None]:
        groups = [
            [
                calls.Completion(as_completion(sample.text, row["prompt"]), sample.token_ids, sample.answer)
                for sample in samples
            ]
            for row, samples in zip(rows, self._sampling(rows, context), strict=True)
        ]
        scored = [
            [reward for reward in rewards if reward is not None]
            for rewards in calls.judge_groups(self._judge, rows, groups, JudgeLog().keywords)
        ]
        return [stdev(rewards) if rewards[1:] else None for rewards in scored]
