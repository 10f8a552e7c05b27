"""The settings of each callback.

A callback's arguments, its command-line flags with their help, and its YAML keys are all generated from these
dataclasses. This module does not import torch.
"""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from curri_plugins.base.checks import Count, GroupSize, Positive, PositiveShare, Scale, Share, checked, setting
from curri_plugins.plugins.resolve import Spec

Labels = Literal["soft", "sampled", "hard"]
Interval = Count | Literal["epoch", "step"]
Bins = Annotated[Sequence[Annotated[int, Field(ge=1, le=100)]], Field(min_length=2, max_length=2)]


class Default(str):
    """Marks a value as a default, which the kind of run or its checkpoint may replace. A user's own value is kept."""


class DefaultGrid(tuple[int, int]):
    """Marks a `grid` as the default, as `Default` does for a string."""


def _labels() -> Any:
    return setting("soft", "soft weighs both orders by p = σ(reward_scale · gap), sampled draws one by p, or hard")


def _reward_scale() -> Any:
    return setting("auto", "from a gap in reward to log-odds; auto is 1 / the spread of a prompt's rewards")


def _ref_model() -> Any:
    return setting(None, "not needed; if given, it must be the trainer's", flag=False)


@checked
@dataclass(frozen=True)
class CurriculumSettings:
    """The arguments of `CurriculumCallback`."""

    prompt_scorer: Spec = setting(
        Default("perplexity_spread"),
        "how hard a prompt is; length under learnability; a prompt_complexity column stands in",
    )
    pair_scorer: Spec = setting("auto", "how clear a preference is; auto goes by the scores, if there are any")
    ordering: Spec = setting(Default("sum_pd"), "the path through the grid")
    grid: Bins = setting(
        DefaultGrid((3, 3)), "the bins of prompt complexity (10 under learnability) and of distinguishability"
    )
    pacing: Literal["per_epoch", "proportional", "equal"] = setting(
        Default("per_epoch"), "traverse the grid in each epoch; or once, with a cell's steps by its size, or equal"
    )
    smoothing: Share | None = setting(None, "how far the stages blend; else 0.3 under per_epoch, and otherwise 0.1")
    _: KW_ONLY
    ties: Literal["last", "spread"] = setting(Default("spread"), "tied pairs are spread over all stages, or come last")
    cache_dir: str | os.PathLike[str] | None = setting(
        None, "of the scores, if not $CURRI_CACHE or the Hugging Face cache"
    )
    drop_hardest: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.0, "the share of rows, by the pair scorer, to leave out"
    )
    selector: Spec = setting("auto", "chooses each step's rows; auto is learnability where the run samples, else grid")


@checked
@dataclass(frozen=True)
class GroupSettings:
    """The arguments of `GroupCallback`."""

    loss: Spec = setting("all_pairs", "all_pairs, regression, infonca, lipo or a plugin", flag="group_loss")
    size: GroupSize = setting(
        8, "the most responses of a group in a step; commands take stored groups whole", flag="group_size"
    )
    replay: bool = setting(True, "keep the responses of earlier rounds in their prompt's group")
    _: KW_ONLY
    replay_size: Count | None = setting(None, "how many of those are kept for each prompt, if not the latest 32")
    max_tokens: Count | None = setting(
        None,
        "a batch with more is split, with the same gradients; else 2 · batch size · max_length",
        flag="max_group_tokens",
    )


@checked
@dataclass(frozen=True)
class OnlineSamplingSettings:
    """The arguments of `OnlineSamplingCallback`. Four of them get their defaults from a `SamplingDefaults`."""

    sampler: Spec | None = setting(
        None, "which models the responses come from (default: on_policy, or mix_p without AutoCallback)"
    )
    judge: Any = setting(
        None,
        "a reward model, a plugin, a reward function, or a list; curri train chooses one for questions with answers",
    )
    labels: Labels = _labels()
    reward_scale: Scale = _reward_scale()
    resample_every: Interval | None = setting(
        None, "step, epoch, or a number of epochs (default: step, or epoch without AutoCallback)"
    )
    max_new_tokens: Count | Literal["auto"] | None = setting(
        None, "a number, or auto to measure the model's own responses (default: auto, or 128 without AutoCallback)"
    )
    temperature: Positive | None = setting(
        None, "applied after the logits are mixed (default: 1, or 0.7 without AutoCallback)"
    )
    top_k: Count | None = setting(None, "applied after the temperature")
    top_p: PositiveShare | None = setting(None, "applied after top_k")
    ref_model: Any = _ref_model()
    _: KW_ONLY
    missing_eos_penalty: Annotated[float, Field(ge=0, le=1e12)] | None = setting(
        None, "taken off the reward of a response that was cut off"
    )
    generator: Spec = setting("local", "what samples the responses: local, vllm, server or a plugin")


