"""Fresh groups for every optimizer step, in place of the batches that the trainer has loaded."""

import dataclasses
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError
from curri_plugins.sampling.groups import Group, JudgedGroups
from curri_plugins.sampling.prompts import Prompt
from curri_plugins.training.batches.sampled import SampledSource
from curri_plugins.training.batches.source import AroundSampling, Supplied
from curri_plugins.training.config import RunConfig
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup

_ATTEMPTS = 3
_PROMPTS_FOR_SCALE = 256


class StepSource(SampledSource):
    """A step's new responses follow from its number, its prompts and the weights."""

    def __init__(
        self,
        config: RunConfig,
        setup: Setup,
        selection: Selection,
        curriculum: Curriculum | None,
        around_sampling: AroundSampling,
    ) -> None:
        super().__init__(config, setup, selection, curriculum, around_sampling)
        self._path = self._folder / "steps.jsonl"
        self._totals = Counter[str]()
        self._sampled_step: int | None = None
        self._held = ExitStack()

    def start(self, steps: range) -> None:
        super().start(steps)
        self.setup.log.write(self._drop_later_groups)
        if self._config.online:
            self._held.enter_context(self._config.online.judge.traits.in_steady_use())
        if self.curriculum:
            self.curriculum.traverse_run(steps, self._prompts.rows)
        else:
            self.selection.shuffle(self._prompts.rows, steps, self.setup.order_seed)

    def begin_epoch(self, step: int) -> None:
        self._serve_epoch(step, can_read_ahead=False)

    def supply(self, step: int, rows: Rows | None, loaded: list[Any]) -> Supplied:
        assert rows is not None
        self._sampled_step = step
        with self._around_sampling():
            groups = self._sample(step, [*map(self._prompts.load, rows.tolist())])
        sampled = self._results(self._latest)
        examples = self._feed.examples(JudgedGroups(groups), self.setup.order_seed, step)
        return dataclasses.replace(self._of_groups([examples[index] for index in range(len(groups))]), sampled=sampled)

    def will_sample_again(self, step: int) -> bool:
        """After SIGTERM, a save can come between a step's sampling and its training."""
        return step == self._sampled_step

    def state_dict(self) -> files.Record:
        is_kept = self._replay.size and not self.will_sample_again(self.setup.state.global_step)
        return super().state_dict() | {
            "latest_groups": [group.to_record() for group in self._latest] if is_kept else []
        }

    def restore(self, state: files.Record, folder: Path) -> None:
        super().restore(state, folder)
        self._latest = [Group.from_record(record) for record in state["latest_groups"]]
        self.setup.log.forget("round", self.setup.state.global_step)

    def close(self) -> None:
        super().close()
        if self._settings.sampler.traits.mixes and self._totals["steps"] > 2 and not self._totals["mixed"]:
            ranks.warn(
                "Mix-P was on-policy throughout: the policy equalled the reference. "
                "If the reference moves at every step, move it less."
            )
        if unscored := self._totals["unscored"]:
            ranks.warn(f"{unscored:,} unscored {self._things} were left out; others filled their places.")

    def release(self) -> None:
        self._held.close()

    def _sample(self, step: int, prompts: list[Prompt]) -> list[Group]:
        repeats, groups = Counter[int](), list[Group]()
        # A step has few groups, so a judge that sometimes fails will at some step fail on all of them.
        for _ in range(_ATTEMPTS):
            numbered = []
            for prompt in prompts:
                numbered.append(dataclasses.replace(prompt, repeat=repeats[prompt.number]))
                repeats[prompt.number] += 1
            rollout = self._settings.open(round := self._round(step + 1), numbered)
            judged = [group for chunk in rollout(numbered) for group in chunk]
            self.setup.scale.observe(group.rewards for group in judged)
            groups += self._settings.pair_up(round, numbered, judged)
            if scored := [group for group in groups if group.is_scored]:
                break
        else:
            raise CurriError(f"The judge scored no pair of step {step + 1}, in {_ATTEMPTS} attempts.")
        if self.setup.scale.prompts >= _PROMPTS_FOR_SCALE and not self.setup.scale.is_fixed:
            self._fix_scale()
        self._advance(groups)
        self._log(step, groups)
        latest = groups[-len(prompts) :]
        filled = (group if group.is_scored else scored[index % len(scored)] for index, group in enumerate(latest))
        return [*map(self._replay.joined, filled)]

    def _log(self, step: int, groups: list[Group]) -> None:
        records = [{"step": step + 1, **group.to_record()} for group in groups]
        self.setup.log.write(files.append_lines, self._path, records)
        summary = self._record(step + 1, step, groups)
        self._totals["mixed"] += sum(group.mixed for group in groups)
        self._totals.update(steps=1, unscored=summary["unscored"], truncated_share=summary["truncated_share"])
        self._warn_if_cut_off(self._totals["truncated_share"] / self._totals["steps"])

    def _drop_later_groups(self) -> None:
        step = self.setup.state.global_step
        kept = files.iter_lines(self._path) if step and self._path.exists() else ()
        files.write_lines(self._path, (record for record in kept if record["step"] <= step))
