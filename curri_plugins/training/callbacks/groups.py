import inspect
from typing import Any

from curri_plugins.base import ranks
from curri_plugins.base.checks import takes
from curri_plugins.base.errors import CurriError
from curri_plugins.plugins.resolve import Plugin, load_factory, resolve
from curri_plugins.sampling.online import OnlineConfig
from curri_plugins.sampling.scale import AUTO
from curri_plugins.settings import GroupSettings
from curri_plugins.training import compat
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import GroupConfig, RunConfig
from curri_plugins.training.objective import subclasses, terms
from curri_plugins.training.reference import finding

_REPLAY_SIZE = 32


class GroupCallback(CurriCallback):
    """Train on all of a prompt's judged responses at once.

    A row, and so a unit of the batch size, is a prompt's group: a list from `load_preferences(pairs="list")`, the
    pairs that share the prompt or, beside `OnlineSamplingCallback`, all that has been judged for it.
    """

    configures_last = True  # It goes by whether there is an `OnlineSamplingCallback`.

    @takes(GroupSettings, options='of the loss, as in `GroupCallback(labels="hard")`')
    def __init__(self, settings: GroupSettings, **options: Any) -> None:
        super().__init__()
        if settings.replay_size and not settings.replay:
            raise CurriError("replay_size has no effect with replay=False. Remove one of them.")
        self.settings = settings
        self.loss = self._online_loss = resolve("loss", settings.loss, **options)

    def check_trainer(self, trainer: Any) -> None:
        check_takes_groups("GroupCallback", trainer)

    def configure(self, config: RunConfig) -> None:
        loss, replay_size = self.loss, 0
        if config.online:
            self._check_works_with(config.online)
            loss = self._with_labels_of(config.online, config.label_options)
            if self.settings.replay:
                replay_size = self.settings.replay_size or max(_REPLAY_SIZE, self.settings.size)
        else:
            self._claim_labels(config)
            if self.settings.replay_size:
                raise CurriError("replay_size has no effect without OnlineSamplingCallback. Remove it.")
        config.groups = GroupConfig(loss, self.settings.size, replay_size, self.settings.max_tokens)

    def _check_works_with(self, online: OnlineConfig) -> None:
        if self.settings.replay and online.judge.traits.compares:
            raise CurriError(
                f"The rewards of the {online.judge} mean something only among the responses that it compared, so "
                "those of two rounds cannot share a group. Use GroupCallback(replay=False)."
            )
        if online.weighs_loss:
            raise CurriError("weigh_loss weighs a picked pair, but GroupCallback trains on all responses. Remove it.")
        if (candidates := online.sampler.traits.candidates) > self.settings.size:
            ranks.warn(
                f"{candidates} responses to a prompt are judged, but a step takes only size={self.settings.size}."
            )

    def _with_labels_of(self, online: OnlineConfig, given: dict[str, Any]) -> Plugin:
        """The loss, with the `labels` and `reward_scale` of `OnlineSamplingCallback`."""
        loss = self.loss
        takes = inspect.signature(load_factory(loss.entry)).parameters if loss.entry else {}
        for name, value in given.items():
            if name not in takes or loss.options.get(name, value) != value:
                raise CurriError(
                    f"OnlineSamplingCallback has {name}={value!r}, which the {loss} does not take or was given "
                    "otherwise. Beside GroupCallback the loss sets the labels, so remove it there."
                )
        options = {**given, **loss.options}
        if online.reward_scale != AUTO and "reward_scale" in takes and options.get("labels") != "hard":
            options.setdefault("reward_scale", online.reward_scale)  # From the sampler's reward_margin.
        if options != self._online_loss.options:  # Built once, since it may have state.
            self._online_loss = resolve("loss", loss.name, **options)
        return self._online_loss


def check_takes_groups(who: str, trainer: Any) -> None:
    finding.check_nothing_precomputed(who, trainer.args)
    terms.check_supported(trainer.args, who, "remove the callback", plain=True)
    if compat.overrides(trainer, compat.LOSS_METHOD):
        raise subclasses.out_of_reach(type(trainer).__name__, "DPOTrainer, or override only compute_loss")
    if compat.overrides(trainer, "compute_loss"):
        ranks.warn(
            f"{type(trainer).__name__} has its own compute_loss. Under {who} a batch holds each group's responses in "
            "turn, not the chosen half and then the rejected half, so any term of its own must not count on that."
        )
