from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.training import compat
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig


class PackingCallback(CurriCallback):
    """Compute the same loss and gradients with less work.

    No padding goes through the model, a prompt is computed once, the output head sees only labelled positions, and
    the reference is not asked twice about a response while it has not moved. A little of the first batch is also run
    the stock way: a model on which the two differ takes the stock path, with a warning.
    """

    def __init__(self) -> None:
        super().__init__()

    def configure(self, config: RunConfig) -> None:
        config.packs = True

    def prepare(self, args: Any, model: Any) -> None:
        if compat.uses_liger_loss(args):
            raise CurriError(
                "In this release of TRL, use_liger_kernel=True also replaces the loss, which PackingCallback cannot "
                "reach. Keep one, or upgrade TRL."
            )
