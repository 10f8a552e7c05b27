"""`ReferenceUpdateCallback`: ask the reference policy after each step, and move the reference when it says so."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from accelerate.utils import send_to_device
from transformers import TrainerControl

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.checks import Count, Per, checked, takes
from curri_plugins.base.errors import CurriError, HealthWarning
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.curriculum.schedule import Stage, shuffled_passes
from curri_plugins.models.generation.draw import exact_kl
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights import sharding
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import ReferenceContext
from curri_plugins.plugins.resolve import resolve
from curri_plugins.references.drift import estimate_kl
from curri_plugins.settings import ReferenceUpdateSettings
from curri_plugins.training import checks, compat
from curri_plugins.training.adapter import Capability
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import CheckpointFiles, Component, RunContext
from curri_plugins.training.config import RunConfig
from curri_plugins.training.features.curriculum import Selection
from curri_plugins.training.features.source import Source

_REFERENCE_FILE = "reference.safetensors"
# The run warns if the KL to the reference is this many times the policy's threshold.
_OVERSHOOT_FACTOR = 10
# For a policy that measures no KL itself, the budget is checked about this many times, with so many batches and tokens.
_BUDGET_CHECKS = 10
_BUDGET_CHECK_SIZE = (1, 32)


class ReferenceUpdateCallback(CurriCallback):
    """Move the reference model to the policy when a reference policy says so.

    The default is the KL-adaptive update of 2D-Curri-DPO (arXiv 2504.07856).

    Example:
        ```python
        updates = ReferenceUpdateCallback("interval", every=100, alpha=0.5)
        trainer = DPOTrainer(model, args=args, train_dataset=dataset, callbacks=[updates])
        ```
    """

    needs = Capability.MOVE_REFERENCE

    @takes(ReferenceUpdateSettings, options="of the policy, as in `ReferenceUpdateCallback(threshold=0.1)`")
    def __init__(self, settings: ReferenceUpdateSettings, **options: Any) -> None:
        super().__init__(settings.ref_model)
        self._policy = resolve("reference_policy", settings.policy, **options)
        self.moves_reference = self._policy.traits.moves

    def check_trainer(self, trainer: Any) -> None:
        checks.check_reference_not_synced("ReferenceUpdateCallback", trainer.args)
        if not self.moves_reference:
            return
        if getattr(trainer.args, "beta", None) == 0:
            raise CurriError("With beta=0 the loss has no reference to move. Set beta, or remove the callback.")
        checks.check_nothing_precomputed("a moving reference", trainer.args)

    def configure(self, config: RunConfig) -> None:
        config.reference_policy = self._policy
        if self.moves_reference:
            config.reference_users.append(type(self).__name__)


class ReferenceUpdater(Component):
    """Measures the KL for the reference policy, and applies its updates while the model is within `max_kl`.

    Attributes:
        reference: The reference's weights.
        latest_alpha: The weight of the move that was decided at the latest step, or 0.
    """

    name = "reference"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        config = run.config
        assert config.reference_policy is not None
        self._policy = config.reference_policy
        checks.check_reference_can_move(run.model, run.adapter.reference_model)
        self.reference = run.adapter.open_moving_reference(run.model, run.adapter.reference_model)
        self.reference.check()
        self.reference.swaps_often = config.anchor == "initial" and config.resample_every == "step"
        self.reference.show(start=False)
        self.latest_alpha = 0.0
        self._path = run.log.folder / _REFERENCE_FILE
        self._count = 0
        self._warned: list[str] = []
        self._budget_check: list[float] | None = None
        """The step of the latest check against the budget, and the KL to the initial model that it found."""
        self._deferred_alpha = 0.0
        """A move that was decided at the end of a round. It is made once the next round is sampled."""
        self._written_moves: int | None = None
        """The number of reference updates at the time when the reference was last written to the run's folder."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.moves_reference

    def start(self) -> None:
        run = self.run
        self.write_ahead()
        schedule = run.get(Selection).schedule
        has_stages = run.config.has_rounds or (schedule is not None and len(schedule.stages) > 1)
        why_idle = self._policy.traits.why_idle
        if why_idle and (warning := why_idle(run.timeline.max_steps, has_stages)):
            ranks.warn(warning)

    def after_step(self, global_step: int, control: TrainerControl) -> None:
        run = self.run
        source = run.get(Source)
        stage = source.stage_at(global_step - 1)
        ends_round = source.ends_round(global_step - 1)
        self.latest_alpha = alpha = self._decide(global_step, stage, ends_round)
        if not alpha:
            return
        self._count += 1
        run.log.metrics["reference_updates"] = self._count
        run.log.event("reference_update", global_step, stage=stage.number, alpha=alpha)
        self._deferred_alpha = alpha
        # Moving at the end of a round would make the two models equal, and so switch Mix-P off, in every round.
        if not ends_round or global_step == run.timeline.max_steps:
            self._make_deferred_move()

    @contextmanager
    def around_sampling(self) -> Iterator[None]:
        with self.reference.at(self.run.config.anchor):
            yield
        self._make_deferred_move()

    def write_ahead(self, will_save: bool = False) -> None:
        """Write a sharded reference now. Gathering it takes every process, and only some write a checkpoint."""
        args = self.run.args
        may_save = will_save or args.save_strategy != "no" or getattr(args, "enable_jit_checkpoint", False)
        if self.reference.is_sharded and may_save:
            self._write()

    def state_dict(self) -> files.Record:
        return {
            "count": self._count,
            "deferred": self._deferred_alpha,
            "moves": self.reference.moves,
            "warned": self._warned,
            "measured": self._budget_check,
        }

    def checkpoint_files(self) -> CheckpointFiles:
        if not self.reference.is_sharded:
            self._write()
        elif self._written_moves != self.reference.moves:
            raise CurriError("A sharded reference cannot be saved under save_strategy='no'. Choose another strategy.")
        return {_REFERENCE_FILE: self._path}

    def restore(self, state: files.Record, folder: Path) -> None:
        self._count = state["count"]
        self._deferred_alpha = state["deferred"]
        self._warned = state["warned"]
        self._budget_check = state["measured"]
        self.reference.load(folder / _REFERENCE_FILE, state["moves"])
        if self.run.log.writes:
            files.link(folder / _REFERENCE_FILE, self._path)
        self._written_moves = self.reference.moves

    def close(self) -> None:
        ranks.gather(None)  # Another node may still be linking the file into the last checkpoint.
        if self.run.log.writes:
            self._path.unlink(missing_ok=True)

    @property
    def _max_kl(self) -> float | None:
        """The KL budget. With `"auto"` it can change, since an automatic KL target depends on the samples' length."""
        own = self._policy.traits.max_kl
        return self.run.config.max_kl if own == "auto" else own

    def _decide(self, step: int, stage: Stage, ends_round: bool) -> float:
        """Return the weight of the move that the policy asks for, or 0 if the budget forbids it."""
        run = self.run
        estimate = functools.cache(functools.partial(self._estimate_kl, step, stage))
        measured_sizes: list[tuple[int, int]] = []

        @checked
        def measure(
            *,
            batches: Count = 4,
            max_new_tokens: Count = 64,
            per: Per = "token",
            to: Literal["reference", "start"] = "reference",
        ) -> float:
            measured_sizes.append((batches, max_new_tokens))
            initial = "initial" if self.reference.moves else "current"
            kl = estimate(batches, max_new_tokens, per, initial if to == "start" else "current")
            # KL to the reference falls at each move, however far the model has gone, so the logs get both.
            run.log.pending_metrics["kl_to_start"] = estimate(batches, max_new_tokens, "token", initial)
            if to == "start":
                run.log.event("kl_to_start", step, stage=stage.number, kl=kl, max_kl=self._max_kl)
            else:
                self._log_kl(kl, step, stage)
            return kl

        steps_in_stage = step - stage.steps.start
        context = ReferenceContext(
            step, run.timeline.max_steps, stage.number, steps_in_stage, len(stage.steps), ends_round, measure
        )
        with global_generators_seeded(derive_seed(run.args.seed, "reference policy", step)):
            alpha = calls.decide(self._policy, context)
        decisions = set(ranks.gather(alpha))
        if len(decisions) > 1:
            raise CurriError(
                f"The {self._policy} must make the same decision on all processes, but gave {sorted(decisions)}."
            )
        if not alpha:
            return 0.0
        if measured_sizes or self._is_budget_check_due(step):
            batches, tokens = measured_sizes[-1] if measured_sizes else _BUDGET_CHECK_SIZE
            per = "token" if self._policy.traits.max_kl == "auto" else self._policy.traits.per
            # Without a budget this is only for the logs, and a model that we cannot sample from may still train.
            with suppress(CurriError) if self._max_kl is None else nullcontext():
                self._budget_check = [step, measure(batches=batches, max_new_tokens=tokens, per=per, to="start")]
        return 0.0 if self._is_past_budget(step) else alpha

    def _is_budget_check_due(self, step: int) -> bool:
        """Return whether to check the KL budget: at intervals, since updates can be frequent, and always near it."""
        if self._budget_check is None:
            return True
        last_step, kl = self._budget_check
        is_near = self._max_kl is not None and self._max_kl / 4 < kl <= self._max_kl
        return is_near or step - last_step >= self.run.timeline.max_steps / _BUDGET_CHECKS

    def _is_past_budget(self, step: int) -> bool:
        if self._max_kl is None or self._budget_check is None:
            return False
        kl = self._budget_check[1]
        if kl > self._max_kl:
            reason = f"KL to the initial model is {kl:.3g}, past max_kl={self._max_kl:g}"
        elif "runaway_kl" in self.run.failed_checks:
            reason = "The health checks have found the model past its KL budget"
        else:
            return False
        self._warn_once("kl_budget", step, f"{reason}, so the reference stays where it is.")
        return True

    def _estimate_kl(self, step: int, stage: Stage, batches: int, max_new_tokens: int, per: str, anchor: str) -> float:
        run = self.run
        data = run.data
        # Whole optimizer steps, so that the prompts do not depend on how a step is divided among processes.
        drawn = shuffled_passes(stage.rows, batches * run.timeline.step_rows, stream(run.args.seed, "kl", step))
        if data.has_images:
            with self.reference.at(anchor), global_generators_seeded(derive_seed(run.args.seed, "kl", step)):
                return self._kl_along_chosen(np.sort(drawn), max_new_tokens, per)
        if data.seen_prompts:
            prompts = list(itertools.islice(itertools.cycle(data.seen_prompts), len(drawn)))
        else:
            rows = data.rows.with_format(None).select(np.sort(drawn))
            encode = data.chat_tokenizer.encode
            prompts = [(row["prompt_ids"] if "prompt_ids" in row else encode(row)) or encode("") for row in rows]
        seed = derive_seed(run.args.seed, "kl samples", step)
        with self.reference.at(anchor):
            return estimate_kl(
                run.models, prompts, seed=seed, max_new_tokens=max_new_tokens, per=per, is_chat=data.is_chat
            )

    def _kl_along_chosen(self, rows: Rows, max_new_tokens: int, per: str) -> float:
        """Return the exact KL(policy ‖ reference) along the rows' chosen responses, since we cannot sample for images.

        The rows divide evenly among the processes, so all make equally many passes, as sharded weights need.
        """
        run = self.run
        networks = run.models.engine.networks
        sums = []
        with ExitStack() as stack:
            for network in networks:
                stack.enter_context(network.evaluating())
            stack.callback(sharding.reset_prefetch_trace, run.trainer.optimizer)
            for row in rows[ranks.index() :: ranks.count()].tolist():
                batch = send_to_device(dict(run.data.collate([run.data.given[row]])), run.args.device)
                # The chosen sequence comes first. Both go through the model, since the images cannot be told apart.
                positions = batch["completion_mask"][0, 1:].nonzero()[:max_new_tokens, 0]
                inputs = compat.model_arguments(batch, fused=False)
                logits = [network(**inputs).logits[0, positions].float() for network in networks]
                sums.append((exact_kl(*logits).sum().item(), len(positions)))
        totals, lengths = zip(*itertools.chain.from_iterable(ranks.gather(sums)), strict=True)
        return sum(totals) / max(sum(lengths) if per == "token" else len(lengths), 1)

    def _log_kl(self, kl: float, step: int, stage: Stage) -> None:
        threshold = self._policy.traits.threshold
        self.run.log.pending_metrics["kl"] = kl
        self.run.log.event("kl", step, stage=stage.number, kl=kl, threshold=threshold)
        if threshold and kl > _OVERSHOOT_FACTOR * threshold:
            message = (
                f"KL to the reference is {kl:.3g}, {kl / threshold:.0f} times the threshold of {threshold:g}. Either "
                "the learning rate or the interval between checks is too large. Lower learning_rate or `every`."
            )
            self._warn_once("kl_overshoot", step, message)

    def _warn_once(self, kind: str, step: int, message: str) -> None:
        if kind not in self._warned:
            self._warned.append(kind)
            self.run.log.event(kind, step, message=message)
            ranks.warn(f"At step {step}: {message}", HealthWarning)

    def _make_deferred_move(self) -> None:
        if self._deferred_alpha:
            self.reference.move(self._deferred_alpha)
            self._deferred_alpha = 0.0
            self.write_ahead()

    def _write(self) -> None:
        """Write the reference to the run's folder, if it has moved since the last time."""
        if self._written_moves != self.reference.moves:
            self.reference.save(self._path if self.run.log.writes else None)
            self._written_moves = self.reference.moves


def at_initial_reference(run: RunContext) -> AbstractContextManager[None]:
    """Return a context in which the reference has the weights that it had before it moved."""
    updater = run.find(ReferenceUpdater)
    return updater.reference.at("initial") if updater else nullcontext()
