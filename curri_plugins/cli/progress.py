"""The progress bar of `curri train`."""

from collections.abc import Mapping
from typing import Any

from transformers import ProgressCallback

# The logged metrics that the progress bar shows, each with its label. All metrics go to `_curri/metrics.jsonl`.
_SHOWN_METRICS = {
    "loss": "loss",
    "curri/reward": "reward",
    "rewards/accuracies": "accuracy",
    "curri/kl_to_start": "KL",
}


class ProgressBar(ProgressCallback):
    """Shows a few metrics in the trainer's progress bar, instead of printing every log entry above it."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: dict[str, str] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, control, **kwargs)
        if self.training_bar is not None:
            self.training_bar.delay = 0  # `curri` delays other progress bars, but this one should show at once.
            self.training_bar.set_description("Training")

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **kwargs: Any) -> None:
        self._shown |= {label: f"{logs[name]:.3g}" for name, label in _SHOWN_METRICS.items() if name in logs}
        if self.training_bar is not None:
            self.training_bar.set_postfix(self._shown)


def use_progress_bar(trainer: Any) -> None:
    """Replace the trainer's progress bar by ours. With `disable_tqdm` it has none, and prints its logs as usual."""
    if trainer.pop_callback(ProgressCallback) is not None:
        trainer.add_callback(ProgressBar())
