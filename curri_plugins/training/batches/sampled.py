"""What sampling by the round and by the step have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from curri_plugins.base import files, ranks
from curri_plugins.curriculum.bins import find_first_copies
from curri_plugins.curriculum.signal import gives_gradient
from curri_plugins.judges.resolve import JudgeLog
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.sampling import stored
from curri_plugins.sampling.groups import Group, ReplayBuffer, summarise
from curri_plugins.sampling.prompts import to_pick_from
from curri_plugins.sampling.rounds import Round
from curri_plugins.training.batches.loader import Feed
from curri_plugins.training.batches.source import AroundSampling, GroupSource
from curri_plugins.training.config import RunConfig
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup

_REPLAY = "replay"
_TOO_MANY_CUT_OFF = 0.2
_LOGGED = ("reward", "mixed_share", "truncated_share", "effective_sample_size")


class SampledSource(GroupSource):
    _feed: Feed

    def __init__(
        self,
        config: RunConfig,
        setup: Setup,
        selection: Selection,
        curriculum: Curriculum | None,
        around_sampling: AroundSampling,
    ) -> None:
        assert config.sampling is not None
        feed = Feed(setup.loader, config.groups, labels_pairs=config.sampling.changes_loss)
        super().__init__(setup, selection, curriculum, feed)
        self._config, self._settings, self._around_sampling = config, config.sampling, around_sampling
        self._stored: stored.StoredGroups | None = None
        if config.online:
            judge = config.online.judge
            selection.check_followed_reward(judge.traits.part_names or [judge.name])
            self._prompts = config.online.find_prompts(setup.dataset, setup.models, setup.args.max_length)
        else:
            self._stored = stored.for_each_row(setup.dataset, setup.chat_tokenizer)
            self._prompts = to_pick_from(setup.dataset, self._stored, setup.args.max_length)
        self._judge_log = JudgeLog(setup.state)
        self._folder = setup.log.folder / "rounds"
        self._things = "groups" if config.groups else "pairs"
        size = config.groups.replay_size if config.groups else 0
        self._replay = ReplayBuffer(size, setup.log.folder / _REPLAY, setup.log.appends)
        self._latest: Sequence[Group] = ()
        """The latest round's. They join the replay buffer only when the next is in hand, since it may be cut short."""

    def start(self, steps: range) -> None:
        setup = self.setup
        if setup.rewards and not self.curriculum:  # A curriculum starts this count itself.
            setup.rewards.count_rows(setup.dataset, find_first_copies(setup.dataset), setup.state.global_step)
        if self._stored is not None:
            self.setup.scale.observe(self._stored.scores())
        if self._stored is not None or self.setup.scale.is_fixed:
            self._fix_scale()

    def close(self) -> None:
        self._fix_scale()

    def state_dict(self) -> files.Record:
        return {"replay": [path.name for path in self._replay.seal()]}

    def large_files(self) -> dict[str, Path]:
        return {f"{_REPLAY}/{path.name}": path for path in self._replay.seal()}

    def restore(self, state: files.Record, folder: Path) -> None:
        segments = [folder / _REPLAY / name for name in state["replay"]]
        ranks.on_each(lambda: self._replay.restore(segments))

    def _round(self, number: int) -> Round:
        setup, keeps_groups = self.setup, self._config.groups is not None
        return Round(setup.models, setup.args.seed, number, setup.args.beta, setup.scale, self._judge_log, keeps_groups)

    def _results(self, groups: Sequence[Group]) -> list[RowResult]:
        """Returns a result for each sampled group. Stored responses say nothing about the model, so they get none."""
        if not (online := self._config.online):
            return []
        results = []
        for group in groups:
            rewards = list(group.candidate_rewards or group.rewards)
            by_function = group.rewards_by_judge or {online.judge.name: rewards}
            results.append(RowResult(group.row, None, None, rewards, by_function, gives_gradient(rewards)))
        return results

    def _advance(self, groups: Sequence[Group]) -> None:
        earlier, self._latest = self._latest, groups
        if self._replay.size:
            ranks.on_each(lambda: self._replay.add(earlier))

    def _record(self, number: int, step: int, groups: Sequence[Group]) -> dict[str, Any]:
        summary, log = summarise(groups), self.setup.log
        if self._config.groups:
            summary["replayed"] = sum(self._replay.joined(group).replayed for group in groups)
        log.event("round", step, round=number, **summary)
        log.metrics |= {"round": number}
        log.judged |= self._judge_log.take_metrics()
        log.metrics.pop("effective_sample_size", None)
        log.metrics |= {name: summary[name] for name in _LOGGED if name in summary}
        return summary

    def _warn_if_cut_off(self, share: float) -> None:
        if share > _TOO_MANY_CUT_OFF and (online := self._config.online):
            ranks.warn(
                f"More than {_TOO_MANY_CUT_OFF:.0%} of the responses were cut off before their end token (see "
                f"curri/truncated_share). Raise max_new_tokens={online.max_new_tokens}, or set missing_eos_penalty."
            )
