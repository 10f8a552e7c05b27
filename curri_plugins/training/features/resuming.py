"""Checks that a resumed run has the same settings, data and reference model, and restores its plugins' state."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from curri_plugins import migrations
from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.data import prompt_index
from curri_plugins.models.generation import budget
from curri_plugins.models.weights import adapters, sharding
from curri_plugins.plugins import calls
from curri_plugins.sampling.scale import AUTO
from curri_plugins.training import checkpoint
from curri_plugins.training.component import Component, RunContext
from curri_plugins.training.features.reference import at_initial_reference
from curri_plugins.training.features.sampling import StepSource

# The stored settings that follow from the rows.
_DERIVED_FROM_ROWS = ("scores", "rows_per_epoch", "max_steps")
# The kinds of plugin whose state is the same on every process, and so can be read as a checkpoint is written.
_SAME_EVERYWHERE = frozenset({"selector", "reference_policy", "loss"})


class RunSettings(Component):
    """Writes the run's settings to `plan.json`, and raises if a resumed run has other settings or data."""

    name = "settings"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        if run.stored.get("settings") is not None:
            run.has_same_rows = not self._reads_rows_differently()
            self._check_is_same_run()
        elif run.state.global_step and run.config.has_plan:
            ranks.notify(
                f"The checkpoint was made without our callbacks. They start now, at step {run.state.global_step + 1}."
            )

    def start(self) -> None:
        run = self.run
        if run.config.reference_policy:
            run.log.metrics.setdefault("reference_updates", 0)
        run.log.write(prompt_index.write, run.log.folder, run.data.fingerprint.prompts, run.state.global_step > 0)
        run.log.open(run.config.describe() | self._describe_trainer(), run.state.log_history)

    def state_dict(self) -> files.Record | None:
        return self._settings_that_must_hold() if self.run.config.has_plan else None

    def _describe_trainer(self) -> files.Record:
        run = self.run
        model = getattr(run.model, "name_or_path", None) or None
        health = None
        if run.config.health:
            health = {name: value for name, value in vars(run.config.health).items() if name != "generator"}
            del health["ref_model"]
        return {
            "trainer": run.adapter.family,
            "max_steps": run.timeline.max_steps,
            "seed": run.args.seed,
            "model": model,
            "model_weights": identity.weights_of(model) if run.log.writes else None,
            "revision": (getattr(run.args, "model_init_kwargs", None) or {}).get("revision"),
            "dtype": str(getattr(run.model, "dtype", "")).removeprefix("torch."),
            "learning_rate": run.args.learning_rate,
            "beta": getattr(run.args, "beta", None),
            "dataset": run.data.given.info.dataset_name,
            "chat": run.data.is_chat,
            "health": health,
        }

    def _settings_that_must_hold(self) -> files.Record:
        run = self.run
        config, data, timeline = run.config, run.data, run.timeline
        reads_scores = config.labelled_by and not config.online
        label_column = config.soft_labels.column if config.soft_labels else None
        settings = config.describe() | {
            "data": data.fingerprint.tokens,
            "scores": data.hash_scores(label_column) if reads_scores else None,
            "rows_per_epoch": None if data.is_stream else timeline.epoch_rows,
            "global_batch": timeline.step_rows,
            "seed": [run.args.seed, run.order_seed],
        }
        # One traversal spans the whole run, so its length is part of the plan. Epochs and rounds may be added.
        if config.curriculum and config.curriculum.selector.traits.plan and not config.has_rounds:
            settings["max_steps"] = timeline.max_steps
            if config.curriculum.describe()["pacing"] == "per_epoch":
                settings["max_steps"] = min(timeline.max_steps, timeline.span(run.state.global_step - 1).stop)
        return settings

    def _reads_rows_differently(self) -> bool:
        """Return whether an earlier release made the checkpoint, and this one gets other rows from the same source."""
        run = self.run
        if not migrations.predates_current_reader(run.stored):
            return False
        if run.has_same_tokens:
            rows_per_epoch = self._settings_that_must_hold()["rows_per_epoch"]
            return migrations.pooled_pairs_otherwise(run.stored, rows_per_epoch)
        has_other_text = run.data.fingerprint.text != (run.stored["fingerprint"] or {}).get("text")
        return has_other_text and (run.data.is_stream or run.data.is_from_our_reader)

    def _check_is_same_run(self) -> None:
        run = self.run
        fingerprint = run.data.fingerprint
        current = self._settings_that_must_hold()
        stored = migrations.with_input_format(run.stored, current) | {"data": fingerprint.tokens}
        if run.has_same_rows:
            fingerprint.check_is_same(run.stored["settings"]["data"], run.stored["fingerprint"])
        else:
            stored |= {name: current[name] for name in _DERIVED_FROM_ROWS if name in current}
            ranks.warn(
                "The rows differ from those of the checkpoint, which an earlier release made. Either the data has "
                "changed, or this release corrects how it is read (see the changelog). Training continues with the "
                "new rows, in a new order."
            )
        if run.config.reward_scale not in (AUTO, None):
            stored["the reward_scale"] = run.scale.value
            current["the reward_scale"] = run.config.reward_scale
        checkpoint.check_same_settings(_without_kl_settings(stored), _without_kl_settings(current))


