"""Notices when one reward function breaks the ties of another, so that the curriculum has nothing to skip."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from curri_plugins.curriculum.signal import finite, has_signal, is_tied
from curri_plugins.plugins.protocols import RowResult

# Prompts that a function must have scored before its share of ties is trusted.
MIN_PROMPTS = 32
# Share of a function's prompts on which another breaks its tie. Below this, following it would save few samples.
MIN_HIDDEN_SHARE = 0.25
# Share of a function's prompts on which its rewards differ. Below this, following it would skip nearly everything.
MIN_UNTIED_SHARE = 0.05


@dataclass
class TieCounts:
    """Counts prompts for each reward function, by name."""

    scored: dict[str, int] = field(default_factory=dict)
    untied: dict[str, int] = field(default_factory=dict)
    hidden: dict[str, int] = field(default_factory=dict)
    """The prompts on which the function tied, but the other functions still gave the loss a gradient."""
    has_suggested: bool = False

    def add(self, results: Sequence[RowResult]) -> None:
        for result in results:
            if len(result.rewards_by_function) < 2:
                continue
            for name, rewards in result.rewards_by_function.items():
                if len(finite(rewards)) < 2:
                    continue
                tied = is_tied(finite(rewards))
                self.scored[name] = self.scored.get(name, 0) + 1
                self.untied[name] = self.untied.get(name, 0) + (not tied)
                self.hidden[name] = self.hidden.get(name, 0) + (tied and has_signal(result))

    def take_suggestion(self) -> str | None:
        """Returns the advice to set the option `reward`, once in a run, as soon as the counts support it."""
        names = [name for name in self.scored if self._is_worth_following(name)]
        if self.has_suggested or not names:
            return None
        self.has_suggested = True
        # A check of the format is soon mastered, so the function that differs most often is the likeliest task.
        name = max(names, key=self.untied.__getitem__)
        selector = json.dumps({"name": "learnability", "reward": name})
        return (
            f"The reward function {name!r} tied on {self.hidden[name]:,} of {self.scored[name]:,} prompts where "
            "another reward function broke the tie, so the curriculum keeps sampling them. If it measures the task, "
            f"pass selector={selector} to choose prompts by it alone."
        )

    def _is_worth_following(self, name: str) -> bool:
        scored = self.scored[name]
        is_hidden = self.hidden[name] >= MIN_HIDDEN_SHARE * scored
        return scored >= MIN_PROMPTS and is_hidden and self.untied[name] >= MIN_UNTIED_SHARE * scored
