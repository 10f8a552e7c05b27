"""Saves the held-out prompts of `curri train`, and restores the weights that did best on them when training ends."""

import functools
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import IntervalStrategy, TrainerControl

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import HealthWarning
from curri_plugins.base.intervals import MIN_PROMPTS, paired_test, wilson_interval
from curri_plugins.data import prompt_index
from curri_plugins.models.weights import sharding
from curri_plugins.training.adapter import LossAndMargin
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import CheckpointFiles, Component, RunContext, Step
from curri_plugins.training.config import CommandConfig, RunConfig

_BEST_FILE = "best.safetensors"
_REWARD = "eval_curri/reward"
_REWARD_ERROR = "eval_curri/reward_standard_error"
# Without each prompt's initial reward, a change in the mean must be this many standard errors to count.
_STANDARD_ERRORS = 3
# Where more than this share of the rows repeat a prompt, the first epoch would count memorised answers as learning.
_MAX_REPEATED_SHARE = 0.05


class CommandCallback(CurriCallback):
    """Passes on the settings that only `curri train` has. It is not public."""

    def __init__(self, settings: CommandConfig) -> None:
        super().__init__()
        self._settings = settings

    def configure(self, config: RunConfig) -> None:
        config.command = self._settings


class HeldOutPrompts(Component):
    """Writes the held-out rows for `curri evaluate`, and saves what `curri train` needs to split the data again."""

    name = "command"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        may_be_trained_on = not run.has_same_rows or run.stored.get("command", {}).get("may_be_trained_on", False)
        self._may_be_trained_on = run.config.command.split is not None and may_be_trained_on
        if self._may_be_trained_on:
            self._turn_evaluation_off()

    def start(self) -> None:
        log = self.run.log
        held_out = self.run.config.command.held_out
        if held_out is not None:
            mark = {"run": log.run_id} if log.run_id else {}
            log.write(files.write_lines, log.folder / files.HELD_OUT, (row | mark for row in held_out))

    def state_dict(self) -> files.Record:
        command = self.run.config.command
        return {
            "test_size": 0 if command.split is None else command.test_size,
            "split": command.split,
            "may_be_trained_on": self._may_be_trained_on,
            "num_train_epochs": self.run.args.num_train_epochs,
        }

    def _turn_evaluation_off(self) -> None:
        run = self.run
        ranks.warn(
            "An earlier release split the data differently, so the model may have been trained on the prompts that "
            "are held out now. The run does not evaluate on them. Use curri evaluate with a file of new prompts."
        )
        run.config.command = replace(run.config.command, held_out=None, keeps_best=False)
        run.trainer.eval_dataset = None
        run.args.eval_strategy = IntervalStrategy.NO
        run.args.eval_on_start = False


