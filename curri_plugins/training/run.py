"""The parts of one call of `train()`: starting them, saving them in a checkpoint, and restoring them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from curri_plugins import migrations
from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.data import prompt_index
from curri_plugins.data.reading import READ
from curri_plugins.models.generation import budget
from curri_plugins.models.weights import adapters, workarounds
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.references.moving import MovingReference
from curri_plugins.sampling import generators
from curri_plugins.sampling.scale import AUTO
from curri_plugins.training.adapters import Adapter
from curri_plugins.training.adapters.transforms import has_transform
from curri_plugins.training.batches import trained
from curri_plugins.training.batches.rounds import RoundSource
from curri_plugins.training.batches.source import GroupSource
from curri_plugins.training.batches.steps import StepSource
from curri_plugins.training.batches.stored import StoredSource
from curri_plugins.training.best_weights import BestWeights
from curri_plugins.training.config import RunConfig
from curri_plugins.training.curriculum import SCORES_FILE, Curriculum
from curri_plugins.training.health.monitor import Monitor
from curri_plugins.training.health.probe import Probe
from curri_plugins.training.learning_rate import follow_new_rate
from curri_plugins.training.objective.reference_cache import CACHE_FILE
from curri_plugins.training.reference.resuming import InitialReference
from curri_plugins.training.reference.updates import REFERENCE_FILE, Updates
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup
from curri_plugins.training.state import checkpoint
from curri_plugins.training.state.stream import StreamRecord
from curri_plugins.training.steering import Steering

_SAME_EVERYWHERE = {"selector", "reference_policy", "loss"}
"""The kinds of plugin whose state is read as a checkpoint is written."""
_OF_THE_ROWS = ("scores", "rows_per_epoch", "max_steps")
"""The stored settings that follow from the rows."""
_NO_START = (
    "needs the starting model, and cannot copy sharded weights. Use LoRA or a reference that starts as the model does "
    "and is not synced or precomputed (in GRPO and RLOO, a beta above 0)"
)


class Run:
    def __init__(
        self, config: RunConfig, setup: Setup, adapter: Adapter, moving: MovingReference | None, probe: Probe | None
    ) -> None:
        self.config, self.setup, self.adapter, self._probe = config, setup, adapter, probe
        self.monitor = Monitor(config, setup, probe) if config.health else None
        scheduler = adapter.trainer.lr_scheduler
        self.steering = Steering(config, setup, probe, scheduler) if config.target_kl and probe else None
        self._moving, self._cache = moving, adapter.reference_cache
        self.is_open = False
        self.saved_step: int | None = None
        self._best_step: int | None = None
        self._stored: tuple[files.Record | None, Path | None] = (None, None)
        """Our state and our folder in the checkpoint that is resumed."""
        self.best_weights: BestWeights | None = None
        self._learning_rate: float | None = setup.args.learning_rate
        """The one that the run was given. None if it comes from a checkpoint that does not record it."""
        if config.online:
            every, timeline = config.resample_every, setup.timeline
            has_one_round = isinstance(every, int) and timeline.max_steps <= every * timeline.epoch_steps
            reference_moves = moving is not None and config.anchor == "current" and not has_one_round
            generators.check_stays_fresh(config.online.generator, not has_one_round, reference_moves)
        self.selection = selection = Selection(config.curriculum.selector if config.curriculum else None, setup)
        self.curriculum = Curriculum(config, setup, selection) if config.curriculum else None
        self.source: GroupSource
        if own_source := adapter.own_source(config, setup, selection, self.curriculum):
            self.source = own_source
        elif config.sampling:
            kind = StepSource if config.resample_every == "step" else RoundSource
            self.source = kind(config, setup, selection, self.curriculum, self._around_sampling)
        else:
            self.source = StoredSource(config, setup, selection, self.curriculum, adapter.grouped)
        self.updates = Updates(config, moving, setup) if moving else None
        self.first_step = self.finished_step = setup.state.global_step
        self.stream = StreamRecord(setup.loader, setup.args, setup.state) if config.reads_data else None
        self._initial_reference = InitialReference(setup.model, adapter.reference_model, moving, setup.args)
        self._first_format = files.FORMAT_VERSION
        self._began_from_adapter = adapters.reference_differs_from_base(setup.model) and not self.first_step
        self._plugin_states = self._states_before_sampling = list[files.Record]()
        self._scale_before_sampling = asdict(setup.scale)

    @property
    def kept_step(self) -> int:
        """Of the weights that the model has now."""
        return self.setup.state.global_step if self._best_step is None else self._best_step

    @property
    def waits_for_prompts(self) -> bool:
        """Whether an environment makes the prompts, and no step has shown any yet."""
        return self.setup.seen_prompts == []

    def start(self, resumed_from: Path | None, state: files.Record | None) -> None:
        """`state` is ours in the checkpoint that is resumed."""
        setup, step = self.setup, self.setup.state.global_step
        # If one cannot be stored, better to fail now than at the first checkpoint.
        self._export_states(*self.config.plugins)
        stored = (state, resumed_from / checkpoint.FOLDER) if state and resumed_from else None
        has_plan = bool(state and state["settings"] is not None)  # A run that was only packed or watched has none.
        has_same_rows = self._check_is_same_run(state) if state and has_plan else True
        if resumed_from:
            self._initial_reference.check_is_same(resumed_from, state)
        setup.log.identify(resumed_from, state)
        if self._cache:
            self._cache.restore(stored[1] / CACHE_FILE if stored else None)
        if resumed_from:
            workarounds.load_renamed_weights(setup.model, resumed_from)
        if stored:
            self._first_format = stored[0]["first_format"]
            self._began_from_adapter = stored[0]["began_from_adapter"]
            setup.log.restore(stored[0]["log"], stored[1])
            if setup.rewards and stored[0]["rewards"] and has_same_rows:
                setup.rewards.restore(stored[0]["rewards"], stored[1])
        if stored and has_plan:
            self._restore(*stored, has_same_rows)
        elif step and self.config.reads_data:
            ranks.notify(f"The checkpoint was made without our callbacks. They start now, at step {step + 1}.")
        self._open_log()
        source, max_steps = self.source, setup.timeline.max_steps
        source.start(range(min(self.first_step, max_steps - 1), max_steps))
        if self.updates:
            self.updates.write_ahead()
            self.updates.warn_if_idle(
                source.has_rounds or bool((planned := self.selection.schedule) and planned.stages[1:])
            )
        if setup.seen_prompts is not None and state:
            setup.seen_prompts = state["seen_prompts"] or []
        self._stored = stored or (None, None)
        if not self.waits_for_prompts:
            self._start_measuring()
        if resumed_from and not self.steering:
            self._resume_learning_rate(state)
        if self.config.keeps_best and (self.steering or resumed_from):
            self.best_weights = BestWeights(setup, self.adapter)
            self.best_weights.start(state and state["best_weights"], stored and stored[1])
        self._note_plugin_states()
        self.is_open = True

    def see_batches(self, batches: list[Any], sampled: Sequence[RowResult]) -> None:
        """Called with each step's tokenized batches, before the weights change."""
        if self.waits_for_prompts:
            self.setup.seen_prompts = trained.prompts(batches)
            self._start_measuring()
        if self.steering:
            self.steering.before_step(batches, sampled)

    def save(self) -> None:
        setup, step = self.setup, self.setup.state.global_step
        folder = setup.log.folder.with_name(f"checkpoint-{step}")
        # The trainer also asks for our state as a `train()` begins, which may follow one that ended in an error.
        if self.waits_for_prompts or not (setup.log.writes and checkpoint.is_being_written(folder)):
            return
        large: dict[str, Path | bytes | bytearray] = {**setup.log.journals, **self.source.large_files()}
        if self.curriculum:
            large[SCORES_FILE] = setup.log.folder / SCORES_FILE
        if self.updates:
            large[REFERENCE_FILE] = self.updates.file()
        if setup.rewards:
            large |= setup.rewards.large_files()
        if self._probe:
            large |= self._probe.starting_model.large_files()
        if self.steering:
            large |= self.steering.large_files()
        if self.best_weights:
            large |= self.best_weights.large_files()
        if self._cache:
            large[CACHE_FILE] = self._cache.save(setup.log.folder / CACHE_FILE)
        samples_again = self.source.will_sample_again(step)
        plugin_states = self._states_before_sampling if samples_again else self._plugin_states
        state = {
            "run": setup.log.run_id,
            "test_size": 0 if self.config.held_out is None else self.config.test_size,
            "num_train_epochs": setup.args.num_train_epochs,
            "learning_rate": self._learning_rate,
            "dates": setup.dates,
            "seen_prompts": setup.seen_prompts,
            "reward_scale": self._scale_before_sampling if samples_again else asdict(setup.scale),
            "settings": self._settings_that_must_hold() if self.config.reads_data else None,
            "fingerprint": setup.fingerprint.state_dict(),
            "stream": self.stream and self.stream.state_dict(),
            "reference_checksum": self._initial_reference.checksum,
            "first_format": self._first_format,
            "began_from_adapter": self._began_from_adapter,
            "first_step": self.first_step,
            "finished_step": self.finished_step,
            "plugins": [states | self._export_states(*_SAME_EVERYWHERE) for states in plugin_states],
            "log": setup.log.state_dict(),
            "selection": self.selection.state_dict(),
            "rewards": setup.rewards and setup.rewards.state_dict(),
            "updates": self.updates and self.updates.state_dict(),
            "sampling_budget": setup.models.engine.budget if self.config.online or self.updates else None,
            "health": self.monitor and self.monitor.state_dict(),
            "probe": self._probe and self._probe.state_dict(),
            "steering": self.steering and self.steering.state_dict(),
            "best_weights": self.best_weights and self.best_weights.state_dict(),
            **self.source.state_dict(),
        }
        checkpoint.save(folder, state, large, setup.state)
        self.saved_step = step

    def close(self) -> None:
        self._note_best_weights()
        self.source.close()
        if self.setup.rewards:
            self.setup.rewards.close(self.setup.state.global_step)
        if self.updates:
            self.updates.close()
        if self.steering and not self.waits_for_prompts:
            self.steering.close()
        if self._probe:
            self._probe.starting_model.close()

    def release(self) -> None:
        self.is_open = False
        self.source.release()
        if self.steering:
            self.steering.release()

    def _note_best_weights(self) -> None:
        """Record which weights the run ends with, if the trainer or `BestWeights` has chosen them."""
        setup = self.setup
        if self.best_weights and (best := self.best_weights.close()) is not None:
            setup.log.event("best_model", best, chosen_on="held_out")
        elif setup.args.load_best_model_at_end and (best := setup.state.best_global_step):
            setup.log.event("best_model", best)
        else:
            return
        self._best_step = best
        if self.monitor and 0 < best < setup.state.global_step:
            self.monitor.check_kept(best)

    def _resume_learning_rate(self, state: files.Record | None) -> None:
        stored_rate = state["learning_rate"] if state else None
        if self.config.keeps_stored_rate:
            self._learning_rate = stored_rate
        else:
            was_steered = bool(state and state["steering"])
            follow_new_rate(self.adapter.trainer.lr_scheduler, self.setup.args.learning_rate, stored_rate, was_steered)

    def _start_measuring(self) -> None:
        state, folder = self._stored
        self._start_probe(state, folder)
        if self.monitor:
            self.monitor.start(state and state["health"])

    def _start_probe(self, state: files.Record | None, folder: Path | None) -> None:
        if not self._probe:
            return
        try:
            self._probe.start(state and state["probe"], folder)
            why = None if self._probe.starting_model.kind else _NO_START
            if self.steering and not why:
                self.steering.start(state and state["steering"], folder)
        except CurriError as error:
            if self.monitor or not self.config.target_gives_way:
                raise
            why, self._probe = f"cannot sample. {str(error).rstrip('.')}", None
        if self.steering and why:
            self.config.drop_target(why)
            self.steering = None
            self.setup.log.add_settings(target_kl=None)

    def _open_log(self) -> None:
        setup = self.setup
        if self.config.reference_policy:
            setup.log.metrics.setdefault("reference_updates", 0)
        about = {"trainer": self.adapter.family, "max_steps": setup.timeline.max_steps, "seed": setup.args.seed}
        about["model"] = getattr(setup.model, "name_or_path", None) or None
        about["model_weights"] = identity.weights_of(about["model"]) if setup.log.writes else None
        about["revision"] = (getattr(setup.args, "model_init_kwargs", None) or {}).get("revision")
        dtype = str(getattr(setup.model, "dtype", "")).removeprefix("torch.")
        about |= {name: getattr(setup.args, name, None) for name in ("learning_rate", "beta")}
        about |= {"dataset": setup.given_dataset.info.dataset_name, "dtype": dtype}
        health = vars(self.config.health) if self.config.health else {}
        about["health"] = {
            name: value for name, value in health.items() if name not in ("ref_model", "generator")
        } or None
        about |= {"chat": setup.is_chat, "began_from_adapter": self._began_from_adapter}
        if (held_out := self.config.held_out) is not None:
            mark = {"run": setup.log.run_id} if setup.log.run_id else {}
            setup.log.write(files.write_lines, setup.log.folder / files.HELD_OUT, (row | mark for row in held_out))
        setup.log.write(prompt_index.write, setup.log.folder, setup.fingerprint.prompts, setup.state.global_step > 0)
        setup.log.open(self.config.describe() | about, setup.state.log_history)

    def _check_is_same_run(self, state: files.Record) -> bool:
        """Raise unless the checkpoint can be resumed. Return whether its plan for the rows still holds."""
        fingerprint = self.setup.fingerprint
        stored, current = state["settings"] | {"data": fingerprint.tokens}, self._settings_that_must_hold()
        has_same_rows = not self._reads_rows_differently(state)
        if has_same_rows:
            fingerprint.check_is_same(state["settings"]["data"], state["fingerprint"])
        else:
            stored |= {name: current[name] for name in _OF_THE_ROWS if name in current}
            ranks.warn(
                "The rows differ from those of the checkpoint, which an earlier release made. Either the data has "
                "changed, or this release corrects how it is read (see the changelog). Training goes on with the new "
                "rows, in an order that is planned afresh."
            )
        if self.config.reward_scale not in (AUTO, None):
            stored["the reward_scale"], current["the reward_scale"] = self.setup.scale.value, self.config.reward_scale
        checkpoint.check_same_settings(_without_budget(stored), _without_budget(current))
        # Other tokens are accepted above only where the chat template prints another date.
        if self.stream and state["settings"]["data"] == fingerprint.tokens:
            self.stream.restore(state.get("stream"))
        return has_same_rows

    def _reads_rows_differently(self, state: files.Record) -> bool:
        setup, fingerprint = self.setup, self.setup.fingerprint
        is_ours = setup.is_stream or (setup.given_dataset.info.description or "").startswith(READ)
        has_other_text = fingerprint.text != (state["fingerprint"] or {}).get("text")
        has_changed = has_other_text and state["settings"]["data"] != fingerprint.tokens
        return is_ours and has_changed and migrations.predates_reader(state, fingerprint.notes)

    def _restore(self, state: files.Record, folder: Path, has_same_rows: bool) -> None:
        if self.updates:
            self.updates.restore(state["updates"], folder)
        if not has_same_rows:
            return
        self.first_step, self.finished_step = state["first_step"], state["finished_step"]
        states = state["plugins"][ranks.index() % len(state["plugins"])]
        for kind, plugin in self.config.plugins.items():
            if states.get(kind) is not None:
                plugin.instance.load_state_dict(states[kind])
        self.selection.restore(state["selection"])
        if self.curriculum:
            has_same_tokens = state["settings"]["data"] == self.setup.fingerprint.tokens
            # A transform may be random, so its prompts need not get the same scores again.
            self.curriculum.restore(folder, has_same_tokens and not has_transform(self.setup.given_dataset))
        if state["sampling_budget"]:  # Other batches would round otherwise.
            self.setup.models.engine.budget = budget.resumed(state["sampling_budget"])
        self.source.restore(state, folder)

    def _settings_that_must_hold(self) -> files.Record:
        setup, config = self.setup, self.config
        reads_scores = config.labelled_by and not config.online
        column = config.soft_labels.column if config.soft_labels else None
        settings = config.describe() | {
            "data": setup.fingerprint.tokens,
            "scores": setup.hash_scores(column) if reads_scores else None,
            "rows_per_epoch": None if setup.is_stream else setup.timeline.epoch_rows,
            "global_batch": setup.timeline.step_rows,
            "seed": [setup.args.seed, setup.order_seed],
        }
        # One traversal spans the whole run, so its length is part of the plan. Epochs and rounds may be added.
        if (curriculum := config.curriculum) and curriculum.selector.traits.plan and not self.source.has_rounds:
            last, epoch_end = setup.timeline.max_steps, setup.timeline.span(setup.state.global_step - 1).stop
            settings["max_steps"] = min(last, epoch_end) if curriculum.describe()["pacing"] == "per_epoch" else last
        return settings

    @contextmanager
    def _around_sampling(self) -> Iterator[None]:
        self._states_before_sampling, self._scale_before_sampling = self._plugin_states, asdict(self.setup.scale)
        with self._moving.at(self.config.anchor) if self._moving else nullcontext():
            yield
        if self.updates:
            self.updates.make_deferred_move()
        if self._cache and self.config.online:  # Or the values of responses that do not come again would pile up.
            self._cache.forget()
        self._note_plugin_states()

    def _note_plugin_states(self) -> None:
        """Each rank's, since each judges other prompts; and only between rounds, since half a round is begun again."""
        self._plugin_states = ranks.gather(self._export_states(*self.config.plugins.keys() - _SAME_EVERYWHERE))

    def _export_states(self, *kinds: str) -> files.Record:
        return {kind: calls.export_state(plugin) for kind, plugin in self.config.plugins.items() if kind in kinds}


def _without_budget(settings: files.Record) -> files.Record:
    """A run may go on with another KL target or budget, as warnings advise. A fixed reference is as good as none."""
    policy = settings["reference_policy"] or {"name": "fixed"}
    policy = {name: value for name, value in policy.items() if name != "max_kl"}
    return settings | {"reference_policy": policy, "target_kl": None}