class InitialReference(Component):
    """Raises if a resumed run does not have the reference that it started with.

    TRL makes the reference from the model that it is given. If that model is the checkpoint, the run would go on
    against the wrong reference, and nothing else would show it.
    """

    name = "initial_reference"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._reference = run.adapter.reference_model
        with at_initial_reference(run):
            self._is_trained_adapter = adapters.reference_differs_from_base(run.model)
            self._checksum = None if getattr(run.args, "sync_ref_model", False) else self._take_checksum()
            """The reference's checksum. None if its weights are unavailable, or cannot be compared between runs."""
        self._began_from_adapter = self._is_trained_adapter and not run.state.global_step
        if run.resumed_from:
            self._check_is_same(run.resumed_from)

    def start(self) -> None:
        self.run.log.add_settings(began_from_adapter=self._began_from_adapter)

    def state_dict(self) -> files.Record:
        return {"checksum": self._checksum, "began_from_adapter": self._began_from_adapter}

    def restore(self, state: files.Record, folder: Path) -> None:
        self._began_from_adapter = state["began_from_adapter"]

    def _check_is_same(self, path: Path) -> None:
        recorded = self.run.stored.get("initial_reference", {}).get("checksum")
        if recorded is None or self._checksum is None:
            differs = self._was_loaded_from_run(path)
        else:
            differs = recorded != self._checksum
        if any(ranks.gather(differs)):
            raise CurriError(
                f"The reference model is not the one that the run in {path} started with. TRL makes the "
                "reference from the model that it is given, so pass the run's initial model (and its ref_model, if it "
                "had one), not a checkpoint. resume_from_checkpoint loads the trained weights."
            )

    def _take_checksum(self) -> int | None:
        policy = self.run.model
        if self._reference is not None:
            return _sum_of_bits(self._reference, list(sharding.parameters(self._reference).values()))
        if not adapters.is_peft(policy):
            return None
        # PiSSA and similar methods compute their initial adapter, and the result depends on the hardware.
        if getattr(policy.active_peft_config, "init_lora_weights", None) not in (True, "gaussian"):
            return None
        # B is zero in a new adapter, so having no reference adapter gives the same sum. A is random.
        pairs = adapters.paired_parameters(policy)
        return _sum_of_bits(policy, [of_reference for name, (_, of_reference) in pairs.items() if ".lora_B." in name])

    def _was_loaded_from_run(self, path: Path) -> bool:
        """Return whether the reference was loaded from the checkpoint or another model of its run, without hashing."""
        run, stored = self.run, self.run.stored
        if self._reference is None and adapters.is_peft(run.model):
            is_known = stored and stored["run"] and not stored["first_step"]
            began_from_base = is_known and not stored["initial_reference"]["began_from_adapter"]
            return bool(began_from_base and self._is_trained_adapter)
        if self._reference is None and not getattr(run.args, "precompute_ref_log_probs", False):
            return False
        name = getattr(run.model if self._reference is None else self._reference, "name_or_path", None)
        if not name or not Path(name).is_dir():
            return False
        run_id = identity.claimed_run(Path(name))
        return Path(name).samefile(path) or (run_id is not None and run_id == identity.claimed_run(path))


