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
    return setting(
        "soft",
        "soft uses the label p = σ(reward_scale · reward gap), sampled draws the winner with probability p, and hard "
        "takes the higher reward",
    )


def _reward_scale() -> Any:
    return setting(
        "auto", "converts a reward gap to log-odds; auto is 1 / the typical standard deviation of a prompt's rewards"
    )


def _ref_model() -> Any:
    return setting(None, "not needed; if given, it must be the trainer's", flag=False)


@checked
@dataclass(frozen=True)
class CurriculumSettings:
    """The arguments of `CurriculumCallback`."""

    prompt_scorer: Spec = setting(
        Default("perplexity_spread"),
        "scores how hard a prompt is; with learnability the default is length, and a prompt_complexity column "
        "replaces either",
    )
    pair_scorer: Spec = setting(
        "auto", "scores how clear a preference is; auto uses the dataset's scores, if it has any"
    )
    ordering: Spec = setting(Default("sum_pd"), "the order in which the grid's cells are trained on")
    grid: Bins = setting(
        DefaultGrid((3, 3)), "the number of bins of prompt complexity (10 with learnability) and of distinguishability"
    )
    pacing: Literal["per_epoch", "proportional", "equal"] = setting(
        Default("per_epoch"), "per_epoch goes through the grid in each epoch; proportional and equal go through it once"
    )
    smoothing: Share | None = setting(
        None, "how much neighbouring stages overlap (default: 0.3 with per_epoch, otherwise 0.1)"
    )
    _: KW_ONLY
    ties: Literal["last", "spread"] = setting(
        Default("spread"), "spread puts tied pairs in all stages, and last trains on them last"
    )
    cache_dir: str | os.PathLike[str] | None = setting(
        None, "the score cache (default: $CURRI_CACHE, or in the Hugging Face cache)"
    )
    drop_hardest: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.0, "the fraction of rows with the lowest pair scores to leave out"
    )
    selector: Spec = setting("auto", "chooses each step's rows; auto is learnability online and grid on offline data")


@checked
@dataclass(frozen=True)
class GroupSettings:
    """The arguments of `GroupCallback`."""

    loss: Spec = setting("all_pairs", "all_pairs, regression, infonca, lipo or a plugin", flag="group_loss")
    size: GroupSize = setting(
        8,
        "the maximum number of a prompt's responses in a step; on offline data, curri train uses all of them",
        flag="group_size",
    )
    replay: bool = setting(True, "keep the responses of earlier rounds in their prompt's group")
    _: KW_ONLY
    replay_size: Count | None = setting(None, "the number of earlier responses to keep for each prompt (default: 32)")
    max_tokens: Count | None = setting(
        None,
        "larger batches are split, with the same gradients (default: 2 · batch size · max_length)",
        flag="max_group_tokens",
    )


@checked
@dataclass(frozen=True)
class OnlineSamplingSettings:
    """The arguments of `OnlineSamplingCallback`. Four of them get their defaults from a `SamplingDefaults`."""

    sampler: Spec | None = setting(None, "on_policy, mix_p, best_worst or another sampler (default: on_policy)")
    judge: Any = setting(
        None,
        "a reward model, a plugin, a reward function, or a list; curri train chooses one for questions with answers",
    )
    labels: Labels = _labels()
    reward_scale: Scale = _reward_scale()
    resample_every: Interval | None = setting(
        None, "how often to sample: step, epoch, or a number of epochs (default: step)"
    )
    max_new_tokens: Count | Literal["auto"] | None = setting(
        None, "the length limit of a response, or auto to fit the model's own responses (default: auto)"
    )
    temperature: Positive | None = setting(
        None, "the sampling temperature, applied after the logits are mixed (default: 1)"
    )
    top_k: Count | None = setting(None, "sample only from the k most likely tokens")
    top_p: PositiveShare | None = setting(None, "nucleus sampling, applied after top_k")
    ref_model: Any = _ref_model()
    _: KW_ONLY
    missing_eos_penalty: Annotated[float, Field(ge=0, le=1e12)] | None = setting(
        None, "subtracted from the reward of a truncated response"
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

    picker: Spec = setting(
        "mix_p", "draws a new pair from each prompt's scored responses: mix_p, mix_r, uniform or best_worst"
    )
    labels: Labels = _labels()
    reward_scale: Scale = _reward_scale()
    resample_every: Interval = setting("epoch", "epoch, step, or a number of epochs")
    ref_model: Any = _ref_model()


@checked
@dataclass(frozen=True)
class SoftLabelSettings:
    """The arguments of `SoftLabelCallback`."""

    column: str | None = setting(None, "the column with the probability that chosen is better", flag="label_column")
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
        None,
        "the number of steps between checks, or a fraction of the run (default: chosen by their cost)",
        flag="health_every",
    )
    max_kl: Positive | None = setting(
        None, "the KL budget: the largest acceptable KL to the initial model, in nats per token (default: 1)"
    )
    stop: bool = setting(False, "save a checkpoint and stop, at the first warning", flag="health_stop")
    _: KW_ONLY
    num_prompts: Count | None = setting(
        None, "the number of prompts to sample for (default: 16, or 8 in a short run)", flag=False
    )
    max_new_tokens: Count | None = setting(
        None, "the length limit of a sample (default: twice a chosen response's length)", flag=False
    )
    ref_model: Any = _ref_model()
    generator: Spec | None = setting(
        None, "what generates the samples: local or vllm (default: vllm if the run uses it)", flag="health_generator"
    )


@dataclass(frozen=True)
class MethodSettings:
    """The settings that choose which callbacks a run uses, in the commands and in Axolotl."""

    groups: bool = setting(
        False, "train on all of a prompt's responses at once, and raise an error if that is not possible"
    )
    no_groups: bool = setting(False, "train on pairs, as TRL does; --pairs does that too")
    curriculum: bool = setting(False, "use the curriculum; any of its flags also turns it on")
    no_curriculum: bool = setting(False, "shuffle the rows, even if the recipe or the config has a curriculum")
    reference_policy: Spec = setting("fixed", "when the reference moves: kl_adaptive, per_stage, interval or fixed")
    listwise: bool = setting(False, "use the LiPO loss on all of each prompt's responses")
    no_packing: bool = setting(False, "use TRL's own forward pass")
    no_health: bool = setting(False, "turn the health checks off")
    keep_last: bool = setting(False, "keep the last epoch's weights, even if others do better on the held-out prompts")
    test_size: Share | None = setting(None, "the fraction of prompts to hold out (default: 0.05; more with a judge)")
