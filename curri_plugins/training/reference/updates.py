"""The reference policy's part in a run: ask it after each step, and move the reference when it says so."""

import functools
import itertools
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from curri_plugins.base import files, ranks
from curri_plugins.base.checks import Count, Per, checked
from curri_plugins.base.errors import CurriError, HealthWarning
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.curriculum.schedule import Stage, shuffled_passes
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import ReferenceContext
from curri_plugins.references.drift import estimate_kl
from curri_plugins.references.moving import MovingReference
from curri_plugins.training.config import RunConfig
from curri_plugins.training.reference.images import kl_along_chosen
from curri_plugins.training.setup import Setup

REFERENCE_FILE = "reference.safetensors"
_FAR_PAST = 10  # Times the threshold.
_OWN_CHECKS = 10
_OWN_CHECK = 1, 32  # Its batches and tokens.


class Updates:
    def __init__(self, config: RunConfig, reference: MovingReference, setup: Setup) -> None:
        assert config.reference_policy is not None
        self._policy, self._reference, self._setup = config.reference_policy, reference, setup
        self._is_bounded = True
        self._config, traits = config, self._policy.traits
        self._per: Per = "token" if traits.max_kl == "auto" else traits.per
        self._measured: list[float] | None = None
        """The step of the latest move that was checked against the budget, and its KL to the start."""
        self._count = 0
        self._warned: list[str] = []
        self._deferred = 0.0
        """A move decided at the end of a round, to be made once the next is sampled."""
        self._written: int | None = None
        """The move after which the reference was last written to the run's folder."""
        self._path = setup.log.folder / REFERENCE_FILE

    @property
    def _max_kl(self) -> Any:
        """The run's budget can change, since an automatic KL target goes by the length of the samples."""
        if (own := self._policy.traits.max_kl) != "auto":
            return own
        return self._config.max_kl if self._is_bounded else None

    def warn_if_idle(self, has_stages: bool) -> None:
        why_idle = self._policy.traits.why_idle
        if why_idle and (warning := why_idle(self._setup.timeline.max_steps, has_stages)):
            ranks.warn(warning)

    def after_step(self, step: int, stage: Stage, ends_round: bool, ran_away: bool) -> float:
        """Returns the weight of the move. `step` counts from 1, and `ran_away` is what the health checks say."""
        setup, estimate = self._setup, functools.cache(functools.partial(self._estimate, step, stage))
        sizes = list[tuple[int, int]]()

        @checked
        def measure(
            *,
            batches: Count = 4,
            max_new_tokens: Count = 64,
            per: Per = "token",
            to: Literal["reference", "start"] = "reference",
        ) -> float:
            sizes.append((batches, max_new_tokens))
            start = "initial" if self._reference.moves else "current"
            kl = estimate(batches, max_new_tokens, per, start if to == "start" else "current")
            # KL to the reference falls at each move, however far the model has gone.
            setup.log.pending_metrics["kl_to_start"] = estimate(batches, max_new_tokens, "token", start)
            (self._note_kl_to_start if to == "start" else self._note_kl)(kl, step, stage)
            return kl

        max_steps = setup.timeline.max_steps
        context = ReferenceContext(
            step, max_steps, stage.number, step - stage.steps.start, len(stage.steps), ends_round, measure
        )
        with global_generators_seeded(derive_seed(setup.args.seed, "reference policy", step)):
            alpha = calls.decide(self._policy, context)
        if len(decisions := set(ranks.gather(alpha))) > 1:
            raise CurriError(f"The {self._policy} must decide alike on all processes, but gave {sorted(decisions)}.")
        if alpha and (self._is_bounded or self._max_kl) and (sizes or self._is_check_due(step)):
            batches, tokens = sizes[-1] if sizes else _OWN_CHECK
            # With no bound it is only for the log, and a model that we cannot sample from may still train.
            with suppress(CurriError) if self._max_kl is None else nullcontext():
                self._measured = [step, measure(batches=batches, max_new_tokens=tokens, per=self._per, to="start")]
        if alpha and self._is_past_budget(step, ran_away):
            return 0.0
        if alpha:
            self._count += 1
            setup.log.metrics["reference_updates"] = self._count
            setup.log.event("reference_update", step, stage=stage.number, alpha=alpha)
            self._deferred = alpha
            # Moving now would make the two models equal, and so switch Mix-P off, in every round.
            if not ends_round or step == max_steps:
                self.make_deferred_move()
        return alpha

    def make_deferred_move(self) -> None:
        if self._deferred:
            self._reference.move(self._deferred)
            self._deferred = 0.0
            self.write_ahead()

    def write_ahead(self, will_save: bool = False) -> None:
        """Gathering sharded weights takes every rank, and only some are there when a checkpoint is written."""
        args = self._setup.args
        will_save |= args.save_strategy != "no" or getattr(args, "enable_jit_checkpoint", False)
        if self._reference.is_sharded and will_save:
            self._write()

    def file(self) -> Path:
        """The current reference on disk. It is written only if it has moved since the last time."""
        if not self._reference.is_sharded:
            self._write()
        elif self._written != self._reference.moves:
            raise CurriError("A sharded reference cannot be saved under save_strategy='no'. Choose another strategy.")
        return self._path

    def close(self) -> None:
        ranks.gather(None)  # Another node may still be linking it into the last checkpoint.
        if self._setup.log.writes:
            self._path.unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "deferred": self._deferred,
            "moves": self._reference.moves,
            "warned": self._warned,
            "measured": self._measured,
        }

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        self._count, self._deferred = state["count"], state["deferred"]
        self._warned, self._measured = state["warned"], state["measured"]
        self._reference.load(folder / REFERENCE_FILE, state["moves"])
        if self._setup.log.writes:
            files.link(folder / REFERENCE_FILE, self._path)
        self._written = self._reference.moves

    def _estimate(self, step: int, stage: Stage, batches: int, max_new_tokens: int, per: str, anchor: str) -> float:
        setup = self._setup
        # Whole optimizer steps, so that the prompts do not depend on how a step is divided among processes.
        drawn = shuffled_passes(stage.rows, batches * setup.timeline.step_rows, stream(setup.args.seed, "kl", step))
        if setup.has_images:
            with self._reference.at(anchor), global_generators_seeded(derive_seed(setup.args.seed, "kl", step)):
                return kl_along_chosen(setup, np.sort(drawn), max_new_tokens, per)
        if setup.seen_prompts:
            prompts = list(itertools.islice(itertools.cycle(setup.seen_prompts), len(drawn)))
        else:
            rows, encode = setup.dataset.with_format(None).select(np.sort(drawn)), setup.chat_tokenizer.encode
            prompts = [(row["prompt_ids"] if "prompt_ids" in row else encode(row)) or encode("") for row in rows]
        seed = derive_seed(setup.args.seed, "kl samples", step)
        with self._reference.at(anchor):
            return estimate_kl(
                setup.models, prompts, seed=seed, max_new_tokens=max_new_tokens, per=per, is_chat=setup.is_chat
            )

    def _is_check_due(self, step: int) -> bool:
        """For a policy that measures nothing and may move at every step: now and then, and always near the budget."""
        if self._measured is None:
            return True
        last, kl = self._measured
        is_near = self._max_kl is not None and self._max_kl / 4 < kl <= self._max_kl
        return is_near or step - last >= self._setup.timeline.max_steps / _OWN_CHECKS

    def _is_past_budget(self, step: int, ran_away: bool) -> bool:
        if self._max_kl is None or self._measured is None:
            return False
        if (kl := self._measured[1]) > self._max_kl:
            why = f"KL to the starting model is {kl:.3g}, past max_kl={self._max_kl:g}"
        elif ran_away and self._is_bounded:
            why = "The health checks have found the model past its KL budget"
        else:
            return False
        self._warn_once("kl_budget", step, f"{why}, so the reference stays where it is.")
        return True

    def _note_kl(self, kl: float, step: int, stage: Stage) -> None:
        threshold = self._policy.traits.threshold
        self._setup.log.pending_metrics["kl"] = kl
        self._setup.log.event("kl", step, stage=stage.number, kl=kl, threshold=threshold)
        if threshold and kl > _FAR_PAST * threshold:
            message = (
                f"KL to the reference is {kl:.3g}, {kl / threshold:.0f} times the threshold of {threshold:g}. The "
                "learning rate is too large, or the interval between checks is: lower learning_rate, or `every`."
            )
            self._warn_once("kl_overshoot", step, message)

    def _note_kl_to_start(self, kl: float, step: int, stage: Stage) -> None:
        self._setup.log.event("kl_to_start", step, stage=stage.number, kl=kl, max_kl=self._max_kl)

    def _warn_once(self, kind: str, step: int, message: str) -> None:
        if kind not in self._warned:
            self._warned.append(kind)
            self._setup.log.event(kind, step, message=message)
            ranks.warn(f"At step {step}: {message}", HealthWarning)

    def _write(self) -> None:
        if self._written != self._reference.moves:
            self._reference.save(self._path if self._setup.log.writes else None)
            self._written = self._reference.moves
