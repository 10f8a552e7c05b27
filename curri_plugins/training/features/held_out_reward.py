"""Measures the reward on held-out prompts before and after a run that samples, and says whether training helped."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import TrainerControl

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.reward_change import Measurement, PromptResult, compare, right_or_wrong
from curri_plugins.base.reward_text import describe_prompts, describe_result
from curri_plugins.base.seeds import digest, stream
from curri_plugins.curriculum.bins import find_first_copies
from curri_plugins.data import prompt_index
from curri_plugins.training.component import CheckpointFiles, Component, RunContext
from curri_plugins.training.dataset import is_prompts_only
from curri_plugins.training.features.held_out import BestWeights, CommandCallback
from curri_plugins.training.features.held_out_sampling import (
    HeldOutSampler,
    OnlineSampler,
    TrainerSampler,
    as_measurement,
)
from curri_plugins.training.features.packing import PackingCallback

_MEASUREMENTS_FILE = "held_out_samples.jsonl"
# The two measurements together add about this share to the responses that the run samples for training.
_SHARE_OF_RUN = 0.1
# The bounds on the number of prompts. Fewer than the first would reveal only a large change.
_MIN_PROMPTS = 100
_MAX_PROMPTS = 500


class HeldOutReward(Component):
    """Samples the same held-out prompts with the initial and the final weights, and tests the change in reward.

    In online DPO, the responses of the trainer's own evaluations are reused, so that none is judged twice.
    """

    name = "held_out_reward"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._dataset_name, given = next(iter(_datasets_of_prompts(run).items()))
        self._is_stream = not isinstance(given, Dataset)
        if self._is_stream:
            given = Dataset.from_list(ranks.on_main(lambda: list(itertools.islice(given, _MAX_PROMPTS))))
        self._dataset: Dataset = given
        self._sampler: HeldOutSampler = (OnlineSampler if run.config.online else TrainerSampler)(run, self._dataset)
        self._is_command = run.callback(CommandCallback) is not None
        self._has_absolute_rewards = not (run.config.online and run.config.online.judge.traits.compares)
        self._order = stream(run.args.seed, "held-out reward").permutation(self._distinct_rows())
        self._rows = sorted(self._order[: self._affordable_prompts()].tolist())
        self._measurements: dict[int, Measurement] = {}
        """The results by step: those of the initial weights, and of the evaluated weights that the run may end with."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        only_packs = all(isinstance(callback, PackingCallback) for callback in run.config.callbacks)
        return run.config.samples and not only_packs and bool(_datasets_of_prompts(run))

    def start(self) -> None:
        log = self.run.log
        log.write(functools.partial((log.folder / files.HELD_OUT_REWARD).unlink, missing_ok=True))

    def before_epoch(self, control: TrainerControl) -> None:
        """Measure the initial weights. Unlike `start`, this comes after the evaluation of `eval_on_start`."""
        if self.run.state.global_step or not self._has_absolute_rewards:
            return
        ranks.notify(f"Measuring the held-out reward before training, on {describe_prompts(self._describe_set_up())}.")
        try:
            self._measurements[0] = self._measure(0)
        except Exception as error:
            error.add_note(
                "curri-plugins was measuring the reward on eval_dataset before training. Give that dataset the "
                "columns of the training data, or remove it."
            )
            raise

    def after_log(self, logs: Mapping[str, Any], control: TrainerControl) -> None:
        """Keep the responses of the trainer's evaluation, and drop those of weights that can no longer be restored."""
        step = self.run.state.global_step
        evaluation = self.run.adapter.sampled_evaluation
        if evaluation is None or evaluation.dataset is not self._dataset:
            return
        if evaluation.step != step or step in self._measurements:
            return
        best_weights = self.run.find(BestWeights)
        kept = {0, self.run.state.best_global_step, best_weights.best_step if best_weights else None}
        self._measurements = {earlier: each for earlier, each in self._measurements.items() if earlier in kept}
        rows = set(self._rows)
        self._measurements[step] = as_measurement([group for group in evaluation.groups if group.row in rows])

    def after_epoch(self, control: TrainerControl) -> None:
        """Bring the final evaluation of `curri train` forward, so that its responses can be reused."""
        run = self.run
        # With `metric_for_best_model`, one more evaluation could change which checkpoint is the best.
        if self._is_command and control.should_training_stop and not run.args.metric_for_best_model:
            control.should_evaluate = not (run.state.global_step in self._measurements or self._was_preempted())

    def state_dict(self) -> files.Record:
        return {"prompts": len(self._rows), "digest": self._digest(self._rows)}

    def checkpoint_files(self) -> CheckpointFiles:
        records = (
            {"step": step, "row": row, "result": asdict(result)}
            for step, measurement in self._measurements.items()
            for row, result in measurement.items()
        )
        return {_MEASUREMENTS_FILE: "".join(map(files.as_line, records)).encode()}

    def restore(self, state: files.Record, folder: Path) -> None:
        rows = sorted(self._order[: state["prompts"]].tolist())  # A longer run would choose more.
        if state["digest"] != self._digest(rows):
            ranks.warn(
                "The prompts of eval_dataset, or the number of samples for each, differ from the checkpoint's, so the "
                "held-out reward cannot be compared with that before training. To compare it, resume with the same."
            )
            return
        self._rows = rows
        restored: dict[int, dict[int, PromptResult]] = {}
        for record in files.iter_lines(folder / _MEASUREMENTS_FILE):
            restored.setdefault(record["step"], {})[record["row"]] = PromptResult(**record["result"])
        self._measurements.update(restored)

    def close(self) -> None:
        run = self.run
        if self._was_preempted():  # The process is about to be killed. The resumed run will measure.
            return
        step = run.state.global_step if run.best_step is None else run.best_step
        result = {"step": step, **self._describe_set_up(), **self._compare(step)}
        run.log.write(files.write_json, run.log.folder / files.HELD_OUT_REWARD, result)
        if not self._is_command:  # `curri train` prints the result in its summary.
            ranks.notify(describe_result(result))

    def _measure(self, step: int) -> Measurement:
        """Return the results of the current weights, which are those of `step`. Only what is missing is sampled."""
        measurement = self._measurements.get(step) or self._sampler.sample(self._rows)
        results = list(measurement.values())
        has_greedy = any(result.greedy for result in results)
        if has_greedy or self._sampler.greedy_obstacle or not right_or_wrong(results):
            return measurement
        greedy = self._sampler.sample(self._rows, is_greedy=True)
        return {row: replace(result, greedy=greedy[row].rewards) for row, result in measurement.items()}

    def _compare(self, step: int) -> files.Record:
        """Measure the final weights. Return the figures, and notes that say what was left out and why."""
        if not self._has_absolute_rewards:
            return _left_out("the judge only ranks responses against each other. Use curri evaluate for a win rate.")
        try:
            after = self._measure(step)
        except Exception as error:
            # An error here would keep the trained model from being saved. But in GRPO, other processes may be waiting.
            if ranks.count() > 1 and self.run.adapter.samples:
                raise
            return _left_out(f"sampling or scoring failed ({type(error).__name__}: {error}). Use curri evaluate.")
        before = self._measurements.get(0) if step else None
        compared = compare(before, after, self._sampler.samples)
        if not compared["figures"]:
            return _left_out("no prompt got a reward. Check that eval_dataset has the columns that the rewards read.")
        notes = []
        if not step:
            notes.append("The run kept its initial weights, so there is no change to report.")
        elif before is None:
            notes.append("The run was resumed from a checkpoint that lacks the reward before training.")
        if self._sampler.greedy_obstacle and right_or_wrong(list(after.values())):
            notes.append(f"Greedy accuracy is left out, because {self._sampler.greedy_obstacle} does the sampling.")
        return {"notes": notes, **compared}

    def _describe_set_up(self) -> files.Record:
        return {
            "dataset": self._dataset_name,
            "prompts": len(self._rows),
            "available_prompts": None if self._is_stream else len(self._order),
            "samples": self._sampler.samples,
            "chose_weights": self._chose_weights,
            "trained_on": self._count_trained_on(),
        }

    @property
    def _chose_weights(self) -> bool:
        """Whether the results on these prompts decided which trained weights the run ends with."""
        if not self.run.best_step:
            return False
        metric = (self.run.args.metric_for_best_model or "").removeprefix("eval_")
        return self._dataset_name is None or metric.startswith(f"{self._dataset_name}_")

    def _count_trained_on(self) -> int:
        data = self.run.data
        if data.has_images or self._has_environments:  # The same text may then be another question.
            return 0
        return int(np.isin(self._prompt_hashes(self._rows), data.fingerprint.prompts).sum())

    @property
    def _has_environments(self) -> bool:
        return self.run.data.seen_prompts is not None

    def _distinct_rows(self) -> Rows:
        """Return one row for each prompt. An environment may make different prompts from identical rows."""
        first_copies = None if self._has_environments else find_first_copies(self._dataset)
        return np.arange(len(self._dataset)) if first_copies is None else np.unique(first_copies)

    def _affordable_prompts(self) -> int:
        """Return the number of prompts on which the two measurements take their share of the run's samples."""
        run, config = self.run, self.run.config
        visits = int(run.timeline.step_sizes(range(run.timeline.max_steps)).sum())
        if config.online:
            epochs_per_round = int(config.resample_every) if config.has_rounds else 1
            run_samples = visits * config.online.sampler.traits.candidates / epochs_per_round
        else:
            run_samples = visits * run.trainer.num_generations
        # `curri train` evaluates at the start and at the end in any case, which leaves only the greedy responses.
        added_samples = 1 if self._is_command else self._sampler.samples + 1
        return min(max(int(_SHARE_OF_RUN * run_samples / (2 * added_samples)), _MIN_PROMPTS), _MAX_PROMPTS)

    def _prompt_hashes(self, rows: Sequence[int]) -> prompt_index.Hashes:
        has_prompts = "prompt" in self._dataset.column_names
        prompts = self._dataset.with_format(None).select_columns("prompt")[rows]["prompt"] if has_prompts else []
        return prompt_index.hashes(prompt or "" for prompt in prompts)

    def _digest(self, rows: Sequence[int]) -> str:
        return digest(rows, self._prompt_hashes(rows).tolist(), self._sampler.samples)

    def _was_preempted(self) -> bool:
        return any(ranks.gather(self.run.saved_after_sigterm))


def _datasets_of_prompts(run: RunContext) -> dict[str | None, Any]:
    """Return the evaluation datasets that the run can sample for, by name. A single dataset has the name None."""
    given = run.trainer.eval_dataset
    named = given if isinstance(given, dict) else {None: given}
    return {
        name: dataset
        for name, dataset in named.items()
        if dataset and (run.adapter.samples or is_prompts_only(dataset))
    }


def _left_out(reason: str) -> files.Record:
    return {"notes": [f"The held-out reward is left out, because {reason}"], "figures": [], "by_prompt": []}
