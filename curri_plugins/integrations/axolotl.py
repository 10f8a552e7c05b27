"""The plugin for Axolotl. Its settings go under the key `curri:`, with the same names as the flags of `curri train`."""

import argparse
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import yaml
from axolotl.integrations.base import BasePlugin
from datasets import Dataset
from pydantic import BaseModel, model_validator
from transformers import set_seed

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import PROMPT_COLUMNS, as_messages
from curri_plugins.data import names
from curri_plugins.data.readers.pairs import score_of
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.recipes import config, defaults, methods
from curri_plugins.recipes.settings import DATA, TRAINING, load_yaml, wants_groups
from curri_plugins.sampling import stored
from curri_plugins.sampling.groups import SIDES
from curri_plugins.sampling.pooling import SCORE_COLUMNS
from curri_plugins.training import checkpoint, compat
from curri_plugins.training.attach import attach

__all__ = ["CurriPlugin"]

_SCORERS = ("prompt_scorer", "pair_scorer")


class CurriArgs(BaseModel):
    """The `curri:` block of the config. Axolotl merges this class into its own pydantic config model."""

    curri: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def check_curri(cls, data: Any) -> Any:
        try:
            if getattr(data.get("rl"), "value", data.get("rl")) not in ("dpo", "ipo"):
                raise CurriError("CurriPlugin needs rl: dpo, or rl: ipo.")
            options = _without_models(_options(data.get("curri")))
            methods.build_callbacks(options)
            methods.health_callbacks(options)
        except CurriError as error:
            raise ValueError(f"curri: {str(error).replace('--', '')}") from None
        return data


class CurriPlugin(BasePlugin):
    """Attaches the callbacks that `curri train` would use to Axolotl's DPO trainer.

    Example:
        ```yaml
        rl: dpo
        plugins:
          - curri_plugins.integrations.axolotl.CurriPlugin
        curri:
          curriculum: true
        ```
    """

    def get_input_args(self) -> str:
        return f"{__name__}.{CurriArgs.__name__}"

    def pre_lora_load(self, cfg: Any, model: Any) -> None:
        """Set the seed before the LoRA adapter is initialized. Axolotl sets it too late for runs to be repeatable."""
        set_seed(42 if cfg.seed is None else cfg.seed)

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        options = _options(cfg.to_dict().get("curri"))
        is_judged = "judge" in options or any("judge" in _scorer_options(options, name) for name in _SCORERS)
        prepare_rows(trainer, getattr(options, "columns", {}), is_judged)
        if cfg.auto_resume_from_checkpoints and not cfg.resume_from_checkpoint:
            _choose_checkpoint(cfg, trainer.args)
        if cfg.resume_from_checkpoint:
            options = defaults.inherit(options, checkpoint.load(Path(cfg.resume_from_checkpoint)) or {})
        options = defaults.fit_to_settings(options, trainer.args)
        options = defaults.fit_to_data(options, trainer.train_dataset)
        callbacks = methods.build_callbacks(options, trainer.args, keeps_loss=bool(cfg.dpo_loss_type))
        attach(trainer, *callbacks, *methods.health_callbacks(options))
        if wants_groups(options) and not cfg.max_steps:
            _count_steps_by_groups(cfg, trainer.args)


def _count_steps_by_groups(cfg: Any, args: Any) -> None:
    """Let the trainer count the steps again, since there are fewer groups than pairs.

    Axolotl has already converted its epochs and its warmup ratio to numbers of steps over the pairs. This undoes that.
    """
    if cfg.warmup_steps is None and 1 <= args.warmup_steps < args.max_steps:
        args.warmup_steps /= args.max_steps
    args.max_steps = -1


def _choose_checkpoint(cfg: Any, args: Any) -> None:
    """Resume from the newest complete checkpoint. Axolotl would take the newest even if its save was interrupted."""
    if any(ranks.gather(any(Path(cfg.output_dir).glob("checkpoint-*")))):
        whole = checkpoint.choose(True, args)
        cfg.resume_from_checkpoint = whole and str(whole)
        cfg.auto_resume_from_checkpoints = False


