"""The KL target's part in a run: measure how far the policy has moved, and set the learning rate."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file, save
from torch.optim.lr_scheduler import LambdaLR

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import adapters
from curri_plugins.references import drift
from curri_plugins.references.target import Progress, Rule, least_target
from curri_plugins.training.config import RunConfig
from curri_plugins.training.health.probe import Probe
from curri_plugins.training.setup import Setup

_FILE = "position.safetensors"
_SAMPLES_AT = (0.25, 0.6)
"""The shares of the run after which the responses are sampled anew, since the policy has come to write others."""
_FELL_SHORT = (
    " That is no fault: the loss has converged, or the run has few steps."
    " If the answers have changed too little, add data or epochs."
)


class Steering:
    def __init__(self, config: RunConfig, setup: Setup, probe: Probe, scheduler: Any) -> None:
        """`scheduler` is one that `why_not_steered` accepts."""
        self._config, self._setup, self._probe = config, setup, probe
        self._scheduler = _unwrapped(scheduler)
        self._given = given = [group["initial_lr"] for group in self._scheduler.optimizer.param_groups]
        self._ratios = [rate / max(given) if max(given) else 1 for rate in given]
        shape = np.array([*map(self._scheduler.lr_lambdas[self._ratios.index(1)], range(setup.timeline.max_steps))])
        self._peak = float(shape.max())
        self._shape = shape / self._peak
        self._progress = Progress(0.0, setup.state.global_step)
        self._responses: drift.Responses = []
        self._roots = np.zeros(0)
        """Where the latest window ended."""

    def start(self, state: files.Record | None, folder: Path | None) -> None:
        """`state` is its own in the checkpoint that is resumed."""
        if state and folder:
            self._progress, self._responses = Progress(**state["progress"]), state["responses"]
            self._roots = load_file(folder / _FILE)["roots"]
        else:
            self._sample()
            self._measure_floor()
        self._rule = Rule(self._choose_target(), self._shape)
        if not state:
            self._progress.rate = self._rule.first_rate(adapters.is_peft(self._setup.model))
        self._setup.log.add_settings(target_kl=float(f"{self._rule.target:.3g}"))
        self._apply()

    def after_step(self, step: int) -> None:
        progress, log, steps = self._progress, self._setup.log, self._setup.timeline.max_steps
        if not self._rule.ends_window(progress, step):
            return
        if step >= steps:  # Nothing is left to steer.
            self._rule.update(progress, step, 0, self._probe.sample()[0].kl or 0)
        else:
            is_stale = any(progress.step < share * steps <= step for share in _SAMPLES_AT)
            position, rewards = self._locate(), self._setup.rewards
            window_kl = 0.0 if rewards and rewards.is_all_tied else position.kl_from(self._roots)
            log.pending_metrics["step_kl"] = self._rule.update(progress, step, window_kl, position.kl)
            self._roots = position.roots
            if is_stale:
                self._sample()
        log.pending_metrics["kl_to_start"] = progress.kl
        self._apply()

    def state_dict(self) -> files.Record:
        return {"progress": dataclasses.asdict(self._progress), "responses": self._responses}

    def large_files(self) -> dict[str, bytes]:
        return {_FILE: save({"roots": self._roots}, {"version": str(files.FORMAT_VERSION)})}

    def close(self) -> None:
        progress, target = self._progress, self._rule.target
        if not progress.total:
            return
        self._setup.log.add_settings(learning_rate=(rate := self._rule.equivalent_rate(progress) / self._peak))
        is_short = progress.step >= self._setup.timeline.max_steps and progress.kl < target / 2
        ranks.notify(
            f"The model is {progress.kl:.2g} nats per token from its start, for a target of {target:.2g}."
            + (_FELL_SHORT if is_short else "")
            + f" A fixed learning_rate={rate:.2g} would move it about as far."
        )

    def release(self) -> None:
        self._scheduler.base_lrs = self._given

    def _sample(self) -> None:
        (samples,) = self._probe.sample()
        prompts = (list(request.prompt) for request in self._probe.sampler.requests)
        self._responses = [*zip(prompts, samples.token_ids, strict=True)]
        position = self._locate()
        self._progress.kl, self._roots = position.kl, position.roots

    def _locate(self) -> drift.Position:
        with self._probe.starting_model.at_hand():
            return drift.locate(self._probe.starting_model.models, self._responses)

    def _measure_floor(self) -> None:
        args, dtype = self._setup.args, self._setup.model.dtype
        dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else dtype
        dtype = torch.float16 if args.tf32 and dtype == torch.float32 else dtype  # It has as many digits.
        if dtype.itemsize < 4:
            with drift.rounded_otherwise(self._probe.starting_model.models, dtype):
                self._progress.floor = self._locate().kl_from(self._roots)

    def _choose_target(self) -> float:
        config, floor = self._config, self._progress.floor
        if not isinstance(target := config.target_kl, float | int):
            return min(max(config.auto_target, least_target(floor)), config.max_kl / 2)
        if target < least_target(floor):
            raise CurriError(
                f"Rounding to 16 bits alone moves this model by {floor:.1g} nats per token, too much to steer to "
                f"target_kl={target:.2g}. Raise the target, or train in float32."
            )
        return target

    def _apply(self) -> None:
        scheduler = self._scheduler
        scheduler.base_lrs = [self._progress.rate / self._peak * ratio for ratio in self._ratios]
        shares = (shape(scheduler.last_epoch) for shape in scheduler.lr_lambdas)
        scheduler._last_lr = [rate * share for rate, share in zip(scheduler.base_lrs, shares, strict=True)]
        for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
            group["lr"] = rate


def why_not_steered(scheduler: Any, steps: int) -> str | None:
    """Only a schedule that is a function of the step tells what is still to come."""
    if not isinstance(scheduler := _unwrapped(scheduler), LambdaLR):
        return (
            f"cannot steer a {type(scheduler).__name__}. Use an lr_scheduler_type such as linear or cosine, no "
            "layer-wise optimizer, and no scheduler in DeepSpeed's configuration"
        )
    optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
    if hasattr(optimizer, "eval") or any(group.get("relative_step") for group in optimizer.param_groups):
        return f"cannot steer {type(optimizer).__name__}, which chooses its own steps. Use AdamW"
    if not any(shape(step) > 0 for step in range(steps) for shape in scheduler.lr_lambdas):
        return "cannot steer a schedule that is 0 throughout. Lower warmup_steps"
    return None


def _unwrapped(scheduler: Any) -> Any:
    """From Accelerate's wrapper."""
    return getattr(scheduler, "scheduler", scheduler)