@dataclass(frozen=True)
class SamplingDefaults:
    """The values of the `OnlineSamplingSettings` that the user has left unset.

    `candidates` is the number of responses per prompt, for the samplers `on_policy` and `mix_p`.
    """

    sampler: str
    candidates: int
    resample_every: Interval
    max_new_tokens: int | Literal["auto"]
    temperature: float


@checked
@dataclass(frozen=True)
class OfflineSamplingSettings:
    """The arguments of `OfflineSamplingCallback`."""

    picker: Spec = setting("mix_p", "draws each pass's pair from stored responses: mix_p, mix_r, uniform or best_worst")
    labels: Labels = _labels()
    reward_scale: Scale = _reward_scale()
    resample_every: Interval = setting("epoch", "epoch, step, or a number of epochs")
    ref_model: Any = _ref_model()


@checked
@dataclass(frozen=True)
class SoftLabelSettings:
    """The arguments of `SoftLabelCallback`."""

    column: str | None = setting(None, "holds the probability that chosen is better", flag="label_column")
    reward_scale: Scale = _reward_scale()


@dataclass(frozen=True)
class ReferenceUpdateSettings:
    """The arguments of `ReferenceUpdateCallback`."""

    policy: Spec = setting("kl_adaptive", "kl_adaptive, per_stage, interval, fixed or a plugin", flag=False)
    ref_model: Any = _ref_model()


@checked
@dataclass(frozen=True)
class PackingSettings:
    """The arguments of `PackingCallback`."""

    skip_ties: bool = setting(True, "in GRPO and RLOO, skip tied groups where that changes no gradient", flag=False)
    generate: bool = setting(True, "in GRPO and RLOO, sample with our engine instead of `generate`", flag=False)


@checked
@dataclass(frozen=True)
class TargetKLSettings:
    """The arguments of `TargetKLCallback`."""

    target_kl: Positive | Literal["auto"] = setting(
        "auto", "sets the learning rate, so that the run ends at this KL to the initial model, in nats per token"
    )


@checked
@dataclass(frozen=True)
class HealthSettings:
    """The arguments of `HealthCallback`."""

    every: Count | Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None, "the steps between checks, or a share of the run; else what costs a twentieth of it", flag="health_every"
    )
    max_kl: Positive | None = setting(None, "the budget of KL to the starting model, in nats per token, if not 1")
    stop: bool = setting(False, "save a checkpoint and stop, at the first warning", flag="health_stop")
    _: KW_ONLY
    num_prompts: Count | None = setting(None, "how many are followed, if not 16, or 8 in a short run", flag=False)
    max_new_tokens: Count | None = setting(None, "of a sample, if not twice a chosen response's", flag=False)
    ref_model: Any = _ref_model()
    generator: Spec | None = setting(
        None, "local or vllm; else vllm if the run samples with it", flag="health_generator"
    )


@dataclass(frozen=True)
class MethodSettings:
    """The settings that choose which callbacks a run uses, in the commands and in Axolotl."""

    groups: bool = setting(False, "insist on training on all of a prompt's judged responses at once")
    no_groups: bool = setting(False, "train on pairs, as TRL does; --pairs does that too")
    curriculum: bool = setting(False, "train from easy to hard; any of its flags turns it on too")
    no_curriculum: bool = setting(False, "shuffle the rows, whatever the recipe or the config says")
    reference_policy: Spec = setting("fixed", "when the reference moves: kl_adaptive, per_stage, interval or fixed")
    listwise: bool = setting(False, "LiPO's loss on each prompt's whole list")
    no_packing: bool = setting(False, "take the stock forward pass")
    no_health: bool = setting(False, "do not watch the run")
    keep_last: bool = setting(False, "keep the last epoch's weights, even if others do better on the held-out prompts")
    test_size: Share | None = setting(None, "the share of prompts to hold out (default: 0.05; more with a judge)")
