import inspect
from typing import Any

from curri_plugins import ranks
from curri_plugins.errors import CurriError, check_count, check_number
from curri_plugins.limits import MOST_RESPONSES
from curri_plugins.plugins.resolve import Plugin, Spec, load_factory, resolve
from curri_plugins.rollouts.sampling import OnlineSettings
from curri_plugins.rollouts.scale import AUTO
from curri_plugins.trainer import compat
from curri_plugins.trainer.callbacks.base import CurriCallback
from curri_plugins.trainer.config import GroupSettings, RunConfig
from curri_plugins.trainer.objective import subclasses, terms
from curri_plugins.trainer.reference import finding

_REPLAY_SIZE = 32


class GroupCallback(CurriCallback):
    """Train on all of a prompt's judged responses at once.

    A row, and so a unit of the batch size, is a prompt's group: a list from `load_preferences(pairs="list")`, the
    pairs that share the prompt or, beside `OnlineSamplingCallback`, all that has been judged for it.

    Args:
        loss: `"all_pairs"`, `"regression"`, `"infonca"`, `"lipo"`, another plugin, or `f(implicit_rewards, rewards)`.
        size: The most responses of a group in one step. A larger group is drawn from, anew each pass.
        replay: Online, whether the responses of earlier rounds stay in their prompt's group.
        replay_size: How many of them are kept for each prompt, the latest ones. By default 32.
        max_tokens: A batch with more goes through the model in parts, with the same gradients. By default what the
            longest batch of pairs would hold, 2 · batch size · `max_length`, and at least 2,048.
        **options: Of the loss, as in `GroupCallback(labels="hard")`.
    """

    configures_last = True  # It goes by whether there is an `OnlineSamplingCallback`.

    def __init__(
        self,
        loss: Spec = "all_pairs",
        size: int = 8,
        replay: bool = True,
        *,
        replay_size: int | None = None,
        max_tokens: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        check_count("size", size, least=2)
        check_number("size", size, 2, MOST_RESPONSES)
        if not isinstance(replay, bool):
            raise CurriError(f"replay={replay!r} must be True or False. For a limit, use replay_size.")
        for setting, value in (("replay_size", replay_size), ("max_tokens", max_tokens)):
            if value is not None:
                check_count(setting, value)
        if replay_size and not replay:
            raise CurriError("replay_size has no effect with replay=False. Remove one of them.")
        self.loss = self._online_loss = resolve("loss", loss, **options)
        self.size, self._replay, self._replay_size, self._max_tokens = size, replay, replay_size, max_tokens

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        check_takes_groups("GroupCallback", args, self._trainer)

    def configure(self, config: RunConfig) -> None:
        loss, replay_size = self.loss, 0
        if config.online:
            self._check_works_with(config.online)
            loss = self._with_labels_of(config.online, config.label_options)
            replay_size = (self._replay_size or max(_REPLAY_SIZE, self.size)) * self._replay
        else:
            self._claim_labels(config)
            if self._replay_size:
                raise CurriError("replay_size has no effect without OnlineSamplingCallback. Remove it.")
        config.groups = GroupSettings(loss, self.size, replay_size, self._max_tokens)

    def _check_works_with(self, online: OnlineSettings) -> None:
        if self._replay and online.judge.trait("compares"):
            raise CurriError(
                f"The rewards of the {online.judge} mean something only among the responses that it compared, so "
                "those of two rounds cannot share a group. Use GroupCallback(replay=False)."
            )
        if online.weighs_loss:
            raise CurriError("weigh_loss weighs a picked pair, but GroupCallback trains on all responses. Remove it.")
        if (candidates := online.sampler.trait("candidates", 2)) > self.size:
            ranks.warn(f"{candidates} responses to a prompt are judged, but a step takes only size={self.size}.")

    def _with_labels_of(self, online: OnlineSettings, given: dict[str, Any]) -> Plugin:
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


def check_takes_groups(who: str, args: Any, trainer: Any) -> None:
    finding.check_nothing_precomputed(who, args)
    terms.check_supported(args, who, "remove the callback", plain=True)
    if compat.overrides(trainer, compat.LOSS_METHOD):
        raise subclasses.out_of_reach(type(trainer).__name__, "DPOTrainer, or override only compute_loss")
    if compat.overrides(trainer, "compute_loss"):
        ranks.warn(
            f"{type(trainer).__name__} has its own compute_loss. Under {who} a batch holds each group's responses in "
            "turn, not the chosen half and then the rejected half, so any term of its own must not count on that."
        )