def _options(block: Any) -> argparse.Namespace:
    """Validate the `curri:` block, and convert it to the options of `curri train`."""
    block = block.to_dict() if hasattr(block, "to_dict") else block or {}
    if not isinstance(block, dict):
        raise CurriError("it must map settings to their values.")
    for name in sorted(block.keys() - set(TRAINING), key=str):
        raise CurriError(f"there is no setting {name!r}. {suggest(str(name), TRAINING)}")
    settings = config.load_config(load_yaml(yaml.safe_dump(block), "curri"))  # Axolotl reads 1e-3 as text.
    options = argparse.Namespace(argv=[f"--{name}" for name in settings])
    config.fill_in(options, settings)
    if "test_size" in options:
        raise CurriError("Axolotl splits the data. Use its val_set_size in place of test_size.")
    columns = getattr(options, "columns", {})
    if not isinstance(columns, dict) or (columns and columns.keys() != set(SCORE_COLUMNS)):
        raise CurriError(f"Axolotl reads the data, so columns names only {' and '.join(SCORE_COLUMNS)}, both.")
    for name in (name for name in DATA if name in options and name != "columns"):
        raise CurriError(
            f"Axolotl reads the data, so {name} has no effect. Give it to curri audit, and train on its output."
        )
    return options


def _scorer_options(options: argparse.Namespace, name: str) -> dict[str, Any]:
    return spec if isinstance(spec := getattr(options, name, None), dict) else {}


def _without_models(options: argparse.Namespace) -> argparse.Namespace:
    """Replace judges and scoring models in `options` with placeholders, so that validation loads no model."""
    for name in _SCORERS:
        if _scorer_options(options, name).keys() & {"judge", "scoring_model", "scoring_models"}:
            setattr(options, name, "length" if name == "prompt_scorer" else "score_gap")
    if "judge" in options:
        options.judge = lambda prompts, completions: []
    return options


# Placeholder message content, for finding the text that a chat template writes around each message.
_MARK = "curri0probe"


def prepare_rows(trainer: Any, columns: Mapping[str, str], is_judged: bool) -> None:
    """Adapt the trainer's tokenized datasets to our callbacks. The tokens of the rows stay unchanged.

    Args:
        trainer: Axolotl's DPO trainer.
        columns: The dataset's own names for `score_chosen` and `score_rejected`, or an empty mapping to detect them.
        is_judged: Whether a judge will read the rows, which are then converted back to chat messages.
    """
    for split in ("train_dataset", "eval_dataset"):
        if isinstance(rows := getattr(trainer, split), Dataset) and set(rows.column_names) >= compat.TOKEN_COLUMNS:
            chat_tokenizer = ChatTokenizer(trainer.processing_class).follow(rows)
            rows = _with_scores(_without_raw_lists(rows, chat_tokenizer), columns)
            setattr(trainer, split, _as_chats(rows, chat_tokenizer) if is_judged else rows)
    first = next(iter(trainer.train_dataset)).get("prompt_ids", [])[:2]
    if first == [ChatTokenizer(trainer.processing_class).tokenizer.bos_token_id] * 2:
        ranks.warn(
            "Each prompt begins with two BOS tokens, one from the chat template and one from the tokenizer. Axolotl "
            "trains on both with this release of TRL, so sampling uses both too. To get only one, remove it from "
            "chat_template_jinja."
        )


def _with_scores(rows: Dataset, columns: Mapping[str, str]) -> Dataset:
    """Add `score_chosen` and `score_rejected`, from `columns` or from any column that `load_preferences` recognises."""
    others = rows.remove_columns([name for name in ("prompt", *SIDES, *compat.TOKEN_COLUMNS) if name in rows.features])
    for side in SIDES if others.column_names or columns else ():
        if path := columns.get(name := f"score_{side}"):
            if names.lookup(others[0] if others.column_names else {}, path) is names.MISSING:
                raise CurriError(f"columns names {path!r} for {name}, but the rows have only {rows.column_names}.")
            scores = [as_score(names.at(row, path), name) for row in others]
        else:
            scores = [score_of(row, side) for row in others]
        if any(score is not None for score in scores):
            rows = (rows.remove_columns(name) if name in rows.features else rows).add_column(name, scores)
    return rows


