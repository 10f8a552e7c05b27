"""Keeps a default run from doing harm: it ends with the weights that do best on the held-out prompts."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import HealthWarning
from curri_plugins.base.intervals import MIN_PROMPTS, paired_test, wilson_interval
from curri_plugins.data import prompt_index
from curri_plugins.models.weights import sharding
from curri_plugins.training.adapters import Adapter
from curri_plugins.training.setup import Setup

_FILE = "best.safetensors"
_REWARD = "eval_curri/reward"
_REWARD_ERROR = "eval_curri/reward_standard_error"
# A gain in held-out reward of this many standard errors is no chance, even among several epochs on a few prompts.
_STANDARD_ERRORS = 3
# Where more than this share of the rows repeat a prompt, the first epoch would count memorised answers as learning.
_MAX_REPEATED_SHARE = 0.05


@dataclass
class _Record:
    """A checkpoint stores its fields."""

    wins: int = 0
    losses: int = 0
    """The rows of the first epoch that the model ranked right, and wrong, before it had trained on them."""
    has_learnt: bool = False
    """Whether the model has been shown to do better on new prompts than chance explains."""
    initial_reward: list[float] | None = None
    """With a judge, the initial model's mean held-out reward and its standard error."""
    evaluated_step: int | None = None
    best_step: int | None = None
    best_score: float | None = None


class BestWeights:
    """Evaluates the model after each epoch, and restores the best weights at the end, the initial ones included.

    On a few held-out prompts, one of several epochs often beats the initial model by luck. So trained weights count
    only once the model ranks new prompts' responses better than chance. Each row of the first epoch is such a new
    prompt until the model trains on it, and there are many more of those than of held-out prompts.

    A run of one epoch keeps its final weights, and is warned if they show no gain.
    A run that is stopped early keeps them too.
    """

    def __init__(self, setup: Setup, adapter: Adapter) -> None:
        self._setup, self._adapter = setup, adapter
        self._path = setup.log.folder / _FILE
        self._chooses = setup.timeline.max_steps > setup.timeline.epoch_steps
        self._has_new_rows = len(set(setup.fingerprint.prompts)) >= (1 - _MAX_REPEATED_SHARE) * len(setup.dataset)
        self._record = _Record()

    def start(self, state: files.Record | None, folder: Path | None) -> None:
        """`state` is this component's in the checkpoint that is resumed."""
        step = self._setup.state.global_step
        if state and folder:
            self._record = _Record(**state)
            if self._record.best_step is not None:
                self._setup.log.write(files.link, folder / _FILE, self._path)
        if self.wants_evaluation(step):
            self._setup.args.eval_on_start = True

    def wants_evaluation(self, step: int) -> bool:
        timeline = self._setup.timeline
        ends_epoch = self._chooses and step % timeline.epoch_steps == 0
        return (ends_epoch or step == timeline.max_steps) and not self.has_evaluated(step)

    def has_evaluated(self, step: int) -> bool:
        return self._record.evaluated_step == step

    @contextmanager
    def watching_step(self, step: int) -> Iterator[None]:
        """Around the passes of a step, which counts from 0 here."""
        if step >= self._setup.timeline.epoch_steps or not self._has_new_rows:
            yield
            return
        with self._adapter.row_results() as results:
            yield
        margins = [margin for some in ranks.gather(results) for _, margin in some if margin]
        self._record.wins += sum(margin > 0 for margin in margins)
        self._record.losses += sum(margin < 0 for margin in margins)

    def after_evaluation(self, metrics: Mapping[str, float]) -> None:
        step, record = self._setup.state.global_step, self._record
        if not self.wants_evaluation(step):
            return
        record.evaluated_step = step
        if not step and _REWARD in metrics:
            record.initial_reward = [metrics[_REWARD], metrics[_REWARD_ERROR]]
        if step and not record.has_learnt:
            record.has_learnt = self._shows_learning(metrics)
        score = metrics.get(_REWARD, -metrics["eval_loss"])
        is_best = record.best_score is None or (record.has_learnt and score >= record.best_score)
        if self._chooses and is_best:
            record.best_step, record.best_score = step, score
            self._save()

    def state_dict(self) -> files.Record:
        return asdict(self._record)

    def large_files(self) -> dict[str, Path]:
        return {} if self._record.best_step is None else {_FILE: self._path}

    def close(self) -> int | None:
        """Put the best weights in the model, and return their step. None means that it keeps its last weights."""
        step, record = self._setup.state.global_step, self._record
        is_finished = step == self._setup.timeline.max_steps and self.has_evaluated(step)
        if is_finished and not (self._chooses or record.has_learnt):
            self._warn_of_no_gain(step)
        best = record.best_step if is_finished else None
        if best is not None and best != step:
            for name, parameter in self._trainable().items():  # Other nodes may not have the file.
                sharding.assign(parameter, ranks.on_main(functools.partial(self._read, name)))
        ranks.gather(None)  # Another node may still be linking it into the last checkpoint.
        self._setup.log.write(functools.partial(self._path.unlink, missing_ok=True))
        return best

    def _shows_learning(self, metrics: Mapping[str, float]) -> bool:
        """Whether the model does better on new prompts than chance explains. With too few to test, assume so."""
        record, prompts = self._record, prompt_index.count(self._adapter.trainer.eval_dataset)
        first_epoch = [1] * record.wins + [-1] * record.losses
        if max(len(first_epoch), prompts) < MIN_PROMPTS:
            return True
        if first_epoch and paired_test(first_epoch).outcome == "better":
            return True
        if record.initial_reward:
            reward, error = record.initial_reward
            if metrics[_REWARD] - reward > _STANDARD_ERRORS * math.hypot(metrics[_REWARD_ERROR], error):
                return True
        # There is no accuracy if every held-out prompt is tied.
        return wilson_interval(metrics.get("eval_rewards/accuracies", 0), prompts)[0] > 0.5

    def _warn_of_no_gain(self, step: int) -> None:
        source = "that the judge reads the responses" if self._setup.rewards else "the labels with curri audit"
        message = (
            "The model ranks the responses to new prompts no better than chance, so its changes may only do harm. "
            f"Check {source}, or train on more data."
        )
        self._setup.log.event("health", step, check="no_gain", message=message)
        ranks.warn(f"Health check no_gain, at step {step}: {message}", HealthWarning)

    def _read(self, name: str) -> Tensor:
        with safe_open(self._path, "pt") as file:
            return file.get_tensor(name)

    def _trainable(self) -> files.Record:
        return {name: each for name, each in sharding.parameters(self._setup.model).items() if each.requires_grad}

    def _save(self) -> None:
        """Every process takes part in gathering sharded weights, but only those that keep logs write them."""
        tensors = {}
        for name, parameter in self._trainable().items():
            tensor = sharding.whole(parameter)
            if self._setup.log.appends:
                tensors[name] = tensor.cpu().contiguous()

        def write() -> None:
            with files.replacing(self._path) as scratch:
                save_file(tensors, scratch, metadata={"version": str(files.FORMAT_VERSION)})

        self._setup.log.write(write)
