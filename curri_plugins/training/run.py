"""One call of `trainer.train()`: a list of components, and the loops that pass the trainer's events to them."""

from pathlib import Path
from typing import Any

from transformers import TrainerControl

from curri_plugins.base import files
from curri_plugins.models.weights import workarounds
from curri_plugins.training import checkpoint
from curri_plugins.training.component import Component, RunContext, Step
from curri_plugins.training.features.auto import MethodsNotice
from curri_plugins.training.features.curriculum import Curriculum, RowFeedback, Selection
from curri_plugins.training.features.dpop import DPOPPenalty
from curri_plugins.training.features.groups import OfflineSource
from curri_plugins.training.features.grpo import EnvironmentPrompts, GenerationSource, RewardSource
from curri_plugins.training.features.grpo_generation import EngineGeneration
from curri_plugins.training.features.grpo_packing import PackedPasses
from curri_plugins.training.features.health import HealthMonitor
from curri_plugins.training.features.held_out import BestWeights, HeldOutPrompts, TrainerBestModel
from curri_plugins.training.features.held_out_reward import HeldOutReward
from curri_plugins.training.features.learning_rate import ResumedLearningRate
from curri_plugins.training.features.packing import ReferenceCacheKeeper
from curri_plugins.training.features.probe import Probe
from curri_plugins.training.features.reference import ReferenceUpdater
from curri_plugins.training.features.resuming import (
    InitialReference,
    PluginStates,
    RewardScaleState,
    RunSettings,
    SamplingBudget,
)
from curri_plugins.training.features.rewards import RewardRecord
from curri_plugins.training.features.rounds import RoundSource
from curri_plugins.training.features.sampling import StepSource
from curri_plugins.training.features.streams import DroppedRows, StreamRecord
from curri_plugins.training.features.target_kl import TargetKL

COMPONENTS: list[type[Component]] = [
    # What identifies the run and its data.
    RunSettings,
    HeldOutPrompts,
    StreamRecord,
    DroppedRows,
    # Whether training helped. It comes early so that it is closed late, after the best weights have been restored.
    HeldOutReward,
    # A step's rows.
    Selection,
    RewardRecord,
    EnvironmentPrompts,
    Curriculum,
    # A step's batches. Each run uses exactly one of these sources.
    OfflineSource,
    RoundSource,
    StepSource,
    RewardSource,
    GenerationSource,
    # Faster passes and sampling.
    ReferenceCacheKeeper,
    PackedPasses,
    EngineGeneration,
    # What the step's passes tell.
    RowFeedback,
    # The learning rate.
    Probe,
    TargetKL,
    ResumedLearningRate,
    # The loss. It depends on whether the KL target could start.
    DPOPPenalty,
    # The reference.
    ReferenceUpdater,
    InitialReference,
    # Checks on the model.
    HealthMonitor,
    BestWeights,
    TrainerBestModel,
    # The rest of what an exact resume needs.
    SamplingBudget,
    RewardScaleState,
    PluginStates,
    MethodsNotice,
]
"""Every component that a run can have, in the order in which they get each event."""

# The keys of a checkpoint's state that belong to no component.
_OWN_KEYS = (
    "version",
    "id",
    "sizes",
    "first_format",
    "run",
    "log",
    "dates",
    "fingerprint",
    "first_step",
    "finished_step",
)