def _without_raw_lists(rows: Dataset, chat_tokenizer: ChatTokenizer) -> Dataset:
    """Drop the lists of responses, with a warning, if Axolotl has formatted the pairs but not these lists."""
    if not stored.has_response_lists(rows):
        return rows
    end = chat_tokenizer.tokenizer.eos_token or ""
    first = rows[0]
    if first["chosen"] in (*first["responses"], *(f"{response}{end}" for response in first["responses"])):
        return rows
    ranks.warn(
        "The dataset's type has formatted chosen and rejected, but not the column responses, so that is left out. "
        "To train on every response, give Axolotl pairs: groups pool those that share a prompt."
    )
    return rows.remove_columns(list(stored.LIST_COLUMNS))


def _as_chats(rows: Dataset, chat_tokenizer: ChatTokenizer) -> Dataset:
    """Convert formatted text back to chat messages, since a judge must not see the policy's chat template."""
    tokenizer = chat_tokenizer.tokenizer
    texts = list(rows["prompt"])
    if not isinstance(texts[0], str):
        return rows
    patterns = list(_prompt_patterns(tokenizer)) if chat_tokenizer.can_chat else []
    prompts = [next(filter(None, (pattern.parse(text) for pattern in patterns)), None) for text in texts]
    markers = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    markers -= {tokenizer.bos_token_id, tokenizer.unk_token_id}
    if not any(prompts) and all(map(markers.isdisjoint, rows["prompt_ids"])):
        ranks.warn(f"The prompts are not in the chat template, so the judge gets them as they are: {texts[0][:80]!r}.")
        return rows
    if None in prompts:
        advice = "Give the dataset type: chat_template.default, or set the chat_template that its type writes."
        if "strftime_now" in str(chat_tokenizer.template.text):
            advice += " This template prints the date, so also delete rows that were prepared on another day."
        stray = texts[prompts.index(None)][:80]
        raise CurriError(f"The judge needs messages, but {stray!r} is not in the tokenizer's chat template. {advice}")
    ends = re.escape(tokenizer.eos_token), re.escape(tokenizer.decode(chat_tokenizer.end_token(is_chat=True)))
    ending = re.compile(rf"(?:(?:{'|'.join(ends)})\s*){{0,2}}\Z")
    chats = {side: [as_messages(ending.sub("", text), "assistant") for text in rows[side]] for side in SIDES}
    # Remove the other prompt columns too, so that nothing that Axolotl left out of the prompt is added to it later.
    rows = rows.remove_columns([name for name in (*PROMPT_COLUMNS, *SIDES) if name in rows.features])
    for column, values in {"prompt": prompts, **chats}.items():
        rows = rows.add_column(column, values)
    return rows


class _PromptPattern:
    """The text that a chat template writes around a prompt's messages, used to parse a formatted prompt."""

    def __init__(self, tokenizer: Any, has_system: bool) -> None:
        roles = [*(["system"] if has_system else []), "user", "assistant", "user"]
        probe = [{"role": role, "content": _MARK} for role in roles]
        self._tokenizer = tokenizer
        self._head, *between, self._tail = self._render(probe).split(_MARK)
        self._first_role = roles[0]
        self._after = dict(zip(roles, between, strict=False))

    def parse(self, text: str) -> list[dict[str, str]] | None:
        """Return the messages that the chat template formats as `text`, or None if `text` does not match it."""
        text = text.removeprefix(self._tokenizer.bos_token or "")
        if not (text.startswith(self._head) and text.endswith(self._tail)):
            return None
        rest = text[len(self._head) :].removesuffix(self._tail)
        role = self._first_role
        messages = []
        while True:
            content, separator, rest = rest.partition(self._after[role])
            messages.append({"role": role, "content": content})
            if not separator:
                return messages if role == "user" and self._render(messages) == text else None
            role = "assistant" if role == "user" else "user"

    def _render(self, messages: list[dict[str, str]]) -> str:
        rendered = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return rendered.removeprefix(self._tokenizer.bos_token or "")


def _prompt_patterns(tokenizer: Any) -> Iterator[_PromptPattern]:
    for has_system in (False, True):
        with suppress(jinja2.TemplateError):  # Some templates raise an error for a system message.
            yield _PromptPattern(tokenizer, has_system)
