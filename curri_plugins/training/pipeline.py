"""One call of `train()`. Every optimizer step does five things, in the order of `Pipeline._step`."""

import functools
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from curri_plugins.base import ranks
from curri_plugins.curriculum.schedule import Stage
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.training.batches.source import Preempted, Supplied
from curri_plugins.training.run import Run

Step = Generator[list[Any] | None, None, None]
"""It yields to the trainer twice: the batches; and then nothing, so that it counts the step before the update."""


class Pipeline:
    """The trainer has the loop. Its events come here, whatever the order of the callbacks."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._state = run.setup.state
        self._current: Step | None = None
        # The save after SIGTERM can come before we hear that a step has ended.
        if run.finished_step < self._state.global_step <= run.setup.timeline.max_steps:
            self._update()

    def _step(self, step: int, loaded: list[Any]) -> Step:
        rows = self.run.selection.select(step)
        supplied = self.run.source.supply(step, rows, loaded)
        with self._watched(step, supplied):
            results = yield from self._compute(supplied)
        self._report(step, supplied, results)
        yield None
        self._update()

    @contextmanager
    def _watched(self, step: int, supplied: Supplied) -> Iterator[None]:
        """Let the KL target see the step's batches before the weights change, and `BestWeights` its margins."""
        run = self.run
        with ExitStack() as stack:
            if run.steering or run.waits_for_prompts:
                show = functools.partial(run.see_batches, sampled=supplied.sampled)
                stack.enter_context(run.adapter.showing_batches(supplied.batches, show))
            if run.best_weights:
                stack.enter_context(run.best_weights.watching_step(step))
            yield

    def _compute(self, supplied: Supplied) -> Generator[list[Any] | None, None, Sequence[RowResult]]:
        """The trainer takes the batches through the loss, and steps its optimizer."""
        if not (self.run.selection.wants_losses and supplied.alone):
            yield supplied.batches
            return supplied.sampled
        with self.run.adapter.measuring(supplied) as measures:
            yield supplied.batches
        everyones = ranks.gather(dict(zip(supplied.own, measures, strict=True)))
        found = {index: both for some in everyones for index, both in some.items()}
        return [
            RowResult(row, *found[index], list(rewards))
            for index, (row, rewards) in enumerate(zip(supplied.rows, supplied.rewards, strict=True))
        ]

    def _report(self, step: int, supplied: Supplied, results: Sequence[RowResult]) -> None:
        self.run.selection.report(results)
        self.run.source.finish_step(step, supplied)
        if cache := self.run.adapter.reference_cache:
            cache.share("train", keeps=not self.run.setup.is_stream)

    def _update(self) -> None:
        """The learning rate, the reference, and then the health checks."""
        run, step, log = self.run, self._state.global_step, self.run.setup.log
        if step > (max_steps := run.setup.timeline.max_steps) or run.waits_for_prompts:
            return
        stage = run.source.stage_at(step - 1)
        stage = stage or Stage(1, ((1, 1),), range(run.first_step, max_steps), np.arange(len(run.setup.dataset)))
        if run.curriculum:
            log.metrics["stage"] = stage.number
            if step - 1 == stage.steps.start:
                log.event("stage", step, stage=stage.number, cells=stage.cells, steps=len(stage.steps))
        if run.steering:
            run.steering.after_step(step)
        ends_round, ran_away = run.source.ends_round(step - 1), bool(run.monitor and "runaway_kl" in run.monitor.warned)
        moved_by = run.updates.after_step(step, stage, ends_round, ran_away) if run.updates else 0.0
        if run.monitor:
            run.monitor.after_step(step, moved_by)
        run.finished_step = step

    def begin_epoch(self, control: Any) -> None:
        """A round's responses are sampled here, before its first step, since the grid goes by their rewards."""
        if self.run.stream:
            self.run.stream.begin_epoch()
        try:
            self.run.source.begin_epoch(self._state.global_step)
        except Preempted:
            self.run.setup.loader.set_sampler([])
            control.should_training_stop = True

    def begin_step(self, loaded: list[Any]) -> list[Any]:
        """Returns the batches to train on, given those that the trainer has loaded."""
        self.abandon_step()
        if self.run.stream:
            self.run.stream.add(loaded)
        self._current = self._step(self._state.global_step, loaded)
        return next(self._current) or []

    def after_optimizer_step(self) -> None:
        if self._current:
            next(self._current)

    def end_step(self, control: Any) -> None:
        if current := self._current:
            self._current = None
            next(current, None)
        if (best := self.run.best_weights) and best.wants_evaluation(self._state.global_step):
            control.should_evaluate = True
        self._stop_if_unhealthy(control)

    def abandon_step(self) -> None:
        if current := self._current:
            self._current = None
            current.close()

    def end_epoch(self, control: Any) -> None:
        if (best := self.run.best_weights) and best.has_evaluated(self._state.global_step):
            control.should_evaluate = False  # Or eval_strategy="epoch" would repeat that evaluation.
        if (monitor := self.run.monitor) and control.should_training_stop:
            monitor.check(self._state.global_step)
            # Under save_strategy="best", an evaluation overrules our wish to save.
            if monitor.wants_stop and not any(ranks.gather(self.run.saved_step == self._state.global_step)):
                self._stop_if_unhealthy(control)

    def after_evaluation(self) -> None:
        if self.run.best_weights:
            self.run.best_weights.after_evaluation(self._state.log_history[-1])

    def after_log(self, control: Any) -> None:
        entry = self._state.log_history[-1]
        self.run.setup.log.copy_log(entry)
        if self.run.monitor and self.run.is_open and "loss" in entry:
            self.run.monitor.after_log(entry)
            self._stop_if_unhealthy(control)

    def _stop_if_unhealthy(self, control: Any) -> None:
        if (monitor := self.run.monitor) and monitor.wants_stop:
            monitor.check(self._state.global_step)
            if self.run.updates:  # For a checkpoint that the trainer's arguments may not have foreseen.
                self.run.updates.write_ahead(will_save=True)
            control.should_save = control.should_training_stop = True
