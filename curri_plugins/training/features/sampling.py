"""`OnlineSamplingCallback` and `OfflineSamplingCallback`, and the source that samples for every step.

`rounds.py` has the source that samples once for one or several epochs.
"""

import copy
import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from transformers import TrainerControl

from curri_plugins.base import files, ranks
from curri_plugins.base.checks import takes
from curri_plugins.base.errors import CurriError
from curri_plugins.curriculum.bins import find_first_copies
from curri_plugins.curriculum.signal import gives_gradient
from curri_plugins.judges.resolve import JudgeLog, resolve_judge
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.plugins.resolve import Plugin, resolve
from curri_plugins.sampling import generators, stored
from curri_plugins.sampling.groups import Group, JudgedGroups, summarise
from curri_plugins.sampling.length_limit import MAX_MEASURED_TOKENS
from curri_plugins.sampling.online import OnlineConfig
from curri_plugins.sampling.prompts import Prompt, prompts_with_responses
from curri_plugins.sampling.replay import ReplayBuffer
from curri_plugins.sampling.rounds import OfflineConfig, Round, SamplingConfig
from curri_plugins.sampling.scale import AUTO
from curri_plugins.settings import OfflineSamplingSettings, OnlineSamplingSettings, SamplingDefaults
from curri_plugins.training import checks
from curri_plugins.training.adapter import Capability
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import CheckpointFiles, RunContext, Step
from curri_plugins.training.config import RunConfig
from curri_plugins.training.features.rewards import RewardRecord
from curri_plugins.training.features.source import Feed, Source
from curri_plugins.training.loss.forward import check_loss_settings

# The defaults of `OnlineSamplingCallback` without `AutoCallback`, which are those of the Mix-P paper.
_PAPER_DEFAULTS = SamplingDefaults("mix_p", candidates=2, resample_every="epoch", max_new_tokens=128, temperature=0.7)
# The samplers that take their number of responses from the `SamplingDefaults`.
_SAMPLERS_OF_ANY_SIZE = ("on_policy", "mix_p")

_REPLAY_FOLDER = "replay"
# The figures of a round that are also logged as metrics.
_LOGGED = ("reward", "mixed_share", "truncated_share", "effective_sample_size")
# The run warns if more than this share of the responses have no end token.
_MAX_TRUNCATED_SHARE = 0.2
# A step has few groups, so a judge that sometimes fails will at some step fail on all. It gets so many attempts.
_ATTEMPTS = 3
# When each step samples, the reward scale is fixed after this many prompts whose rewards differ.
_PROMPTS_FOR_SCALE = 256


class _SamplingCallback(CurriCallback):
    """Base class of `OnlineSamplingCallback` and `OfflineSamplingCallback`."""

    needs = Capability.REPLACE_LOSS

    _config: SamplingConfig

    def _set_up(
        self, sampler: Plugin, settings: OnlineSamplingSettings | OfflineSamplingSettings, resample_every: int | str
    ) -> None:
        self._resample_every = 1 if resample_every == "epoch" else resample_every
        self._label_options: dict[str, Any] = {} if settings.labels == "soft" else {"labels": settings.labels}
        self._reward_scale: float | str = sampler.traits.reward_margin or AUTO
        if settings.reward_scale and settings.reward_scale != AUTO:
            if settings.labels == "hard" and not sampler.traits.reads_reward_scale:
                raise CurriError("reward_scale has no effect on labels='hard'. Remove it, or choose other labels.")
            self._reward_scale = settings.reward_scale
            self._label_options["reward_scale"] = settings.reward_scale

    def check_trainer(self, trainer: Any) -> None:
        args = trainer.args
        checks.check_reference_not_synced(type(self).__name__, args)
        checks.check_nothing_precomputed(type(self).__name__, args)
        if self._config.labels == "soft":
            check_loss_settings(args, "labels='soft'", "labels='sampled'", allows_variants=True)
        if self._config.weighs_loss:
            check_loss_settings(args, "weigh_loss=True", "weigh_loss=False", allows_variants=False)

    def configure(self, config: RunConfig) -> None:
        config.claim_labels(self)
        config.sampling = self._config
        config.resample_every = self._resample_every
        config.label_options = self._label_options
        if self._config.uses_reference:
            config.reference_users.append(type(self).__name__)


