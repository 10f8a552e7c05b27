"""A round of groups, sampled or picked, at the start of an epoch."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets
from tqdm.auto import tqdm

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows, take
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed, digest, stream
from curri_plugins.base.text import as_completion
from curri_plugins.curriculum.schedule import Stage
from curri_plugins.models.weights.fingerprint import checksum, fingerprint
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling.groups import SIDES, Group, JudgedGroups
from curri_plugins.sampling.prompts import Prompts
from curri_plugins.sampling.rounds import RoundFile, read_groups
from curri_plugins.sampling.scale import AUTO
from curri_plugins.training import compat
from curri_plugins.training.batches.sampled import SampledSource
from curri_plugins.training.batches.source import AroundSampling, Preempted
from curri_plugins.training.config import RunConfig
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup

_ROUND_FILE = "round.jsonl"
_TIES_THAT_ARE_NO_CHANCE = 64


class RoundSource(SampledSource):
    has_rounds = True

    def __init__(
        self,
        config: RunConfig,
        setup: Setup,
        selection: Selection,
        curriculum: Curriculum | None,
        around_sampling: AroundSampling,
    ) -> None:
        super().__init__(config, setup, selection, curriculum, around_sampling)
        self._epochs = int(config.resample_every)
        self._judge_key = ranks.on_main(config.online.judge.cache_key) if config.online else None
        self._is_shuffled = curriculum is None or selection.follows_rewards
        """Its schedule then holds the groups' places in the round, and not their rows, of which one may come again."""
        self._is_resumed = False
        self._number, self._steps = 0, range(0)
        self._groups: list[Group] = []
        """Those of the current round that can be trained on, with their replayed responses."""
        self._rows = np.zeros(0, np.int64)

    def start(self, steps: range) -> None:
        super().start(steps)
        if self.curriculum:
            self.curriculum.score_prompts()
            if self.selection.follows_rewards:
                self.curriculum.traverse_bins(steps, self._prompts.rows)
        if self._number:
            self._schedule_round()

    def begin_epoch(self, step: int) -> None:
        if self._steps.stop <= step < self.setup.timeline.max_steps:
            with self._around_sampling():
                self._sample(step)
                if self.curriculum:
                    self.curriculum.forget_pairs()
                self._schedule_round()
        self._examples = self._feed.examples(JudgedGroups(self._groups), self.setup.order_seed, self._number)
        self._serve_epoch(step)

    def stage_at(self, step: int) -> Stage | None:
        stage = super().stage_at(step)
        return replace(stage, rows=self._rows) if stage and self._is_shuffled else stage

    def ends_round(self, step: int) -> bool:
        return step + 1 == self._steps.stop

    def state_dict(self) -> files.Record:
        return super().state_dict() | {
            "rounds": {"number": self._number, "steps": [self._steps.start, self._steps.stop]}
        }

    def large_files(self) -> dict[str, Path]:
        current = {_ROUND_FILE: RoundFile(self._folder, self._number).path} if self._number else {}
        return super().large_files() | current

    def restore(self, state: files.Record, folder: Path) -> None:
        super().restore(state, folder)
        self._is_resumed, number, steps = True, state["rounds"]["number"], range(*state["rounds"]["steps"])
        if not number:
            return
        if steps != self._steps_from(steps.start):
            raise CurriError(
                f"The checkpoint was made with other settings: its round ends at step {steps.stop}, which "
                "max_steps or num_train_epochs now changes. Resume with the same ones."
            )
        self._begin(number, steps, read_groups(folder / _ROUND_FILE))
        if self.setup.log.writes:
            files.link(folder / _ROUND_FILE, RoundFile(self._folder, number).path)

    def _indices(self, step: int, rows: Rows) -> Rows:
        return super()._indices(step, rows if self._is_shuffled else np.searchsorted(self._rows, rows))

    def _steps_from(self, step: int) -> range:
        """What is left, from `step` on, of the round that holds it."""
        timeline = self.setup.timeline
        return range(step, min(timeline.span(step, self._epochs).stop, timeline.max_steps))

    def _sample(self, step: int) -> None:
        setup, steps = self.setup, self._steps_from(step)
        number = step // (self._epochs * setup.timeline.epoch_steps) + 1
        # A round that is cut short has no use for more groups than its steps take.
        needed = min(int(setup.timeline.step_sizes(steps).sum()), len(self._prompts))
        if self.selection.follows_rewards:
            rows = self.selection.ask(step, needed)
        else:
            rows = self._prompts.rows[
                stream(setup.order_seed, "round", number).permutation(len(self._prompts))[:needed]
            ]
        groups = self._collect(number, self._prompts.take(rows))
        results = self._results(groups)
        if self.selection.follows_rewards:
            self.selection.report(results)
        if rewards := setup.rewards:
            rewards.add(step, results, is_round=True)
            if step == 0 and not setup.scale.prompts and len(groups) >= _TIES_THAT_ARE_NO_CHANCE:
                raise CurriError(f"In the first round, {rewards.why_tied()}")
        self._begin(number, steps, groups)
        self._report(step, groups)

    def _begin(self, number: int, steps: range, groups: list[Group]) -> None:
        self._advance(groups)
        self._number, self._steps = number, steps
        scored = (self._replay.joined(group) for group in groups if group.is_scored)
        self._groups = sorted(scored, key=lambda group: group.row)
        self._rows = np.array([group.row for group in self._groups])

    def _collect(self, number: int, prompts: Prompts) -> list[Group]:
        setup, settings = self.setup, self._settings
        round, file = self._round(number), RoundFile(self._folder, number)
        rollout = settings.open(round, prompts)
        key = self._key(prompts, checksum(setup.model))
        older = [self._key(prompts, fingerprint(setup.model))] if ranks.on_main(file.may_have_older_key) else []
        is_same_judge = self._is_resumed or self._judge_key is not None or not self._config.online
        can_salvage = is_same_judge and not any(map(_has_to_see_every_group, settings.plugins))
        # A finished file has only the pairs that were picked, and the scale goes by all the responses.
        also_finished = self._is_resumed and setup.scale.is_fixed
        groups = ranks.on_main(lambda: file.salvage([key, *older], also_finished) if can_salvage else [])
        if groups:
            ranks.notify(
                f"Round {number}: reusing {len(groups):,} {self._things} that were judged before the run stopped."
            )
        setup.log.write(file.begin, key, groups)
        bar = tqdm(desc=f"Sampling round {number}", total=len(prompts), initial=len(groups), disable=ranks.index())
        with bar, closing(rollout(prompts[len(groups) :])) as chunks:
            for chunk in chunks:
                setup.log.write(file.add, key, chunk)
                groups += chunk
                bar.update(len(chunk))
                if len(groups) < len(prompts) and compat.is_preempted():
                    raise Preempted
        setup.scale.observe(group.rewards for group in groups)
        self._fix_scale()
        groups = settings.pair_up(round, prompts, groups)
        setup.log.write(file.finish, key, groups)
        if not any(group.is_scored for group in groups):
            raise CurriError(f"The judge scored no pair of round {number}: it returned only None or NaN.")
        return groups

    def _key(self, prompts: Prompts, policy: str) -> str:
        """Of all that the round's groups depend on."""
        setup, settings = self.setup, self._describe_settings() | ({"groups": True} if self._config.groups else {})
        weights = [policy, setup.log.metrics.get("reference_updates")]
        if not self._config.online:
            data = [setup.fingerprint.tokens, setup.hash_scores(), setup.args.max_length, prompts.rows.tolist()]
            return digest(settings, setup.args.seed, weights, data)
        asked = [(prompt.row, prompt.ids, prompt.token_budget) for prompt in prompts]
        return digest(settings, self._judge_key, setup.args.seed, weights, asked)

    def _describe_settings(self) -> dict[str, Any]:
        """With the scale that a resumed run has taken from its checkpoint."""
        described, setting = self._settings.describe(), self.setup.scale.setting
        return described | {"reward_scale": setting} if described["reward_scale"] == AUTO and setting else described

    def _report(self, step: int, groups: list[Group]) -> None:
        number, summary = self._number, self._record(self._number, step, groups)
        counts = {"ties": "ties", "identical": "of identical responses", "empty_responses": "empty responses"}
        counts["replayed"] = "responses from earlier rounds"
        others = "".join(f", {summary[name]:,} {what}" for name, what in counts.items() if summary.get(name))
        mixing = f" {summary['mixed_share']:.0%} were drawn from a mix of the policy and the reference."
        if not summary["mixed_share"]:
            mixing = " Mix-P was on-policy in this round: the policy still equals the reference."
        ranks.notify(
            f"Round {number}: {len(groups):,} {self._things}, mean reward {summary['reward']:.3f}{others}."
            + (mixing if self._settings.sampler.traits.mixes else "")
        )
        if unscored := summary["unscored"]:
            ranks.warn(f"Round {number}: {unscored:,} unscored {self._things} were left out; others fill their places.")
        self._warn_if_cut_off(summary["truncated_share"])
        is_only_round = number == 1 and self._steps.stop == self.setup.timeline.max_steps
        if is_only_round and self.selection.follows_rewards:
            ranks.warn(
                "The run has one round, whose prompts are chosen before any reward is known, so the curriculum only "
                "shuffles. Use resample_every='step', or train for more epochs."
            )
        if is_only_round and self._settings.uses_reference and not summary["mixed_share"]:
            ranks.warn(
                "The run has one round, and at its start the policy equals the reference, so no pair is really mixed: "
                "the reference has no say in it. Train for more epochs than resample_every."
            )

    def _schedule_round(self) -> None:
        if self.curriculum and not self._is_shuffled:
            self.curriculum.score_pairs(self._as_dataset(self.curriculum.pair_columns))
            self.curriculum.traverse(self._steps, self._rows, self._number)
        else:
            seed = derive_seed(self.setup.order_seed, self._number)
            self.selection.shuffle(np.arange(len(self._rows)), self._steps, seed)

    def _as_dataset(self, wanted: Sequence[str] | None) -> Dataset:
        """The round as pair scorers see it, in the `wanted` columns or in all. A group's pair is its extremes."""
        makers: dict[str, Callable[[Group], Any]] = {}
        for index, side in enumerate(SIDES):
            makers |= _side_columns(side, index)
        if self._config.groups:
            makers["scores"] = lambda group: group.rewards
            makers["responses"] = lambda group: [as_completion(each.text, group.prompt) for each in group.responses]
        names = [name for name in makers if wanted is None or name in (*wanted, "score_chosen")]
        own = Dataset.from_dict({name: [*map(makers[name], self._groups)] for name in names})
        dataset = self.setup.dataset
        kept = [name for name in dataset.column_names if name not in makers and (wanted is None or name in wanted)]
        if not kept:
            return own
        others = take(dataset.select_columns(kept), [group.row for group in self._groups], keep_in_memory=True)
        return concatenate_datasets([others, own], axis=1)


def _side_columns(side: str, index: int) -> dict[str, Callable[[Group], Any]]:
    return {
        side: lambda group: as_completion(group.extremes[index].text, group.prompt),
        f"{side}_ids": lambda group: list(group.extremes[index].token_ids),
        f"score_{side}": lambda group: group.extremes[index].reward,
    }


def _has_to_see_every_group(plugin: Plugin) -> bool:
    """To end up in the state that it would have had. Naming sources is done again for all prompts anyway."""
    only_names_sources = plugin.kind == "pair_sampler" and not (plugin.traits.pick or plugin.traits.redraw)
    return plugin.traits.state_dict is not None and not only_names_sources
