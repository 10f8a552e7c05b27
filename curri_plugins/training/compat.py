"""Handles the differences between TRL releases, and provides access to a trainer's undocumented attributes."""

import copy
import functools
import inspect
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import trl
from accelerate.utils import extract_model_from_parallel
from packaging.version import Version
from torch import Tensor
from transformers import ProgressCallback, Trainer

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError

Method = Callable[..., Any]

# The trainer's attribute that holds its `Attachment`, so that a copy of the trainer gets a copy of that.
ATTACHMENT = "_curri_attachment"
# `DPOTrainer.compute_loss` calls this method, so a subclass's `super().compute_loss` passes through it too.
LOSS_METHOD = "_compute_loss"
REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
TOKEN_COLUMNS = {"prompt_ids", "chosen_ids", "rejected_ids"}


def unwrap(model: Any) -> Any:
    return extract_model_from_parallel(model, keep_torch_compile=False)


@contextmanager
def replaced(trainer: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of an object for the length of the context."""
    stock = {name: getattr(trainer, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(trainer, name, value)
        yield
    finally:
        for name, value in stock.items():
            setattr(trainer, name, value)


def wrap(trainer: Any, method: str, wrapper: Method) -> None:
    """Replace a method on this one instance. `wrapper` gets the replaced method as its first argument."""
    stock = getattr(trainer, method)
    setattr(trainer, method, functools.wraps(stock)(functools.partial(wrapper, stock)))


@contextmanager
def wrapped(owner: Any, method: str, wrapper: Method) -> Iterator[None]:
    """Wrap a method as `wrap` does, for the length of the context."""
    earlier = vars(owner).get(method)
    setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, method)
        else:
            setattr(owner, method, earlier)


def calling_trainer(callback: Any) -> Any:
    """Return the trainer that is calling `callback`. transformers does not pass it, so the stack is searched."""
    for frame in _calling_frames():
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer) and callback in getattr(vars(owner).get("callback_handler"), "callbacks", ()):
            return owner
    raise CurriError(f"{type(callback).__name__} works only in a transformers.Trainer, or a subclass of it.")


def trainer_family(trainer: Any) -> str:
    """Name the nearest of the trainer's classes that is TRL's, or a rewritten copy of one, as Unsloth's are."""
    if dpo_class(trainer) and any(kind.__name__.endswith("DPOConfig") for kind in type(trainer.args).__mro__):
        return "DPOTrainer"
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and kind.__name__.endswith("Trainer") and "Base" not in kind.__name__:
            return kind.__name__
        # A copy has another module and a longer name, but keeps the attributes that TRL writes in a model card.
        original = f"{vars(kind).get('_name')}Trainer"
        if kind.__name__.endswith(original) and "trl" in vars(kind).get("_tag_names", ()):
            return original
    return "Trainer"


def tokenizer_of(trainer: Any) -> Any:
    """Return the trainer's tokenizer, which may be inside a processor."""
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def global_batch_sampler(loader: Any) -> Any:
    """Return the loader's batch sampler, as it is before Accelerate gives each process its share."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(batch_sampler, "batch_sampler", batch_sampler)


def prompt_sampler(loader: Any) -> Any:
    """Return the sampler that chooses the prompts of GRPO and RLOO."""
    batch_sampler = global_batch_sampler(loader)
    return getattr(batch_sampler, "sampler", batch_sampler)


def global_stream(loader: Any) -> Any:
    """Return the loader's stream, as it is before Accelerate gives each process its share."""
    return getattr(loader.dataset, "dataset", loader.dataset)


def requested_checkpoint(trainer: Any) -> Any:
    """Return `resume_from_checkpoint` of the call of `trainer.train()` that is in progress."""
    for frame in _calling_frames():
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
    """Return `DPOTrainer` among the trainer's classes, be that TRL's or a rewritten copy, or None."""
    return next((kind for kind in reversed(type(trainer).__mro__) if "compute_ref_log_probs" in vars(kind)), None)


def overrides(trainer: Any, method: str) -> bool:
    """Return whether a subclass has replaced a method of `DPOTrainer`."""
    return getattr(type(trainer), method, None) is not getattr(dpo_class(trainer), method, None)


def is_trls(trainer: Any, method: str) -> bool:
    """Return whether `DPOTrainer`, beneath any subclass, has TRL's own code for `method`."""
    return _is_in_trl(getattr(dpo_class(trainer), method))


def runs_trls_code(trainer: Any, method: str) -> bool:
    """Return whether the trainer runs TRL's own code for `method`, and not a subclass's, a copy's or a patch's."""
    function: Any = getattr(trainer, method, None)
    return _is_in_trl(function) and _is_in_trl(inspect.unwrap(function))


def has_sigmoid_loss(loss_types: str | Sequence[str] | None) -> bool:
    """Return whether DPO's `loss_type` is the plain sigmoid loss, with or without an SFT term."""
    kinds = [loss_types] if isinstance(loss_types, str) else loss_types or ["sigmoid"]
    return [kind for kind in kinds if kind != "sft"] == ["sigmoid"]


def has_fused_head() -> bool:
    """Return whether the model scores the labelled tokens itself, and returns no logits."""
    from trl.trainer import dpo_trainer

    return hasattr(dpo_trainer, "add_fused_lm_head")


def uses_liger_loss(args: Any) -> bool:
    """Return whether Liger replaces DPO's loss. Releases with the fused head use its kernels only for the layers."""
    return getattr(args, "use_liger_kernel", False) and not has_fused_head()


def drops_full_prompts() -> bool:
    """Return whether the trainer leaves out a row whose prompt fills `max_length`."""
    return Version(trl.__version__).release >= (1, 9)


def ignores_unscored_completions() -> bool:
    """Return whether GRPO and RLOO skip a completion whose rewards are all None. Earlier releases count it as 0."""
    return Version(trl.__version__).release >= (1, 6)


def model_arguments(inputs: Mapping[str, Any], fused: bool) -> dict[str, Any]:
    """Return the arguments with which TRL calls the model on a batch."""
    arguments = {name: value for name, value in inputs.items() if name not in ("completion_mask", *REFERENCE_COLUMNS)}
    if fused:
        answered = inputs.get("completion_mask", inputs["attention_mask"]).bool()
        arguments |= {"labels": inputs["input_ids"].masked_fill(~answered, -100), "fused_lm_head": True}
    return arguments | {"use_cache": False}


def reference_log_probs(trainer: Any, inputs: Mapping[str, Any]) -> Tensor:
    """Return the reference's log-probability of each completion, of shape (sequences,).

    TRL's loss ignores a subclass's `compute_ref_log_probs`, so this does too.
    """
    if len(inputs["input_ids"]) == 1:  # TRL returns two halves.
        return reference_log_probs(trainer, {name: value[[0, 0]] for name, value in inputs.items()})[:1]
    owner = dpo_class(trainer)
    takes_model = "model" in inspect.signature(owner.compute_ref_log_probs).parameters
    model = trainer.model if trainer.ref_model is None else trainer.ref_model
    arguments = (model, inputs) if takes_model else (inputs,)
    return torch.cat(owner.compute_ref_log_probs(trainer, *arguments))


def record_metrics(trainer: Any, metrics: Mapping[str, float], tokens: int) -> None:
    """Put a batch's metrics where TRL's `log` finds them."""
    recorded = trainer._metrics["train" if trainer.model.training else "eval"]
    for name, value in metrics.items():
        recorded[name].append(value)
    trainer._total_train_tokens += tokens if trainer.model.training else 0
    recorded["num_tokens"] = [trainer._total_train_tokens]


def metrics_set_aside(trainer: Any) -> AbstractContextManager[None]:
    """Return a context whose forward passes leave no trace in TRL's metrics, or in its table of completions."""
    names = (name for name in ("_metrics", "_total_train_tokens", "_logs") if hasattr(trainer, name))
    return replaced(trainer, **{name: copy.deepcopy(getattr(trainer, name)) for name in names})


def redact_secrets(text: str) -> str:
    """Remove credentials from a text, in the releases of TRL that do so for the completions that they log."""
    from trl.trainer import utils

    return utils.redact_secrets(text) if hasattr(utils, "redact_secrets") else text


def close_progress_bars(trainer: Any) -> None:
    """Close the progress bars after an error, whose message would otherwise go on a bar's line."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
            callback.training_bar.close()


def is_preempted() -> bool:
    """Return whether any process has received SIGTERM under `enable_jit_checkpoint`."""
    # The trainer notes the signal on the object whose method handles it.
    manager: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if not hasattr(manager, "is_checkpoint_requested") or not any(ranks.gather(manager.is_checkpoint_requested)):
        return False
    manager.is_checkpoint_requested = True  # On every rank, or only some would save.
    return True


def _is_in_trl(function: Any) -> bool:
    """Return whether TRL defines `function`, judged by its source file, since a copy or a patch can have any name."""
    code = getattr(function, "__code__", None)
    return code is not None and Path(code.co_filename).resolve().is_relative_to(Path(trl.__file__).resolve().parent)


def _calling_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