class OnlineSamplingCallback(_SamplingCallback):
    """Train on responses that are sampled and judged during the run.

    Beside `AutoCallback`, it samples four responses per prompt from the policy at every step. Alone, its defaults are
    the Mix-P of "The Crucial Role of Samplers in Online Direct Preference Optimization" (arXiv 2409.19605).

    Example:
        ```python
        callbacks = [OnlineSamplingCallback(judge="my/reward-model"), AutoCallback()]
        trainer = DPOTrainer(model, args=args, train_dataset=online_dataset(prompts), callbacks=callbacks)
        ```
    """

    _config: OnlineConfig

    @takes(OnlineSamplingSettings, options="of the sampler, as in `OnlineSamplingCallback(judge=..., mix_ratio=1.0)`")
    def __init__(self, settings: OnlineSamplingSettings, **options: Any) -> None:
        super().__init__(settings.ref_model)
        self.settings = dataclasses.replace(settings, ref_model=None)
        self._options = options
        self._sampler = resolve("pair_sampler", settings.sampler or _PAPER_DEFAULTS.sampler, **options)
        self._generator = resolve("generator", settings.generator)
        if settings.sampler:  # Otherwise `AutoCallback` may still choose another.
            generators.check_is_used(self._generator, self._sampler)
        if self._sampler.traits.proposals and (settings.top_k or settings.top_p):
            raise CurriError(
                f"With top_k or top_p, the policy never proposes some responses that a mixed source has, so the "
                f"{self._sampler} cannot reach it. Remove them, or use sampler='mix_p'."
            )
        self.judge = resolve_judge(settings.judge)  # This comes late, since it may load a model.
        self._use_defaults(_PAPER_DEFAULTS)

    def with_defaults(self, defaults: SamplingDefaults) -> Self:
        """Return a copy in which `defaults` fill the settings that the user has left unset."""
        changed = copy.copy(self)
        changed._use_defaults(defaults)
        return changed

    def configure(self, config: RunConfig) -> None:
        generators.check_is_used(self._generator, self._config.sampler)
        super().configure(config)
        config.measures_length = self._measures_length

    @property
    def pairs_only_setting(self) -> str | None:
        """A setting of this callback that has no meaning for groups, if it has one."""
        if self._config.weighs_loss:
            return "weigh_loss=True"
        return "labels='sampled'" if self._config.labels == "sampled" else None

    def check_trainer(self, trainer: Any) -> None:
        super().check_trainer(trainer)
        if isinstance(self.settings.max_new_tokens, int):
            checks.check_leaves_room_for_prompt(self.settings.max_new_tokens, trainer.args.max_length)

    def _use_defaults(self, defaults: SamplingDefaults) -> None:
        settings = self.settings
        sampler = self._choose_sampler(defaults)
        self._set_up(sampler, settings, settings.resample_every or defaults.resample_every)
        limit = settings.max_new_tokens or defaults.max_new_tokens
        self._measures_length = limit == AUTO
        self._config = OnlineConfig(
            sampler=sampler,
            labels=settings.labels,
            reward_scale=self._reward_scale,
            generator=self._generator,
            max_new_tokens=limit if isinstance(limit, int) else MAX_MEASURED_TOKENS,
            decoding=Decoding(settings.temperature or defaults.temperature, settings.top_k, settings.top_p),
            missing_eos_penalty=settings.missing_eos_penalty,
            judge=self.judge,
        )

    def _choose_sampler(self, defaults: SamplingDefaults) -> Plugin:
        sampler = self._sampler
        has_mix_p_options = bool(self._options.keys() - {"candidates"})
        if self.settings.sampler is None and not has_mix_p_options:
            sampler = resolve("pair_sampler", defaults.sampler, **self._options)
        takes_default_size = sampler.entry and sampler.name in _SAMPLERS_OF_ANY_SIZE
        if takes_default_size and "candidates" not in sampler.options and defaults.candidates > 2:
            return resolve("pair_sampler", sampler.name, **sampler.options, candidates=defaults.candidates)
        return sampler


class OfflineSamplingCallback(_SamplingCallback):
    """Draw a new pair from each prompt's scored responses in every epoch. It needs no judge and samples no text.

    Example:
        ```python
        dataset = load_preferences("ranked.csv", pairs="list")
        trainer = DPOTrainer(model, args=args, train_dataset=dataset, callbacks=[OfflineSamplingCallback("mix_p")])
        ```
    """

    @takes(OfflineSamplingSettings, options='of the picker, as in `OfflineSamplingCallback("mix_r", weigh_loss=False)`')
    def __init__(self, settings: OfflineSamplingSettings, **options: Any) -> None:
        picker = resolve("pair_picker", settings.picker, **options)
        super().__init__(settings.ref_model)
        self._set_up(picker, settings, settings.resample_every)
        self._config = OfflineConfig(picker, settings.labels, self._reward_scale)