class SamplingBudget(Component):
    """Saves how many tokens the sampling engine holds at once, since other batches would round differently."""

    name = "sampling_budget"
    depends_on_rows = True

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.online is not None or run.config.moves_reference

    def state_dict(self) -> Any:
        return self.run.models.engine.budget

    def restore(self, state: Any, folder: Path) -> None:
        self.run.models.engine.budget = budget.resumed_budget(state)


class RewardScaleState(Component):
    """Saves the reward scale. `RunContext` loads it, since the other components need it as they are built."""

    name = "reward_scale"
    _before_sampling: files.Record

    @contextmanager
    def around_sampling(self) -> Iterator[None]:
        self._before_sampling = asdict(self.run.scale)
        yield

    def state_dict(self) -> files.Record | None:
        if not self.run.config.has_plan:
            return None
        return self._before_sampling if _will_sample_again(self.run) else asdict(self.run.scale)


class PluginStates(Component):
    """Saves the state of the plugins.

    Each process judges other prompts, so the states of most plugins are gathered from all processes. That happens only
    between rounds, since a resumed run begins an unfinished round again.
    """

    name = "plugins"
    depends_on_rows = True

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._export(run.config.plugins)  # A state that cannot be stored raises now, not at the first checkpoint.
        self._by_process: list[files.Record] = []
        self._before_sampling: list[files.Record] = []

    def start(self) -> None:
        self._gather()

    @contextmanager
    def around_sampling(self) -> Iterator[None]:
        self._before_sampling = self._by_process
        yield
        self._gather()

    def state_dict(self) -> list[files.Record] | None:
        if not self.run.config.has_plan:
            return None
        by_process = self._before_sampling if _will_sample_again(self.run) else self._by_process
        return [states | self._export(_SAME_EVERYWHERE) for states in by_process]

    def restore(self, state: list[files.Record], folder: Path) -> None:
        states = state[ranks.index() % len(state)]
        for kind, plugin in self.run.config.plugins.items():
            if states.get(kind) is not None:
                plugin.instance.load_state_dict(states[kind])

    def _gather(self) -> None:
        self._by_process = ranks.gather(self._export(self.run.config.plugins.keys() - _SAME_EVERYWHERE))

    def _export(self, kinds: Collection[str]) -> files.Record:
        plugins = self.run.config.plugins
        return {kind: calls.export_state(plugin) for kind, plugin in plugins.items() if kind in kinds}


def _will_sample_again(run: RunContext) -> bool:
    source = run.find(StepSource)
    return source is not None and source.will_sample_again


def _without_kl_settings(settings: files.Record) -> files.Record:
    """Drop the KL target and budget, which a resumed run may change. A fixed reference equals no reference policy."""
    policy = settings["reference_policy"] or {"name": "fixed"}
    policy = {name: value for name, value in policy.items() if name != "max_kl"}
    return settings | {"reference_policy": policy, "target_kl": None}


def _sum_of_bits(model: Any, parameters: list[Any]) -> int:
    """Add up the weights' bits in bfloat16, so that the sum depends on neither sharding nor mixed precision."""
    total = 0
    for parameter in parameters:
        values = sharding.own_values(parameter)
        bits = values.bfloat16().view(torch.int16) if values.is_floating_point() else values
        total += int(bits.sum())
    return sum(ranks.gather(total)) if sharding.is_sharded(model) else total
