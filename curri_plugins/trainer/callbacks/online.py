from typing import Any

from curri_plugins.errors import CurriError, check_count, check_number
from curri_plugins.generation.draw import Decoding
from curri_plugins.plugins.judge_argument import resolve_judge
from curri_plugins.plugins.resolve import Spec, resolve
from curri_plugins.rollouts import supply
from curri_plugins.rollouts.sampling import OnlineSettings
from curri_plugins.trainer.callbacks.sampling import SamplingCallback


class OnlineSamplingCallback(SamplingCallback):
    """Train on pairs that are sampled and judged as the run goes, in rounds.

    The method is that of "The Crucial Role of Samplers in Online Direct Preference Optimization" (arXiv 2409.19605).

    Args:
        sampler: Where a prompt's responses come from: `"mix_p"`, `"mix_p_star"`, `"mix_p_resampled"`, `"mix_r"`,
            `"on_policy"`, `"reference"`, `"hybrid"`, `"best_worst"`, or another plugin.
        judge: A reward model's name or folder, a judge plugin, `f(prompts, completions, **columns)`, or a list.
        labels: With p = σ(reward_scale · reward gap): `"soft"` weighs both orders by p, `"sampled"` draws the winner
            with probability p, and `"hard"` takes the higher reward.
        reward_scale: `"auto"` is the sampler's `reward_margin` if it was given one, or else 1 / the spread of a
            prompt's rewards.
        resample_every: `"epoch"`, a number of epochs, or `"step"`.
        max_new_tokens: A response that is cut off here gets no end token.
        temperature: Applied after the logits are mixed.
        top_k: Applied after the temperature.
        top_p: Applied after `top_k`.
        ref_model: Not needed. If given, it must be the trainer's.
        missing_eos_penalty: Taken off the reward of a response that was cut off.
        generator: What samples the responses: `"local"`, `"vllm"`, `"server"`, or another plugin.
        **options: Of the sampler, as in `OnlineSamplingCallback(judge=..., mix_ratio=1.0)`.
    """

    _settings: OnlineSettings

    def __init__(
        self,
        sampler: Spec = "mix_p",
        judge: Any = None,
        labels: str = "soft",
        reward_scale: float | str = "auto",
        resample_every: str | int = "epoch",
        max_new_tokens: int = 128,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float | None = None,
        ref_model: Any = None,
        *,
        missing_eos_penalty: float | None = None,
        generator: Spec = "local",
        **options: Any,
    ) -> None:
        plugin = resolve("pair_sampler", sampler, **options)
        super().__init__(plugin, labels, reward_scale, resample_every, ref_model)
        check_count("max_new_tokens", max_new_tokens)
        if missing_eos_penalty is not None:
            check_number("missing_eos_penalty", missing_eos_penalty, 0, 1e12)
        decoding, supplier = Decoding(temperature, top_k, top_p), resolve("generator", generator)
        supply.check_is_used(supplier, plugin)
        if plugin.trait("proposals") and (top_k or top_p):
            raise CurriError(
                f"With top_k or top_p, the policy never proposes some responses that a mixed source has, so the "
                f"{plugin} cannot reach it. Remove them, or use sampler='mix_p'."
            )
        self.judge = resolve_judge(judge)  # Last, since it may load a model.
        self._settings = OnlineSettings(
            sampler=plugin,
            labels=labels,
            reward_scale=self._reward_scale,
            generator=supplier,
            max_new_tokens=max_new_tokens,
            decoding=decoding,
            missing_eos_penalty=missing_eos_penalty,
            judge=self.judge,
        )

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        super().prepare(args, model)
        if args.max_length is not None and self._settings.max_new_tokens >= args.max_length:
            raise CurriError(
                f"max_new_tokens={self._settings.max_new_tokens} leaves no room for a prompt within "
                f"max_length={args.max_length}. Raise max_length, or lower max_new_tokens."
            )