class SampledSource(Source):
    """Base class of the sources that sample in rounds or at every step."""

    _feed: Feed

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        config, data = run.config, run.data
        assert config.sampling is not None
        self._settings = config.sampling
        self._feed = Feed(data.loader, config.groups, labels_pairs=config.sampling.changes_loss)
        self._offline_groups: stored.StoredGroups | None = None
        if config.online:
            judge = config.online.judge
            self._selection.check_followed_reward(judge.traits.part_names or [judge.name])
            self._check_generator_keeps_up(config.online.generator)
            self._prompts = config.online.find_prompts(data.rows, run.models, data.max_length)
        else:
            self._offline_groups = stored.groups_by_row(data.rows, data.chat_tokenizer)
            self._prompts = prompts_with_responses(data.rows, self._offline_groups, data.max_length)
        self._judge_log = JudgeLog(run.state)
        self._folder = run.log.folder / "rounds"
        self._unit = "groups" if config.groups else "pairs"
        replay_size = config.groups.replay_size if config.groups else 0
        self._replay = ReplayBuffer(replay_size, run.log.folder / _REPLAY_FOLDER, run.log.appends)
        self._latest: Sequence[Group] = ()
        """The latest round's groups. They join the replay buffer only once the next round is complete."""

    def start(self) -> None:
        run = self.run
        rewards = run.find(RewardRecord)
        if rewards and not self._curriculum:  # A curriculum starts this count itself.
            rewards.count_rows(run.data.rows, find_first_copies(run.data.rows))
        if self._offline_groups is not None:
            run.scale.observe(self._offline_groups.scores())
        if self._offline_groups is not None or run.scale.is_fixed:
            self._fix_scale()

    def state_dict(self) -> files.Record:
        return {"replay": [path.name for path in self._replay.seal()]}

    def checkpoint_files(self) -> CheckpointFiles:
        return {f"{_REPLAY_FOLDER}/{path.name}": path for path in self._replay.seal()}

    def restore(self, state: files.Record, folder: Path) -> None:
        segments = [folder / _REPLAY_FOLDER / name for name in state["replay"]]
        ranks.on_each(lambda: self._replay.restore(segments))

    def close(self) -> None:
        self._fix_scale()

    def _check_generator_keeps_up(self, generator: Plugin) -> None:
        config, timeline = self.run.config, self.run.timeline
        epochs = config.resample_every
        policy_moves = not isinstance(epochs, int) or timeline.max_steps > epochs * timeline.epoch_steps
        reference_moves = policy_moves and config.moves_reference and config.anchor == "current"
        generators.check_frozen_generator(generator, policy_moves, reference_moves)

    def _round(self, number: int) -> Round:
        run = self.run
        keeps_groups = run.config.groups is not None
        return Round(run.models, run.args.seed, number, run.args.beta, run.scale, self._judge_log, keeps_groups)

    def _results(self, groups: Sequence[Group]) -> list[RowResult]:
        """Return a result for each sampled group. Offline responses say nothing about the model, so they get none."""
        online = self.run.config.online
        if online is None:
            return []
        results = []
        for group in groups:
            rewards = list(group.candidate_rewards or group.rewards)
            by_function = group.rewards_by_judge or {online.judge.name: rewards}
            results.append(RowResult(group.row, None, None, rewards, by_function, gives_gradient(rewards)))
        return results

    def _advance_replay(self, groups: Sequence[Group]) -> None:
        earlier = self._latest
        self._latest = groups
        if self._replay.size:
            ranks.on_each(lambda: self._replay.add(earlier))

    def _log_round(self, number: int, step: int, groups: Sequence[Group]) -> dict[str, Any]:
        """Log the figures of a round's groups, and return them."""
        log = self.run.log
        summary = summarise(groups)
        if self.run.config.groups:
            summary["replayed"] = sum(self._replay.joined(group).replayed for group in groups)
        log.event("round", step, round=number, **summary)
        log.judged |= self._judge_log.take_metrics()
        log.metrics["round"] = number
        log.metrics.pop("effective_sample_size", None)
        log.metrics |= {name: summary[name] for name in _LOGGED if name in summary}
        return summary

    def _warn_if_truncated(self, share: float) -> None:
        online = self.run.config.online
        if online and share > _MAX_TRUNCATED_SHARE:
            ranks.warn(
                f"More than {_MAX_TRUNCATED_SHARE:.0%} of the responses were cut off before their end token (see "
                f"curri/truncated_share). Raise max_new_tokens={online.max_new_tokens}, or set missing_eos_penalty."
            )


