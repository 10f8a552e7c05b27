"""Checks before the first step, which raise for a launch, a model or data that cannot work or would teach nothing."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft import LoraConfig

from curri_plugins.base import identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import PROMPT_COLUMNS, Row, foreign_role
from curri_plugins.data.messages import with_parsed_arguments
from curri_plugins.models.weights import adapters, sharding, workarounds
from curri_plugins.sampling import stored
from curri_plugins.sampling.groups import SIDES
from curri_plugins.sampling.pooling import SCORE_COLUMNS
from curri_plugins.training import compat
from curri_plugins.training.adapter import Adapter
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import RunContext
from curri_plugins.training.config import RunConfig
from curri_plugins.training.dataset import is_prompts_only

_ROWS_PER_READ = 256
# For each filter that drops faulty chats: what is wrong, and how to fix it.
_CHAT_FAULTS = {
    "dropped_by_template": (
        "the chat template drops text from a response, so the model is not trained on it",
        "Use a template that keeps it, or take it out of the data",
    ),
    "foreign_turn": (
        "a response holds a turn that is not the model's, and the model would learn to write that",
        "Move those turns into the prompt",
    ),
}

# The launch and the models.


def check_output_dir(adapter: Adapter, config: RunConfig, is_fresh: bool) -> None:
    """Raise if the run would overwrite a model that it reads, such as a judge."""
    model = compat.unwrap(adapter.trainer.model)
    names = [getattr(each, "name_or_path", None) for each in (model, adapter.reference_model)]
    if adapters.is_peft(model):
        names.append(model.active_peft_config.base_model_name_or_path)
    names += _model_folders(config.describe())
    for name in names:
        identity.check_is_not_overwritten(compat.output_dir(adapter.trainer), name, is_fresh)


def check_models(adapter: Adapter, callbacks: Sequence[CurriCallback]) -> None:
    """Raise if the policy or the reference cannot work, now that the trainer has wrapped or sharded them."""
    args = adapter.trainer.args
    model = compat.unwrap(adapter.trainer.model)
    check_launch(args, model)
    workarounds.check_is_trainable(model)
    for callback in callbacks:
        callback.check_reference(adapter.reference_model)
    _check_reference_was_loaded(model, adapter.reference_model)
    if getattr(args, "sync_ref_model", False) and args.save_strategy != "no":
        ranks.warn(
            "TRL does not save the reference that sync_ref_model moves, so this run cannot resume exactly. "
            "ReferenceUpdateCallback('interval') does the same and resumes exactly."
        )


def check_launch(args: Any, model: Any) -> None:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise CurriError("FSDP1 flattens the weights that the callbacks must read. Set fsdp_version: 2.")
    parallelism = getattr(args, "parallelism_config", None)
    sizes = [getattr(parallelism, name, 1) for name in ("cp_size", "sp_size", "tp_size")]
    sizes += [getattr(model, "tp_size", None) or 1, getattr(args, "context_parallel_size", None) or 1]
    if max(sizes) > 1:
        raise CurriError(
            "Tensor, context and sequence parallelism give several processes one batch, but the callbacks give each "
            "process its own. Use DDP, FSDP2 or DeepSpeed ZeRO."
        )
    if ranks.count() != args.world_size:
        raise CurriError(
            f"torch.distributed has {ranks.count()} processes, but the trainer counts {args.world_size}. "
            "On CPUs, set use_cpu=True."
        )


def check_reference_can_move(policy: Any, reference: Any) -> None:
    if not adapters.is_peft(policy):
        return
    if reference is not None:
        raise CurriError(
            "A separate ref_model cannot be moved to a policy that is an adapter. "
            "Remove ref_model: the reference is then a second adapter on the same base model."
        )
    if not (adapters.has_reference(policy) or isinstance(policy.active_peft_config, LoraConfig)):
        raise CurriError(
            f"A moving reference needs LoRA, not {type(policy.active_peft_config).__name__}. Or use policy='fixed'."
        )
    if getattr(policy.active_peft_config, "bias", "none") != "none":
        raise CurriError("The reference would share the base model's trained biases. Use LoraConfig(bias='none').")


def check_reference_not_synced(who: str, args: Any) -> None:
    if getattr(args, "sync_ref_model", False):
        raise CurriError(
            f"sync_ref_model=True would update the reference without {who} knowing. Set it to False: "
            "ReferenceUpdateCallback('interval', every=..., alpha=...) does the same."
        )


def check_nothing_precomputed(who: str, args: Any, columns: Sequence[str] = ()) -> None:
    if getattr(args, "precompute_ref_log_probs", False):
        raise CurriError(
            f"precompute_ref_log_probs=True would go stale under {who}. Set it to False: PackingCallback reuses the "
            "reference's log-probabilities for as long as they are valid."
        )
    if stale := [column for column in compat.REFERENCE_COLUMNS if column in columns]:
        raise CurriError(f"The precomputed columns {stale} would go stale under {who}. Remove them from the dataset.")


def _model_folders(setting: Any) -> list[str]:
    """Return the local model folders that a setting names, at any depth."""
    if isinstance(setting, dict | list | tuple):
        values = setting.values() if isinstance(setting, dict) else setting
        return [name for value in values for name in _model_folders(value)]
    # Unlike `Path.is_file`, this does not raise for a long text such as a judge's prompt.
    is_model = isinstance(setting, str) and os.path.isfile(f"{setting}/config.json")  # noqa: PTH113
    return [setting] if is_model else []


def _check_reference_was_loaded(policy: Any, reference: Any) -> None:
    """Raise if only the first process has loaded the weights. TRL shards a reference as each process has it."""
    if reference is None or not (sharding.is_fsdp(policy) and sharding.is_fsdp(reference)):
        return
    of_policy, of_reference = (
        sharding.local_part(next(iter(sharding.parameters(model).values()))) for model in (policy, reference)
    )
    # Weights that were not loaded are zeros, or whatever the memory held, so they are no copy of the policy's.
    is_copy = of_policy.shape == of_reference.shape and torch.equal(of_policy.to(of_reference), of_reference)
    are_copies = ranks.gather(is_copy)
    are_filled = ranks.gather(bool(of_reference.any()))
    if any(found[0] and not all(found) for found in (are_copies, are_filled)):
        raise CurriError(
            "Only the first process has loaded the reference, so most of its weights are blank. "
            "Set fsdp_cpu_ram_efficient_loading: false, or use LoRA."
        )


# The data.


def check_data(run: RunContext) -> None:
    """Raise if the callbacks cannot work on the training rows, or if nothing could be learnt from them."""
    config, data = run.config, run.data
    columns = data.given.column_names
    if config.moves_reference and run.adapter.samples and data.has_images:
        raise CurriError("ReferenceUpdateCallback cannot sample for prompts with images, and so measures no KL.")
    has_prompts = data.has_images or run.adapter.samples or "prompt_ids" in columns
    if not data.is_dpo and (config.labelled_by or (config.moves_reference and not has_prompts)):
        raise CurriError(
            f"{config.labelled_by or 'ReferenceUpdateCallback'} needs a DPOTrainer on text, whose rows have "
            f"prompt_ids, chosen_ids and rejected_ids. These have {columns}."
        )
    if config.sampling or config.groups:
        check_nothing_precomputed(str(config.labelled_by), run.args, columns)
    elif config.moves_reference:
        check_nothing_precomputed("a moving reference", run.args, columns)
    if data.is_dpo:
        _check_pairs(run)
    if config.reference_users:
        run.models  # noqa: B018  # Raises now, and not at the first use, if there is no suitable reference.


def _check_pairs(run: RunContext) -> None:
    config, dataset = run.config, run.data.given
    has_responses = not is_prompts_only(dataset)
    if config.online and has_responses:
        ranks.notify(
            "Online sampling uses only the dataset's prompts. The responses in the dataset are not trained on."
        )
    if not config.online and not has_responses:
        raise CurriError("The dataset holds prompts and no pairs. Add OnlineSamplingCallback to sample them.")
    if config.sampling and not config.online and getattr(run.args, "truncation_mode", "keep_start") != "keep_start":
        raise CurriError("Groups and offline sampling need truncation_mode='keep_start'. Set it in the config.")
    # TRL's filter leaves the rows that it drops in the table beneath the dataset, and does not report them.
    if dropped := dataset.data.num_rows - len(dataset):
        ranks.warn(
            f"TRL dropped {dropped:,} rows whose prompt fills max_length={run.args.max_length}. Raise max_length to "
            "keep them."
        )
    if not config.online and run.state.global_step == 0:
        _check_chats(run)
        _check_responses_differ(run)
        _check_scores_differ(run)


def _check_chats(run: RunContext) -> None:
    """Warn of faulty chats, and raise if most rows have the same fault."""
    data = run.data
    if not (data.is_chat and set(SIDES) <= set(data.given.column_names)):
        return
    faults: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    rows_with_text_arguments = []
    for number, row in enumerate(_rows(run, *PROMPT_COLUMNS, *SIDES, "responses")):
        responses = [each for each in _responses(run.config, row) if isinstance(each, list)]
        dropped_texts = (data.chat_tokenizer.template.dropped_text(row, each) for each in responses)
        if text := next(filter(None, dropped_texts), None):
            faults["dropped_by_template"].append((number, f"{text[:60]!r}"))
        if role := next(filter(None, map(foreign_role, responses)), None):
            faults["foreign_turn"].append((number, f"a turn with the role {role!r}"))
        if number < _ROWS_PER_READ and any(map(_has_arguments_as_text, (row["prompt"], *responses))):
            rows_with_text_arguments.append(number)
    if rows_with_text_arguments:
        ranks.warn(
            f"In row {rows_with_text_arguments[0]} (from 0), a tool call's arguments are text, where most chat "
            "templates take an object. load_preferences parses them."
        )
    for name, found in faults.items():
        fault, remedy = _CHAT_FAULTS[name]
        first_row, example = found[0]
        message = (
            f"In {len(found):,} of the {len(data.given):,} rows, {fault}: first {example}, in row {first_row} "
            f"(from 0). {remedy}; or drop those rows with the filter {name}."
        )
        if 2 * len(found) > len(data.given):
            raise CurriError(message)
        ranks.warn(message)


def _check_responses_differ(run: RunContext) -> None:
    if "sft" in getattr(run.args, "loss_type", ()):
        return
    keeps_end = getattr(run.args, "truncation_mode", None) == "keep_end"
    limit = None if keeps_end else run.args.max_length

    def differ(prompt: list[int], responses: list[list[int]]) -> bool:
        return len({tuple([*prompt, *ids][:limit]) for ids in responses}) > 1

    uses_lists = run.config.groups or run.config.sampling
    for row in _rows(run, *PROMPT_COLUMNS, "responses", *compat.TOKEN_COLUMNS):
        if differ(row["prompt_ids"], [row["chosen_ids"], row["rejected_ids"]]):
            return
        listed = row.get("responses") if uses_lists else None
        if listed and differ(*run.data.chat_tokenizer.encode_responses(row, listed)):
            return
    raise CurriError(
        f"In every row, the responses are identical within max_length={run.args.max_length}, so there is nothing to "
        "learn. Raise max_length; curri audit --tokenizer says how far."
    )


def _check_scores_differ(run: RunContext) -> None:
    config, dataset = run.config, run.data.given
    if (config.groups or config.sampling) and stored.has_response_lists(dataset):
        scores = (row["scores"] for row in _rows(run, "scores"))
    elif config.reward_scale is not None and set(SCORE_COLUMNS) <= set(dataset.column_names):
        scores = (list(row.values()) for row in _rows(run, *SCORE_COLUMNS))
    else:
        return
    if all(of_row and None not in of_row and len(set(of_row)) == 1 for of_row in scores):
        raise CurriError(
            "In every row, the responses are tied by their scores, so there is nothing to learn. Correct the scores; "
            "or, to train pairs as they are labelled, remove them."
        )


def _rows(run: RunContext, *columns: str) -> Iterator[Row]:
    """Yield the trainer's rows, with those of `columns` that they have."""
    dataset = run.data.given.with_format(None)
    dataset = dataset.select_columns([name for name in columns if name in dataset.column_names])
    for batch in dataset.iter(_ROWS_PER_READ):
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _responses(config: RunConfig, row: Row) -> list[Any]:
    if (config.groups or config.sampling) and row.get("responses"):
        return row["responses"]
    return [row.get(side) for side in SIDES]


def _has_arguments_as_text(messages: Any) -> bool:
    return with_parsed_arguments(messages) is not messages


def check_leaves_room_for_prompt(max_new_tokens: int, max_length: int | None) -> None:
    if max_length is not None and max_new_tokens >= max_length:
        raise CurriError(
            f"max_new_tokens={max_new_tokens} leaves no room for a prompt within max_length={max_length}. Raise "
            "max_length, or lower max_new_tokens."
        )
