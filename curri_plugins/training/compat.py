"""What differs between releases of TRL, and all that we touch of a trainer that it does not document."""

import copy
import functools
import inspect
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import trl
from accelerate.utils import extract_model_from_parallel
from packaging.version import Version
from torch import Tensor
from transformers import ProgressCallback

from curri_plugins.base import ranks

LOSS_METHOD = "_compute_loss"
"""`DPOTrainer.compute_loss` hands over to it, so a subclass's `super().compute_loss` passes through it too."""
REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
TOKEN_COLUMNS = {"prompt_ids", "chosen_ids", "rejected_ids"}


def unwrap(model: Any) -> Any:
    return extract_model_from_parallel(model, keep_torch_compile=False)


@contextmanager
def replaced(trainer: Any, **attributes: Any) -> Iterator[None]:
    stock = {name: getattr(trainer, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(trainer, name, value)
        yield
    finally:
        for name, value in stock.items():
            setattr(trainer, name, value)


def wrap(trainer: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """On this one instance. `wrapper` takes the method that was there first."""
    stock = getattr(trainer, method)
    setattr(trainer, method, functools.wraps(stock)(functools.partial(wrapper, stock)))


def calling_frames() -> Iterator[FrameType]:
    """Yield the frames of the call stack, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def requested_checkpoint(trainer: Any) -> Any:
    """Return `resume_from_checkpoint` of the call of `trainer.train()` that is in progress."""
    for frame in calling_frames():
        if frame.f_code.co_name == "train" and frame.f_locals.get("self") is trainer:
            return frame.f_locals.get("resume_from_checkpoint")
    return None


def output_dir(trainer: Any) -> Path:
    """Return the folder of the run's checkpoints. Each trial of `hyperparameter_search` has its own."""
    return Path(trainer._get_output_dir(getattr(trainer, "_trial", None)))


def environments(trainer: Any) -> list[Any]:
    """Return the environment instances that a `GRPOTrainer` has made so far."""
    if pools := getattr(trainer, "_environment_pool", None):
        return [environment for pool in pools.values() for environment in pool]
    return list(getattr(trainer, "environments", None) or ())


def dpo_class(trainer: Any) -> Any:
    """`DPOTrainer` among its classes, be that TRL's or a rewritten copy. None for any other trainer."""
    return next((kind for kind in reversed(type(trainer).__mro__) if "compute_ref_log_probs" in vars(kind)), None)


def overrides(trainer: Any, method: str) -> bool:
    """Whether a subclass has replaced a method of `DPOTrainer`."""
    return getattr(type(trainer), method, None) is not getattr(dpo_class(trainer), method, None)


def is_trls(trainer: Any, method: str) -> bool:
    """Whether `DPOTrainer` runs TRL's own code for it. A copy or a patch can take on any name, but not the file."""
    code = getattr(getattr(dpo_class(trainer), method), "__code__", None)
    return code is not None and Path(code.co_filename).resolve().is_relative_to(Path(trl.__file__).resolve().parent)


def has_fused_head() -> bool:
    """Whether the model scores the labelled tokens itself, and returns no logits."""
    from trl.trainer import dpo_trainer

    return hasattr(dpo_trainer, "add_fused_lm_head")


def uses_liger_loss(args: Any) -> bool:
    """Releases with the fused head take only Liger's kernels for the layers."""
    return getattr(args, "use_liger_kernel", False) and not has_fused_head()


def drops_full_prompts() -> bool:
    """Whether the trainer leaves out a row whose prompt fills `max_length`."""
    return Version(trl.__version__).release >= (1, 9)


def ignores_unscored_completions() -> bool:
    """Whether GRPO and RLOO leave out a completion whose rewards are all None. Earlier releases count it as 0."""
    return Version(trl.__version__).release >= (1, 6)


def model_arguments(inputs: Mapping[str, Any], fused: bool) -> dict[str, Any]:
    """As TRL calls the model on a batch."""
    arguments = {name: value for name, value in inputs.items() if name not in ("completion_mask", *REFERENCE_COLUMNS)}
    if fused:
        answered = inputs.get("completion_mask", inputs["attention_mask"]).bool()
        arguments |= {"labels": inputs["input_ids"].masked_fill(~answered, -100), "fused_lm_head": True}
    return arguments | {"use_cache": False}


def reference_log_probs(trainer: Any, inputs: Mapping[str, Any]) -> Tensor:
    """Of each sequence's completion: (sequences,). TRL's loss ignores a subclass's method for this, so we do too."""
    if len(inputs["input_ids"]) == 1:  # TRL returns two halves.
        return reference_log_probs(trainer, {name: value[[0, 0]] for name, value in inputs.items()})[:1]
    owner = dpo_class(trainer)
    takes_model = "model" in inspect.signature(owner.compute_ref_log_probs).parameters
    model = trainer.model if trainer.ref_model is None else trainer.ref_model
    return torch.cat(owner.compute_ref_log_probs(trainer, *((model, inputs) if takes_model else (inputs,))))


def record_metrics(trainer: Any, metrics: Mapping[str, float], tokens: int) -> None:
    """Where TRL's `log` finds a batch's metrics."""
    recorded = trainer._metrics["train" if trainer.model.training else "eval"]
    for name, value in metrics.items():
        recorded[name].append(value)
    trainer._total_train_tokens += tokens if trainer.model.training else 0
    recorded["num_tokens"] = [trainer._total_train_tokens]


def metrics_set_aside(trainer: Any) -> AbstractContextManager[None]:
    names = (name for name in ("_metrics", "_total_train_tokens") if hasattr(trainer, name))
    return replaced(trainer, **{name: copy.deepcopy(getattr(trainer, name)) for name in names})


def close_progress_bars(trainer: Any) -> None:
    """After an error, whose message would go on the bar's line."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
            callback.training_bar.close()


def is_preempted() -> bool:
    """Under `enable_jit_checkpoint`, the trainer notes SIGTERM on the object whose method handles the signal."""
    manager: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if not hasattr(manager, "is_checkpoint_requested") or not any(ranks.gather(manager.is_checkpoint_requested)):
        return False
    manager.is_checkpoint_requested = True  # On every rank, or only some would save.
    return True
