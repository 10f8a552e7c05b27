"""The source that samples or picks a round of groups at the start of an epoch, and trains on it for whole epochs."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets
from tqdm.auto import tqdm
from transformers import TrainerControl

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
from curri_plugins.training.component import CheckpointFiles, RunContext
from curri_plugins.training.features.rewards import RewardRecord
from curri_plugins.training.features.sampling import SampledSource

_ROUND_FILE = "round.jsonl"
# If a first round of at least this many prompts has only ties, that is no chance, and the run raises.
_MIN_PROMPTS_ALL_TIED = 64
# The counts of a round that its notice mentions, with their words.
_COUNTS = {
    "ties": "ties",
    "identical": "of identical responses",
    "empty_responses": "empty responses",
    "replayed": "responses from earlier rounds",
}


class _Preempted(Exception):
    """SIGTERM came during sampling. What was judged until then is in the round's file."""


class RoundSource(SampledSource):
    """Samples a round when the previous one is used up. The curriculum traverses each round on its own."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        online = run.config.online
        self._epochs = int(run.config.resample_every)
        self._judge_key = ranks.on_main(online.judge.cache_key) if online else None
        self._is_shuffled = self._curriculum is None or self._selection.follows_rewards
        """Whether the round is shuffled. If so, the schedule holds positions in the round, since rows may repeat."""
        self._is_resumed = False
        self._number = 0
        self._steps = range(0)
        self._groups: list[Group] = []
        """The round's groups that can be trained on, with their replayed responses, in the order of their rows."""
        self._rows = np.zeros(0, np.int64)

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.has_rounds

    def start(self) -> None:
        super().start()
        if self._curriculum:
            self._curriculum.score_prompts()
            if self._selection.follows_rewards:
                self._curriculum.traverse_bins(self._planned_steps, self._prompts.rows)
        if self._number:
            self._schedule_round()

    def before_epoch(self, control: TrainerControl) -> None:
        run = self.run
        if self._steps.stop <= run.state.global_step < run.timeline.max_steps:
            try:
                with run.around_sampling():
                    self._sample(run.state.global_step)
                    if self._curriculum:
                        self._curriculum.forget_pairs()
                    self._schedule_round()
            except _Preempted:
                run.data.loader.set_sampler([])
                control.should_training_stop = True
                return
        self._examples = self._feed.examples(JudgedGroups(self._groups), run.order_seed, self._number)
        self._serve_epoch()

    def stage_at(self, step: int) -> Stage:
        stage = super().stage_at(step)
        return replace(stage, rows=self._rows) if self._is_shuffled else stage

    def ends_round(self, step: int) -> bool:
        return step + 1 == self._steps.stop

    def state_dict(self) -> files.Record:
        rounds = {"number": self._number, "steps": [self._steps.start, self._steps.stop]}
        return super().state_dict() | {"rounds": rounds}

    def checkpoint_files(self) -> CheckpointFiles:
        current = {_ROUND_FILE: RoundFile(self._folder, self._number).path} if self._number else {}
        return {**super().checkpoint_files(), **current}

    def restore(self, state: files.Record, folder: Path) -> None:
        super().restore(state, folder)
        self._is_resumed = True
        number = state["rounds"]["number"]
        steps = range(*state["rounds"]["steps"])
        if not number:
            return
        if steps != self._rest_of_round(steps.start):
            raise CurriError(
                f"The checkpoint was made with other settings: its round ends at step {steps.stop}, which "
                "max_steps or num_train_epochs now changes. Resume with the same ones."
            )
        self._begin_round(number, steps, read_groups(folder / _ROUND_FILE))
        if self.run.log.writes:
            files.link(folder / _ROUND_FILE, RoundFile(self._folder, number).path)

    def _indices(self, step: int, rows: Rows) -> Rows:
        return super()._indices(step, rows if self._is_shuffled else np.searchsorted(self._rows, rows))

    def _rest_of_round(self, step: int) -> range:
        timeline = self.run.timeline
        return range(step, min(timeline.span(step, self._epochs).stop, timeline.max_steps))

    def _sample(self, step: int) -> None:
        run = self.run
        steps = self._rest_of_round(step)
        number = step // (self._epochs * run.timeline.epoch_steps) + 1
        # A round that is cut short has no use for more groups than its steps take.
        needed = min(int(run.timeline.step_sizes(steps).sum()), len(self._prompts))
        if self._selection.follows_rewards:
            rows = self._selection.ask(step, needed)
        else:
            order = stream(run.order_seed, "round", number).permutation(len(self._prompts))
            rows = self._prompts.rows[order[:needed]]
        groups = self._collect(number, self._prompts.take(rows))
        results = self._results(groups)
        if self._selection.follows_rewards:
            self._selection.report(results)
        if rewards := run.find(RewardRecord):
            rewards.add(step, results, is_round=True)
            if step == 0 and not run.scale.prompts and len(groups) >= _MIN_PROMPTS_ALL_TIED:
                raise CurriError(f"In the first round, {rewards.why_tied()}")
        self._begin_round(number, steps, groups)
        self._report(step, groups)

    def _begin_round(self, number: int, steps: range, groups: list[Group]) -> None:
        self._advance_replay(groups)
        self._number = number
        self._steps = steps
        scored = (self._replay.joined(group) for group in groups if group.is_scored)
        self._groups = sorted(scored, key=lambda group: group.row)
        self._rows = np.array([group.row for group in self._groups])

    def _collect(self, number: int, prompts: Prompts) -> list[Group]:
        """Sample and judge the round. Each chunk is written as it is judged, so that a stop loses little."""
        run = self.run
        round = self._round(number)
        file = RoundFile(self._folder, number)
        rollout = self._settings.open(round, prompts)
        key = self._key(prompts, checksum(run.model))
        groups = self._salvage(file, prompts, key)
        if groups:
            ranks.notify(
                f"Round {number}: reusing {len(groups):,} {self._unit} that were judged before the run stopped."
            )
        run.log.write(file.begin, key, groups)
        bar = tqdm(desc=f"Sampling round {number}", total=len(prompts), initial=len(groups), disable=ranks.index())
        with bar, closing(rollout(prompts[len(groups) :])) as chunks:
            for chunk in chunks:
                run.log.write(file.add, key, chunk)
                groups += chunk
                bar.update(len(chunk))
                if len(groups) < len(prompts) and compat.is_preempted():
                    raise _Preempted
        run.scale.observe(group.rewards for group in groups)
        self._fix_scale()
        groups = self._settings.pair_up(round, prompts, groups)
        run.log.write(file.finish, key, groups)
        if not any(group.is_scored for group in groups):
            raise CurriError(f"The judge scored no pair of round {number}: it returned only None or NaN.")
        return groups

    def _salvage(self, file: RoundFile, prompts: Prompts, key: str) -> list[Group]:
        """Return the groups that an interrupted run judged for this very round, if they can be reused."""
        run = self.run
        keys = [key]
        if ranks.on_main(file.may_have_older_key):
            keys.append(self._key(prompts, fingerprint(run.model)))
        is_same_judge = self._is_resumed or self._judge_key is not None or not run.config.online
        if not is_same_judge or any(map(_must_see_every_group, self._settings.plugins)):
            return []
        # A finished file has only the pairs that were picked, and the scale is computed from all the responses.
        also_finished = self._is_resumed and run.scale.is_fixed
        return ranks.on_main(lambda: file.salvage(keys, also_finished))

    def _key(self, prompts: Prompts, policy_hash: str) -> str:
        """Return a hash of everything that the round's groups depend on."""
        run = self.run
        settings = self._settings.describe()
        if settings["reward_scale"] == AUTO and run.scale.setting:  # A resumed run has its checkpoint's scale.
            settings = settings | {"reward_scale": run.scale.setting}
        if run.config.groups:
            settings = settings | {"groups": True}
        weights = [policy_hash, run.log.metrics.get("reference_updates")]
        if not run.config.online:
            data = [run.data.fingerprint.tokens, run.data.hash_scores(), run.data.max_length, prompts.rows.tolist()]
            return digest(settings, run.args.seed, weights, data)
        asked = [(prompt.row, prompt.ids, prompt.token_budget) for prompt in prompts]
        return digest(settings, self._judge_key, run.args.seed, weights, asked)

    def _report(self, step: int, groups: list[Group]) -> None:
        number = self._number
        summary = self._log_round(number, step, groups)
        counts = "".join(f", {summary[name]:,} {words}" for name, words in _COUNTS.items() if summary.get(name))
        notice = f"Round {number}: {len(groups):,} {self._unit}, mean reward {summary['reward']:.3f}{counts}."
        if self._settings.sampler.traits.mixes and summary["mixed_share"]:
            notice += f" {summary['mixed_share']:.0%} were drawn from a mix of the policy and the reference."
        elif self._settings.sampler.traits.mixes:
            notice += " Mix-P was on-policy in this round: the policy still equals the reference."
        ranks.notify(notice)
        if unscored := summary["unscored"]:
            ranks.warn(
                f"Round {number}: {unscored:,} unscored {self._unit} were left out, because the judge returned None "
                "or NaN. Others replace them."
            )
        self._warn_if_truncated(summary["truncated_share"])
        is_only_round = number == 1 and self._steps.stop == self.run.timeline.max_steps
        if is_only_round and self._selection.follows_rewards:
            ranks.warn(
                "The run has one round, whose prompts are chosen before any reward is known, so the curriculum only "
                "shuffles. Use resample_every='step', or train for more epochs."
            )
        if is_only_round and self._settings.uses_reference and not summary["mixed_share"]:
            ranks.warn(
                "The run has one round, and at its start the policy equals the reference, so mixing their logits has "
                "no effect. Train for more epochs than resample_every."
            )

    def _schedule_round(self) -> None:
        if self._curriculum and not self._is_shuffled:
            self._curriculum.score_pairs(self._as_dataset(self._curriculum.pair_columns))
            self._curriculum.traverse_grid(self._steps, self._rows, self._number)
        else:
            seed = derive_seed(self.run.order_seed, self._number)
            self._selection.shuffle(np.arange(len(self._rows)), self._steps, seed)

    def _as_dataset(self, wanted: Sequence[str] | None) -> Dataset:
        """Return the round for a pair scorer, in the `wanted` columns or in all. A group's pair is its extremes."""
        makers: dict[str, Callable[[Group], Any]] = {}
        for index, side in enumerate(SIDES):
            makers |= _side_columns(side, index)
        if self.run.config.groups:
            makers["scores"] = lambda group: group.rewards
            makers["responses"] = lambda group: [as_completion(each.text, group.prompt) for each in group.responses]
        names = [name for name in makers if wanted is None or name in (*wanted, "score_chosen")]
        sampled = Dataset.from_dict({name: [makers[name](group) for group in self._groups] for name in names})
        dataset = self.run.data.rows
        kept = [name for name in dataset.column_names if name not in makers and (wanted is None or name in wanted)]
        if not kept:
            return sampled
        others = take(dataset.select_columns(kept), [group.row for group in self._groups], keep_in_memory=True)
        return concatenate_datasets([others, sampled], axis=1)


def _side_columns(side: str, index: int) -> dict[str, Callable[[Group], Any]]:
    return {
        side: lambda group: as_completion(group.extremes[index].text, group.prompt),
        f"{side}_ids": lambda group: list(group.extremes[index].token_ids),
        f"score_{side}": lambda group: group.extremes[index].reward,
    }


def _must_see_every_group(plugin: Plugin) -> bool:
    """Return whether the plugin's state would be wrong if some groups were reused without calling it."""
    # A sampler that only names the sources is asked again for all prompts anyway.
    only_names_sources = plugin.kind == "pair_sampler" and not (plugin.traits.pick or plugin.traits.redraw)
    return plugin.traits.state_dict is not None and not only_names_sources
