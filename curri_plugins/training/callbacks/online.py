from typing import Any

from curri_plugins.base.checks import takes
from curri_plugins.base.errors import CurriError
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.plugins.resolve import resolve
from curri_plugins.sampling import generators
from curri_plugins.sampling.online import OnlineConfig
from curri_plugins.settings import OnlineSamplingSettings
from curri_plugins.training.callbacks.sampling import SamplingCallback


class OnlineSamplingCallback(SamplingCallback):
    """Train on pairs that are sampled and judged as the run goes, in rounds.

    The method is that of "The Crucial Role of Samplers in Online Direct Preference Optimization" (arXiv 2409.19605).
    """

    _config: OnlineConfig

    @takes(OnlineSamplingSettings, options="of the sampler, as in `OnlineSamplingCallback(judge=..., mix_ratio=1.0)`")
    def __init__(self, settings: OnlineSamplingSettings, **options: Any) -> None:
        sampler = resolve("pair_sampler", settings.sampler, **options)
        super().__init__(sampler, settings)
        generator = resolve("generator", settings.generator)
        generators.check_is_used(generator, sampler)
        if sampler.traits.proposals and (settings.top_k or settings.top_p):
            raise CurriError(
                f"With top_k or top_p, the policy never proposes some responses that a mixed source has, so the "
                f"{sampler} cannot reach it. Remove them, or use sampler='mix_p'."
            )
        self.judge = resolve_judge(settings.judge)  # Last, since it may load a model.
        self._config = OnlineConfig(
            sampler=sampler,
            labels=settings.labels,
            reward_scale=self._reward_scale,
            generator=generator,
            max_new_tokens=settings.max_new_tokens,
            decoding=Decoding(settings.temperature, settings.top_k, settings.top_p),
            missing_eos_penalty=settings.missing_eos_penalty,
            judge=self.judge,
        )

    def prepare(self, args: Any, model: Any) -> None:
        super().prepare(args, model)
        if args.max_length is not None and self._config.max_new_tokens >= args.max_length:
            raise CurriError(
                f"max_new_tokens={self._config.max_new_tokens} leaves no room for a prompt within "
                f"max_length={args.max_length}. Raise max_length, or lower max_new_tokens."
            )
