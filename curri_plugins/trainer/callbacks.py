"""The callbacks that users write. Each checks its arguments and states its wishes; `Member` does the rest."""

import os
from collections.abc import Sequence
from typing import Any

from curri_plugins.curriculum.schedule import PACINGS
from curri_plugins.errors import CurriError, check_choice, check_count, check_number
from curri_plugins.generation.draw import Decoding
from curri_plugins.judges.argument import resolve_judge
from curri_plugins.online.pairs import LABELS
from curri_plugins.online.sampling import OnlineSettings
from curri_plugins.plugins.resolve import Spec, resolve
from curri_plugins.trainer import reference, soft_labels
from curri_plugins.trainer.curriculum import CurriculumSettings
from curri_plugins.trainer.member import Member
from curri_plugins.trainer.packing import Packing
from curri_plugins.trainer.reuse import Reuse
from curri_plugins.trainer.run import Wishes
from curri_plugins.weights import adapters
from curri_plugins.weights.moving import MovingReference


class CurriculumCallback(Member):
    """Train from easy to hard, over a grid of prompt complexity and pair distinguishability.

    The method is that of 2D-Curri-DPO (arXiv 2504.07856). The number of steps and the learning-rate schedule stay the
    trainer's own.

    Args:
        prompt_scorer: How hard a prompt is. The default uses a `prompt_complexity` column if there is one.
        pair_scorer: How clear a preference is. `"auto"` is `score_gap` where there are scores, else no second axis.
        ordering: The path through the grid.
        grid: The bins on the two axes. An axis with one bin is not scored.
        pacing: `"proportional"` gives each cell steps by its size; `"equal"` gives each the same.
        smoothing: The share of a stage's steps in which the previous cell fades out.
        ties: `"last"` counts pairs with no preference as hardest; `"spread"` shares them over all stages.
        cache_dir: Of the scores. By default `$CURRI_CACHE`, or `curri_plugins` in the Hugging Face cache.
    """

    _reads_columns = True

    def __init__(
        self,
        prompt_scorer: Spec = "perplexity_spread",
        pair_scorer: Spec = "auto",
        ordering: Spec = "sum_pd",
        grid: Sequence[int] = (3, 3),
        pacing: str = "proportional",
        smoothing: float = 0.1,
        *,
        ties: str = "last",
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(grid, list | tuple) or len(grid) != 2:
            raise CurriError(f"grid={grid!r} must be two numbers of bins, as in (3, 3).")
        for bins in grid:
            check_count("grid", bins)
            check_number("grid", bins, 1, 100)
        check_choice("pacing", pacing, PACINGS)
        check_number("smoothing", smoothing, 0, 1)
        check_choice("ties", ties, ("last", "spread"))
        self._settings = CurriculumSettings(
            prompt_scorer=resolve("prompt_scorer", prompt_scorer),
            pair_scorer=None if pair_scorer == "auto" else resolve("pair_scorer", pair_scorer),
            ordering=resolve("ordering", ordering),
            grid=(int(grid[0]), int(grid[1])),
            pacing=pacing,
            smoothing=float(smoothing),
            ties=ties,
            cache_dir=cache_dir,
        )

    def _wish(self, wishes: Wishes) -> None:
        wishes.curriculum = self._settings


class ReferenceUpdateCallback(Member):
    """Move the reference to the policy when a reference policy says so.

    Args:
        policy: `"kl_adaptive"`, `"per_stage"`, `"interval"`, `"fixed"`, or another plugin.
        ref_model: The one that the trainer was given. Needed only for full fine-tuning without `attach`.
        **options: Of the policy, as in `ReferenceUpdateCallback(threshold=0.1)`.
    """

    def __init__(self, policy: Spec = "kl_adaptive", ref_model: Any = None, **options: Any) -> None:
        super().__init__(ref_model)
        self._policy = resolve("reference_policy", policy, **options)
        self._needs_reference = self._policy.trait("moves", True)
        self._moving: MovingReference | None = None

    def _prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        super()._prepare(args, model)
        reference.check_not_synced("ReferenceUpdateCallback", args)
        if not self._needs_reference:
            return
        reference.check_nothing_precomputed("a moving reference", args)
        if adapters.is_peft(model):  # Now, before the model is sharded.
            given = self._ref_model if self._trainer is None else getattr(self._trainer, "ref_model", None)
            reference.check_can_move(model, given)
            self._moving_reference(model, None).install(policy_is_untrained)

    def _moving_reference(self, model: Any, ref_model: Any) -> MovingReference:
        """The same one for a second `train()`, which goes on from where the reference stands."""
        if self._moving is None or self._moving.policy is not model or self._moving.model is not ref_model:
            self._moving = MovingReference(model, ref_model)
        return self._moving

    def _wish(self, wishes: Wishes) -> None:
        wishes.reference_policy = self._policy
        wishes.find_moving_reference = self._moving_reference if self._needs_reference else None


class OnlineSamplingCallback(Member):
    """Train on pairs that are sampled and judged as the run goes, in rounds.

    The method is that of "The Crucial Role of Samplers in Online Direct Preference Optimization" (arXiv 2409.19605).

    Args:
        sampler: Where a prompt's two responses come from: `"mix_p"`, `"on_policy"`, `"reference"`, `"hybrid"`, or
            another plugin.
        judge: A reward model's name or folder, a judge plugin, or `f(prompts, completions, **columns)`.
        labels: With p = σ(reward_scale · reward gap): `"soft"` weighs both orders by p, `"sampled"` draws the winner
            with probability p, and `"hard"` takes the higher reward. Soft labels need `attach`.
        reward_scale: By default the sampler's `reward_margin`, or 1.
        resample_every: `"epoch"`, or a number of epochs.
        max_new_tokens: A response that is cut off here gets no end token.
        temperature: Applied after the logits are mixed.
        top_k: Applied after the temperature.
        top_p: Applied after `top_k`.
        ref_model: The one that the trainer was given. Needed only for full fine-tuning without `attach`.
        missing_eos_penalty: Taken off the reward of a response that was cut off.
        **options: Of the sampler, as in `OnlineSamplingCallback(judge=..., mix_ratio=1.0)`.
    """

    _reads_columns = True

    def __init__(
        self,
        sampler: Spec = "mix_p",
        judge: Any = None,
        labels: str = "soft",
        reward_scale: float | None = None,
        resample_every: str | int = "epoch",
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float | None = None,
        ref_model: Any = None,
        *,
        missing_eos_penalty: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(ref_model)
        check_choice("labels", labels, LABELS)
        check_count("max_new_tokens", max_new_tokens)
        if isinstance(resample_every, str):
            check_choice("resample_every", resample_every, ("epoch",))
        else:
            check_count("resample_every", resample_every)
        if missing_eos_penalty is not None:
            check_number("missing_eos_penalty", missing_eos_penalty)
        if reward_scale is not None:
            check_number("reward_scale", reward_scale, above=True)
            if labels == "hard":
                raise CurriError("reward_scale has no effect on labels='hard'. Remove it, or choose other labels.")
        plugin = resolve("pair_sampler", sampler, **options)
        self._resample_every = 1 if resample_every == "epoch" else int(resample_every)
        self._needs_reference = plugin.trait("needs_reference", True)
        self._settings = OnlineSettings(
            sampler=plugin,
            labels=labels,
            reward_scale=reward_scale or plugin.trait("reward_margin") or 1.0,
            max_new_tokens=max_new_tokens,
            decoding=Decoding(temperature, top_k, top_p),
            missing_eos_penalty=missing_eos_penalty,
            judge=resolve_judge(judge),  # Last, since it may load a model.
        )

    def _prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        super()._prepare(args, model)
        if not _is_dpo(args):
            raise CurriError(f"OnlineSamplingCallback needs a DPOTrainer, but the trainer has a {type(args).__name__}.")
        reference.check_not_synced("OnlineSamplingCallback", args)
        reference.check_nothing_precomputed("online sampling", args)
        if args.max_length is not None and self._settings.max_new_tokens >= args.max_length:
            raise CurriError(
                f"max_new_tokens={self._settings.max_new_tokens} leaves no room for a prompt within "
                f"max_length={args.max_length}. Raise max_length, or lower max_new_tokens."
            )
        if self._settings.labels == "soft":
            soft_labels.check_supported(args, "labels='soft'", "labels='sampled'")

    def _wish(self, wishes: Wishes) -> None:
        if self._settings.labels == "soft" and self._trainer is None:
            raise CurriError(f"labels='soft' needs the trainer: {reference.ATTACH}. Or use labels='sampled'.")
        wishes.online, wishes.resample_every = self._settings, self._resample_every


class PackingCallback(Member):
    """Compute the same loss and gradients with less work. Needs `attach`.

    No padding goes through the model, a prompt is computed once, the output head sees only labelled positions, and
    the reference is not asked twice about a pair while it has not moved. The first batch is also run the stock way:
    a model on which the two differ takes the stock path, with a warning.
    """

    def __init__(self) -> None:
        super().__init__()
        self._packing: Packing | None = None
        self._reuse: Reuse | None = None
        self._built_for: Any = None

    def _prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        if not _is_dpo(args):
            raise CurriError(f"PackingCallback needs a DPOTrainer, but the trainer has a {type(args).__name__}.")
        for setting in ("torch_compile", "use_liger_kernel"):
            if getattr(args, setting, False):
                raise CurriError(f"{setting}=True and PackingCallback would both replace the forward pass. Keep one.")
        if self._trainer is not self._built_for:
            self._built_for = trainer = self._trainer
            self._packing, self._reuse = (None, None) if trainer is None else (Packing(trainer), Reuse(trainer))

    def _wish(self, wishes: Wishes) -> None:
        if self._trainer is None:
            raise CurriError(f"PackingCallback needs the trainer: {reference.ATTACH}.")
        wishes.reuse = self._reuse

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._reuse:
            self._reuse.share("train")

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_evaluate(args, state, control, **kwargs)
        if self._reuse:
            self._reuse.share("eval")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_end(args, state, control, **kwargs)
        if self._packing:
            self._packing.close()


def _is_dpo(args: Any) -> bool:
    return any(kind.__name__.endswith("DPOConfig") for kind in type(args).__mro__)