class TrainerBestModel(Component):
    """Records the step whose weights the trainer itself has restored, under `load_best_model_at_end`."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.args.load_best_model_at_end

    def close(self) -> None:
        if step := self.run.state.best_global_step:
            self.run.best_step = step
            self.run.log.event("best_model", step)


@dataclass
class _Record:
    """The results that `BestWeights` has collected so far.

    Attributes:
        wins: The rows of the first epoch that the model ranked right before it had trained on them.
        losses: The rows that it ranked wrong.
        has_learnt: Whether the model has been shown to do better on new prompts than chance explains.
        initial_reward: The initial model's mean held-out reward and its standard error, if the run has a judge.
        initial_by_row: Its mean reward on each held-out row, as [row, reward]. Earlier releases did not store it.
    """

    wins: int = 0
    losses: int = 0
    has_learnt: bool = False
    initial_reward: list[float] | None = None
    initial_by_row: list[Any] | None = None
    evaluated_step: int | None = None
    best_step: int | None = None
    best_score: float | None = None

    @property
    def ranks_new_rows_well(self) -> bool:
        """Whether the first epoch has detectably more wins than losses."""
        outcomes = [1] * self.wins + [-1] * self.losses
        return bool(outcomes) and paired_test(outcomes).outcome == "better"


class BestWeights(Component):
    """Evaluates the model after each epoch, and restores the best weights at the end, the initial ones included.

    On a few held-out prompts, one of several epochs often beats the initial model by luck. So trained weights count
    only once the model ranks new prompts' responses better than chance. Each row of the first epoch is such a new
    prompt until the model trains on it, and there are many more of those than of held-out prompts. If they
    show a gain, the initial weights win only if the held-out prompts show harm, since they too can win by luck.

    A run of one epoch keeps its final weights, and is warned if they show no gain.
    A run that is stopped early keeps them too.
    """

    name = "best_weights"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._path = run.log.folder / _BEST_FILE
        self._has_several_epochs = run.timeline.max_steps > run.timeline.epoch_steps
        distinct_prompts = len(set(run.data.fingerprint.prompts))
        has_few_repeats = distinct_prompts >= (1 - _MAX_REPEATED_SHARE) * len(run.data.rows)
        # Online, each copy of a prompt gets responses and labels of its own.
        self._has_new_rows = has_few_repeats or run.config.online is not None
        self._record = _Record()
        self._step_results: list[LossAndMargin] | None = None

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.command.keeps_best

    @property
    def best_step(self) -> int | None:
        """The step of the best weights so far, or None if none have been saved."""
        return self._record.best_step

    def start(self) -> None:
        run = self.run
        if not (run.config.target_kl or run.resumed_from):  # The KL target has given up, so the model hardly moves.
            run.remove(self)
        elif self._wants_evaluation(run.state.global_step):
            run.args.eval_on_start = True

    def before_step(self, step: Step) -> None:
        self._step_results = None
        if step.index < self.run.timeline.epoch_steps and self._has_new_rows:
            self._step_results = step.passes.enter_context(self.run.adapter.collect_row_results())

    def after_optimizer_step(self, step: Step) -> None:
        if self._step_results is not None:
            margins = [margin for results in ranks.gather(self._step_results) for _, margin in results if margin]
            self._record.wins += sum(margin > 0 for margin in margins)
            self._record.losses += sum(margin < 0 for margin in margins)

    def after_step(self, global_step: int, control: TrainerControl) -> None:
        if self._wants_evaluation(global_step):
            control.should_evaluate = True

    def after_epoch(self, control: TrainerControl) -> None:
        if self._record.evaluated_step == self.run.state.global_step:
            control.should_evaluate = False  # Otherwise eval_strategy="epoch" would repeat that evaluation.

    def after_log(self, logs: Mapping[str, Any], control: TrainerControl) -> None:
        step = self.run.state.global_step
        if "eval_loss" not in logs or not self._wants_evaluation(step):
            return
        record = self._record
        record.evaluated_step = step
        if not step and _REWARD in logs:
            record.initial_reward = [logs[_REWARD], logs[_REWARD_ERROR]]
            record.initial_by_row = list(self._rewards_by_row().items())
        if step and not record.has_learnt:
            record.has_learnt = self._shows_learning(logs)
        score = logs.get(_REWARD, -logs["eval_loss"])
        is_best = record.best_score is None or (record.has_learnt and score >= record.best_score)
        if record.best_step == 0 and record.ranks_new_rows_well:
            is_best = is_best or not self._shows_harm(logs)
        if self._has_several_epochs and is_best:
            record.best_step = step
            record.best_score = score
            self._save_weights()

    def state_dict(self) -> files.Record:
        return asdict(self._record)

    def checkpoint_files(self) -> CheckpointFiles:
        return {} if self._record.best_step is None else {_BEST_FILE: self._path}

    def restore(self, state: files.Record, folder: Path) -> None:
        self._record = _Record(**state)
        if self._record.best_step is not None:
            self.run.log.write(files.link, folder / _BEST_FILE, self._path)

    def close(self) -> None:
        """Put the best weights into the model, if the run has reached its last step."""
        run, record = self.run, self._record
        step = run.state.global_step
        is_finished = step == run.timeline.max_steps == record.evaluated_step
        if is_finished and not (self._has_several_epochs or record.has_learnt):
            self._warn_of_no_gain(step)
        if is_finished and record.best_step is not None:
            if record.best_step != step:
                self._load_weights()
            run.best_step = record.best_step
            run.log.event("best_model", record.best_step, chosen_on="held_out")
        ranks.gather(None)  # Another node may still be linking the file into the last checkpoint.
        run.log.write(functools.partial(self._path.unlink, missing_ok=True))

    def _wants_evaluation(self, step: int) -> bool:
        timeline = self.run.timeline
        ends_epoch = self._has_several_epochs and step % timeline.epoch_steps == 0
        return (ends_epoch or step == timeline.max_steps) and self._record.evaluated_step != step

    def _shows_learning(self, logs: Mapping[str, float]) -> bool:
        """Return whether the model does better on new prompts than chance explains. With too few to test, assume so."""
        record = self._record
        prompts = prompt_index.count(self.run.trainer.eval_dataset)
        if max(record.wins + record.losses, prompts) < MIN_PROMPTS or record.ranks_new_rows_well:
            return True
        if self._detectable_reward_change(logs) > 0:
            return True
        # There is no accuracy if every held-out prompt is tied.
        return wilson_interval(logs.get("eval_rewards/accuracies", 0), prompts)[0] > 0.5

    def _shows_harm(self, logs: Mapping[str, float]) -> bool:
        """Return whether the model does worse on the held-out prompts than chance explains."""
        if self._record.initial_reward:
            return self._detectable_reward_change(logs) < 0
        prompts = prompt_index.count(self.run.trainer.eval_dataset)
        return wilson_interval(logs.get("eval_rewards/accuracies", 1), prompts)[1] < 0.5

    def _detectable_reward_change(self, logs: Mapping[str, float]) -> float:
        """Return the change in held-out reward since the start, or 0 if chance explains it or there is no judge."""
        record = self._record
        if not record.initial_reward:
            return 0.0
        rewards = self._rewards_by_row()
        if changes := [rewards[row] - initial for row, initial in record.initial_by_row or () if row in rewards]:
            timeline = self.run.timeline
            test = paired_test(changes, comparisons=math.ceil(timeline.max_steps / timeline.epoch_steps))
            low, high = test.interval
            return 0.0 if low <= 0 <= high else test.mean
        reward, error = record.initial_reward
        change = logs[_REWARD] - reward
        return change if abs(change) > _STANDARD_ERRORS * math.hypot(logs[_REWARD_ERROR], error) else 0.0

    def _rewards_by_row(self) -> dict[int, float]:
        """Return each held-out row's mean reward in the latest evaluation."""
        evaluation = self.run.adapter.sampled_evaluation
        return {group.row: fmean(group.rewards) for group in evaluation.groups if group.rewards} if evaluation else {}

    def _warn_of_no_gain(self, step: int) -> None:
        source = "that the judge reads the responses" if self.run.config.samples else "the labels with curri audit"
        message = (
            "The model ranks the responses to new prompts no better than chance, so its changes may only do harm. "
            f"Check {source}, or train on more data."
        )
        self.run.log.event("health", step, check="no_gain", message=message)
        ranks.warn(f"Health check no_gain, at step {step}: {message}", HealthWarning)

    def _trainable(self) -> files.Record:
        return {name: each for name, each in sharding.parameters(self.run.model).items() if each.requires_grad}

    def _save_weights(self) -> None:
        """Write the trainable weights. Every process helps to gather them, but only those that keep logs write."""
        tensors = {}
        for name, parameter in self._trainable().items():
            tensor = sharding.whole(parameter)
            if self.run.log.appends:
                tensors[name] = tensor.cpu().contiguous()

        def write() -> None:
            with files.replacing(self._path) as scratch:
                save_file(tensors, scratch, metadata={"version": str(files.FORMAT_VERSION)})

        self.run.log.write(write)

    def _load_weights(self) -> None:
        def read(name: str) -> Tensor:
            with safe_open(self._path, "pt") as file:
                return file.get_tensor(name)

        for name, parameter in self._trainable().items():  # The first process reads, since other nodes lack the file.
            sharding.assign(parameter, ranks.on_main(functools.partial(read, name)))
