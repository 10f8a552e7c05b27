"""Sets the learning rate in the trainer's scheduler, and keeps the schedule's shape and the ratios between groups."""

from typing import Any

import numpy as np
from torch.optim.lr_scheduler import LambdaLR

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.training.component import Component, RunContext


class LearningRateSchedule:
    """Reads and rescales a trainer's scheduler, which `why_rate_cannot_be_set` must have accepted."""

    def __init__(self, scheduler: Any, steps: int) -> None:
        self._scheduler = _unwrapped(scheduler)
        self._given = [group["initial_lr"] for group in self._scheduler.optimizer.param_groups]
        highest = max(self._given)
        self._ratios = [rate / highest if highest else 1 for rate in self._given]
        self._factor = self._scheduler.lr_lambdas[self._ratios.index(1)]
        factors = np.array([self._factor(step) for step in range(steps)])
        self.peak = float(factors.max())
        self.shape = factors / self.peak
        """The learning rate of each step, as a fraction of the schedule's peak."""

    @property
    def position(self) -> int:
        """How many steps the scheduler has made. It does not count a step that fp16 skips after an overflow."""
        return self._scheduler.last_epoch

    @property
    def share(self) -> float:
        """The learning rate of the next step, as a fraction of the schedule's peak."""
        return self._factor(self.position) / self.peak

    def set_peak_rate(self, rate: float) -> None:
        _set_base_rates(self._scheduler, [rate / self.peak * ratio for ratio in self._ratios])

    def release(self) -> None:
        """Give the scheduler its own learning rates back."""
        self._scheduler.base_lrs = self._given


class ResumedLearningRate(Component):
    """Makes a resumed run use the configured `learning_rate`, which the trainer overwrites with the checkpoint's."""

    name = "learning_rate"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._rate: float | None = run.args.learning_rate
        """The run's learning rate. None if the run keeps a checkpoint's rate and the checkpoint does not record it."""

    def start(self) -> None:
        run = self.run
        if run.resumed_from is None or run.config.target_kl:
            return
        stored_rate = run.stored.get("learning_rate")
        if run.config.command.keeps_stored_rate:
            self._rate = stored_rate
        else:
            had_target = bool(run.stored.get("target_kl"))
            _follow_new_rate(run.trainer.lr_scheduler, run.args.learning_rate, stored_rate, had_target)

    def state_dict(self) -> float | None:
        return self._rate


def why_rate_cannot_be_set(scheduler: Any, steps: int) -> str | None:
    """Return why a KL target cannot use this scheduler, with the fix, or None if it can."""
    scheduler = _unwrapped(scheduler)
    if not isinstance(scheduler, LambdaLR):  # Only a function of the step tells what is still to come.
        return (
            f"cannot control a {type(scheduler).__name__}. Use an lr_scheduler_type such as linear or cosine, no "
            "layer-wise optimizer, and no scheduler in DeepSpeed's configuration"
        )
    optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
    if hasattr(optimizer, "eval") or any(group.get("relative_step") for group in optimizer.param_groups):
        return f"cannot control {type(optimizer).__name__}, which sets its own learning rate. Use AdamW"
    if not any(shape(step) > 0 for step in range(steps) for shape in scheduler.lr_lambdas):
        return "cannot control a schedule that is 0 throughout. Lower warmup_steps"
    return None


def check_has_no_absolute_rate(args: Any) -> None:
    """Raise for `min_lr`, which transformers turns into a share of the `learning_rate` that a KL target replaces."""
    if min_lr := (args.lr_scheduler_kwargs or {}).get("min_lr"):
        raise CurriError(
            f"min_lr={min_lr:g} is a learning rate, but a KL target chooses those. Give it as a share of the peak, "
            "such as lr_scheduler_kwargs={'min_lr_rate': 0.1}, or train with a learning rate and no KL target."
        )


def _follow_new_rate(scheduler: Any, rate: float, stored_rate: float | None, had_target: bool) -> None:
    """Rescale a scheduler that the trainer has restored from a checkpoint.

    Args:
        scheduler: The trainer's scheduler, after it has loaded the checkpoint.
        rate: The `learning_rate` of the resumed run.
        stored_rate: The `learning_rate` of the checkpoint's run, or None if its format does not record that.
        had_target: Whether a KL target set the rates in the checkpoint.
    """
    scheduler = _unwrapped(scheduler)
    if not isinstance(scheduler, LambdaLR):
        if stored_rate not in (None, rate):
            raise CurriError(
                f"learning_rate was {stored_rate:g} and is {rate:g}, but a {type(scheduler).__name__} cannot change "
                "it in a resumed run. Resume with the same one, or load the checkpoint as the model of a new run."
            )
        return
    groups = scheduler.optimizer.param_groups
    initial = [group["initial_lr"] for group in groups]
    if had_target:
        stored_rate = max(initial)
    elif stored_rate is None:
        is_the_trainers = len(set(initial)) == 1 and getattr(scheduler.optimizer, "defaults", {}).get("lr") == rate
        stored_rate = initial[0] if is_the_trainers else rate
    if stored_rate == rate and not had_target:
        return
    for group in groups:
        group["initial_lr"] = group["initial_lr"] / stored_rate * rate if stored_rate else rate
    _set_base_rates(scheduler, [group["initial_lr"] for group in groups])
    before = "a KL target" if had_target else f"{stored_rate:g}"
    ranks.notify(f"Training continues with learning_rate={rate:g}, where the checkpoint had {before}.")


def _set_base_rates(scheduler: Any, rates: list[float]) -> None:
    scheduler.base_lrs = rates
    factors = (factor(scheduler.last_epoch) for factor in scheduler.lr_lambdas)
    scheduler._last_lr = [rate * factor for rate, factor in zip(rates, factors, strict=True)]
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
        group["lr"] = rate


def _unwrapped(scheduler: Any) -> Any:
    """Return the scheduler inside Accelerate's wrapper."""
    return getattr(scheduler, "scheduler", scheduler)