class Run:
    """Passes the trainer's events to the components, and saves and restores their state.

    Args:
        context: What the components share.
        dates: The dates that the chat template prints, which a resumed run must print too.
    """

    def __init__(self, context: RunContext, dates: dict[str, str]) -> None:
        self.context = context
        self.is_open = False
        """True from the end of `start` until the run ends."""
        self._dates = dates
        self._step: Step | None = None
        self._finished_step: int = context.state.global_step

    @property
    def components(self) -> list[Component]:
        return self.context.components

    def start(self) -> None:
        """Build the components, restore them if the run is resumed, and start them."""
        context = self.context
        for kind in COMPONENTS:
            if kind.is_used(context):
                context.components.append(kind(context))
        names = [*_OWN_KEYS, *(component.name for component in self.components if component.name)]
        assert len(set(names)) == len(names), f"Two parts of the state have the same name: {names}"
        context.log.claim_folder(context.resumed_from, context.stored)
        if context.resumed_from:
            workarounds.load_renamed_weights(context.model, context.resumed_from)
        if context.resumed_from and context.stored:
            self._restore(context.stored, context.resumed_from / checkpoint.FOLDER)
        for component in self.components:
            component.start()
        self.is_open = True
        if self._finished_step < context.state.global_step:
            # The save after SIGTERM can come between the optimizer step and the trainer's `on_step_end`.
            self.after_step(TrainerControl())

    def before_epoch(self, control: TrainerControl) -> None:
        for component in self.components:
            component.before_epoch(control)

    def before_step(self, batches: list[Any]) -> list[Any]:
        """Return the batches to train on, given those that the trainer has loaded."""
        self._leave_step()
        self._step = step = Step(self.context.state.global_step, batches)
        for component in self.components:
            component.before_step(step)
        return step.batches

    def after_optimizer_step(self) -> None:
        step = self._leave_step()
        if step is None:
            return
        for component in self.components:
            component.after_optimizer_step(step)

    def after_step(self, control: TrainerControl) -> None:
        step = self.context.state.global_step
        # The trainer makes one more step when it resumes a run that had finished.
        if step > self.context.timeline.max_steps or self.context.data.waits_for_prompts:
            return
        for component in self.components:
            component.after_step(step, control)
        self._finished_step = step

    def after_epoch(self, control: TrainerControl) -> None:
        for component in self.components:
            component.after_epoch(control)

    def after_log(self, control: TrainerControl) -> None:
        logs = self.context.state.log_history[-1]
        self.context.log.copy_metrics(logs)  # An evaluation after training belongs in the run's log too.
        if self.is_open:
            for component in self.components:
                component.after_log(logs, control)

    def save(self) -> None:
        """Add our state to the checkpoint that the trainer is writing."""
        context = self.context
        step = context.state.global_step
        folder = context.log.folder.with_name(f"checkpoint-{step}")
        # The trainer also asks for our state as `train()` begins, when it writes no checkpoint.
        if context.data.waits_for_prompts or not (context.log.writes and checkpoint.is_being_written(folder)):
            return
        large_files: dict[str, Path | bytes | bytearray] = dict(context.log.journals)
        state = {
            "run": context.log.run_id,
            "log": context.log.state_dict(),
            "dates": self._dates,
            "fingerprint": context.data.fingerprint.state_dict(),
            "first_step": context.first_step,
            "finished_step": self._finished_step,
        }
        for component in self.components:
            large_files |= component.checkpoint_files()
            if component.name:
                state[component.name] = component.state_dict()
        checkpoint.save(folder, state, large_files, context.state)
        context.saved_step = step
        context.saved_after_sigterm |= checkpoint.is_save_after_sigterm(folder)

    def close(self) -> None:
        """Finish a run that ended without an error."""
        for component in reversed(self.components):
            component.close()

    def release(self) -> None:
        """Undo the changes to the trainer. This needs no other process, so it is safe after an error."""
        self.is_open = False
        self._leave_step()
        self.context.cleanup.close()

    def _restore(self, stored: files.Record, folder: Path) -> None:
        context = self.context
        context.log.restore(stored["log"], folder, keeps_plan=context.has_same_rows)
        had_plan = stored["settings"] is not None
        if had_plan == context.config.has_plan and context.has_same_rows:  # Otherwise the plan starts at this step.
            context.first_step = stored["first_step"]
            self._finished_step = stored["finished_step"]
        for component in self.components:
            state = stored.get(component.name) if component.name else None
            if state is not None and (context.has_same_rows or not component.depends_on_rows):
                component.restore(state, folder)

    def _leave_step(self) -> Step | None:
        """Close the contexts of the step in progress, and return that step."""
        step, self._step = self._step, None
        if step:
            step.passes.close()
        return step