class StepSource(SampledSource):
    """Samples new groups at every optimizer step. They depend only on the step number, its prompts and the weights."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._path = self._folder / "steps.jsonl"
        self._totals = Counter[str]()
        self._sampled_step: int | None = None

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.sampling is not None and not run.config.has_rounds

    def start(self) -> None:
        super().start()
        run = self.run
        run.log.write(self._drop_later_groups)
        if run.config.online:
            run.cleanup.enter_context(run.config.online.judge.traits.in_steady_use())
        if self._curriculum:
            self._curriculum.traverse_run(self._planned_steps, self._prompts.rows)
        else:
            self._selection.shuffle(self._prompts.rows, self._planned_steps, run.order_seed)

    def before_epoch(self, control: TrainerControl) -> None:
        self._serve_epoch(is_known_ahead=False)

    def before_step(self, step: Step) -> None:
        rows = self._selection.select(step.index)
        assert rows is not None
        self._sampled_step = step.index
        with self.run.around_sampling():
            groups = self._sample(step.index, [self._prompts.load(row) for row in rows.tolist()])
        examples = self._feed.examples(JudgedGroups(groups), self.run.order_seed, step.index)
        self._collate_groups(step, [examples[index] for index in range(len(groups))])
        step.sampled = self._results(self._latest)

    @property
    def will_sample_again(self) -> bool:
        """Whether a run that resumed here would repeat the latest sampling, as after a save in the middle of a step."""
        return self._sampled_step == self.run.state.global_step

    def state_dict(self) -> files.Record:
        latest = self._latest if self._replay.size and not self.will_sample_again else []
        return super().state_dict() | {"latest_groups": [group.to_record() for group in latest]}

    def restore(self, state: files.Record, folder: Path) -> None:
        super().restore(state, folder)
        self._latest = [Group.from_record(record) for record in state["latest_groups"]]
        self.run.log.forget("round", self.run.state.global_step)

    def close(self) -> None:
        super().close()
        if self._settings.sampler.traits.mixes and self._totals["steps"] > 2 and not self._totals["mixed"]:
            ranks.warn(
                "Mix-P was on-policy throughout: the policy equalled the reference. "
                "If the reference moves at every step, move it less."
            )
        if unscored := self._totals["unscored"]:
            ranks.warn(
                f"{unscored:,} unscored {self._unit} were left out, because the judge returned None or NaN. Others "
                "replaced them."
            )

    def _sample(self, step: int, prompts: list[Prompt]) -> list[Group]:
        """Return one scored group for each prompt, with its replayed responses."""
        groups = self._sample_until_scored(step, prompts)
        scale = self.run.scale
        if scale.prompts >= _PROMPTS_FOR_SCALE and not scale.is_fixed:
            self._fix_scale()
        self._advance_replay(groups)
        self._log_step(step, groups)
        scored = [group for group in groups if group.is_scored]
        latest = groups[-len(prompts) :]
        filled = (group if group.is_scored else scored[index % len(scored)] for index, group in enumerate(latest))
        return [self._replay.joined(group) for group in filled]

    def _sample_until_scored(self, step: int, prompts: list[Prompt]) -> list[Group]:
        """Return the groups of all attempts, up to the first attempt in which the judge scores one."""
        repeats = Counter[int]()
        groups: list[Group] = []
        for _ in range(_ATTEMPTS):
            numbered = []
            for prompt in prompts:
                numbered.append(dataclasses.replace(prompt, repeat=repeats[prompt.number]))
                repeats[prompt.number] += 1
            round = self._round(step + 1)
            rollout = self._settings.open(round, numbered)
            judged = [group for chunk in rollout(numbered) for group in chunk]
            self.run.scale.observe(group.rewards for group in judged)
            groups += self._settings.pair_up(round, numbered, judged)
            if any(group.is_scored for group in groups):
                return groups
        raise CurriError(f"The judge scored no pair of step {step + 1}, in {_ATTEMPTS} attempts.")

    def _log_step(self, step: int, groups: list[Group]) -> None:
        records = [{"step": step + 1, **group.to_record()} for group in groups]
        self.run.log.write(files.append_lines, self._path, records)
        summary = self._log_round(step + 1, step, groups)
        self._totals["mixed"] += sum(group.mixed for group in groups)
        self._totals.update(steps=1, unscored=summary["unscored"], truncated_share=summary["truncated_share"])
        self._warn_if_truncated(self._totals["truncated_share"] / self._totals["steps"])

    def _drop_later_groups(self) -> None:
        """Cut the file of groups back to the step that the run starts from."""
        step = self.run.state.global_step
        records = files.iter_lines(self._path) if step and self._path.exists() else ()
        files.write_lines(self._path, (record for record in records if record["step"] <= step))


def describe_sampling(online: OnlineConfig, interval: int | str) -> str:
    """Say in one sentence how a run samples."""
    how_often = {"step": "at every step", 1: "once per epoch"}.get(interval, f"every {interval} epochs")
    candidates = online.sampler.options.get("candidates")
    responses = f"{candidates} responses per prompt" if candidates else "responses"
    return (
        f"Sampling: {responses} from {online.sampler.name} at temperature {online.decoding.temperature:g}, "
        f"{how_often}, for the {online.judge}."
    )
