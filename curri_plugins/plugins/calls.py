"""Calls plugins and validates what they return. Training and `curri_plugins.testing` share these functions."""

import inspect
import json
import math
import numbers
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from curri_plugins.base import event_loop
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row, Text, answer_in, as_messages, plain_text
from curri_plugins.plugins.protocols import (
    Candidate,
    Cell,
    Choice,
    Example,
    GenerationContext,
    GenerationRequest,
    ReferenceContext,
    Sample,
    SamplingContext,
    ScoringContext,
    SelectionContext,
    Source,
)
from curri_plugins.plugins.resolve import Plugin

# The keyword that tells a comparing judge which completions belong to the same prompt.
GROUPS_COLUMN = "completion_groups"
# The keyword that carries the completions without their reasoning.
ANSWERS_COLUMN = "completion_answers"
# Dataset columns that are not passed to a judge as keywords.
_NOT_FOR_JUDGES = {"prompt", "chosen", "rejected", "prompt_ids", "chosen_ids", "rejected_ids"}


class Completion(NamedTuple):
    """A completion to be judged."""

    text: Text
    token_ids: Any
    answer: str | None = None
    """The text after the reasoning, as in `Sample`. If None, it is looked for in `text`."""

    def without_reasoning(self) -> Text:
        answer = self.answer
        if answer is None:
            last_turn = self.text if isinstance(self.text, str) else self.text[-1:]
            answer = answer_in(plain_text(last_turn))
        if answer is None:
            return self.text
        return answer if isinstance(self.text, str) else [*self.text[:-1], *as_messages(answer, "assistant")]


def score(scorer: Plugin, rows: Sequence[Row], context: ScoringContext, row_numbers: Sequence[int]) -> list[float]:
    """Call a scorer and return a score for each row. A row on which it abstains gets NaN."""
    values = _as_list(scorer, scorer.instance(rows, context), len(rows), "rows")
    scores = [math.nan if value is None else _as_float(value) for value in values]
    for number, value, result in zip(row_numbers, values, scores, strict=True):
        abstains = value is None and scorer.traits.may_abstain
        if result is None:
            raise CurriError(
                f"The {scorer} gave {value!r:.80} for row {number} (from 0), which is not a number. Rows are ordered "
                "by numbers, so replace labels with numbers first, such as 0 for 'easy' and 1 for 'hard'."
            )
        if not abstains and not math.isfinite(result):
            raise CurriError(
                f"The {scorer} gave {value!r} for row {number} (from 0). A score cannot be missing, NaN or infinite: "
                "correct or remove that row."
            )
    return scores  # type: ignore[return-value]


def order(ordering: Plugin, cells: Sequence[Cell], seed: int) -> list[Cell]:
    """Call an ordering and return the cells in training order."""
    seeded = {"seed": seed} if "seed" in inspect.signature(ordering.instance).parameters else {}
    answer = ordering.instance(list(cells), **seeded)
    try:
        ordered = [(k, m) for k, m in answer]
        if sorted(ordered) == sorted(cells):
            return [(int(k), int(m)) for k, m in ordered]
    except (TypeError, ValueError):
        pass
    raise CurriError(f"The {ordering} must return each of the cells {list(cells)} once, but returned {answer!r}.")


def select(selector: Plugin, context: SelectionContext) -> NDArray[np.int64]:
    """Call a selector and return the row ids that it chose."""
    answer = selector.instance(context)
    available = context.traversal.rows
    with suppress(TypeError, ValueError):
        rows = np.asarray(answer)
        is_sized = rows.shape == (context.size,) and rows.dtype.kind in "iu"
        if is_sized and (available[np.searchsorted(available, rows).clip(max=len(available) - 1)] == rows).all():
            return rows.astype(np.int64)
    raise CurriError(f"The {selector} must return {context.size} ids from context.traversal.rows, not {answer!r:.80}.")


def decide(policy: Plugin, context: ReferenceContext) -> float:
    """Call a reference policy and return the weight α of the update."""
    answer = policy.instance(context)
    alpha = _as_float(answer)
    if alpha is None or not 0 <= alpha <= 1:
        raise CurriError(f"The {policy} must return True, False or a weight from 0 to 1, but returned {answer!r}.")
    return alpha


def choose_sources(sampler: Plugin, context: SamplingContext, for_groups: bool = False) -> tuple[Source, ...]:
    """Call a pair sampler and return the source of each completion."""
    return _as_sources(sampler, sampler.instance(context), for_groups)


def redraw(
    sampler: Plugin, candidates: Sequence[Candidate], context: SamplingContext, for_groups: bool = False
) -> tuple[Source, ...] | None:
    """Call a sampler's `redraw`. Return the sources to replace the candidates from, or None to keep them."""
    answer = sampler.instance.redraw(candidates, context)
    return None if answer is None else _as_sources(sampler, answer, for_groups)


def pick(plugin: Plugin, candidates: Sequence[Candidate], context: SamplingContext) -> Choice:
    """Call a pair picker, or the `pick` method of a pair sampler, and return its choice."""
    picker = plugin.instance if plugin.kind == "pair_picker" else plugin.instance.pick
    answer = picker(candidates, context)
    try:
        first, second, weight = Choice(*answer)
        indices = range(len(candidates))
        is_valid = first != second and first in indices and second in indices and 0 <= weight < math.inf
    except TypeError:
        is_valid = False
    if not is_valid:
        raise CurriError(f"The {plugin} must pick two different indices below {len(candidates)}, not {answer!r}.")
    if weight != 1 and not plugin.traits.weigh_loss:
        raise CurriError(f"The {plugin} gave a pair the weight {weight}, so it must have weigh_loss = True.")
    return Choice(int(first), int(second), float(weight))


def group_loss(loss: Plugin, implicit_rewards: Any, rewards: Any, has_scores: bool = True) -> Any:
    """Call a loss on one group and return a scalar tensor. If the rewards are only ranks, use its `on_ranks`."""
    function = loss.instance
    if not has_scores and loss.traits.on_ranks:
        function = loss.traits.on_ranks
    value = function(implicit_rewards, rewards)
    if not isinstance(value, type(implicit_rewards)) or value.numel() != 1:
        found = f"one of shape {tuple(value.shape)}" if isinstance(value, type(implicit_rewards)) else repr(value)
        raise CurriError(f"The {loss} must return one number for the group, as a torch tensor, but returned {found}.")
    return value.reshape(())


def generate(generator: Plugin, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
    """Call a generator and return one sample for each request."""
    samples = list(generator.instance(requests, context))
    if len(samples) != len(requests) or not all(isinstance(sample, Sample) for sample in samples):
        raise CurriError(f"The {generator} must return one Sample for each of {len(requests)} requests.")
    for request, sample in zip(requests, samples, strict=True):
        if len(sample.token_ids) > request.max_new_tokens:
            raise CurriError(f"The {generator} gave more than max_new_tokens={request.max_new_tokens} tokens.")
    return samples


def judge(
    plugin: Plugin, prompts: list[Text], completions: list[Text], columns: Mapping[str, Any]
) -> list[float | None]:
    """Call a judge and return one reward for each completion, with None in place of a reward that is not finite."""
    columns = {name: values for name, values in columns.items() if name != GROUPS_COLUMN or plugin.traits.compares}
    if not plugin.traits.reads_reasoning:
        completions = columns.pop(ANSWERS_COLUMN, completions)
    positional, keywords = _judge_arguments(plugin, {**columns, "prompts": prompts, "completions": completions})
    try:
        answer = plugin.instance(*positional, **keywords)
        if inspect.isawaitable(answer):
            answer = event_loop.wait_for(answer)
    except CurriError:
        raise
    except Exception as error:
        raise CurriError(f"The {plugin} raised {type(error).__name__}: {error}") from error
    rewards = []
    for value in _as_list(plugin, answer, len(completions), "completions"):
        reward = math.nan if value is None else _as_float(value)
        if reward is None:
            raise CurriError(f"The {plugin} returned {value!r}. A reward is a number, or None for no verdict.")
        rewards.append(reward if math.isfinite(reward) else None)
    return rewards


def judge_groups(
    plugin: Plugin, rows: Sequence[Row], groups: Sequence[Sequence[Completion]], keywords: Mapping[str, Any]
) -> list[list[float | None]]:
    """Return the rewards of each row's completions. The judge also receives the rows' columns and `keywords`."""
    owners = [number for number, group in enumerate(groups) for _ in group]
    if not owners:
        return [[] for _ in groups]
    responses = [response for group in groups for response in group]
    names = sorted(rows[0].keys() - _NOT_FOR_JUDGES)
    columns = {name: [rows[owner][name] for owner in owners] for name in names} | dict(keywords)
    columns |= {"completion_ids": [response.token_ids for response in responses], GROUPS_COLUMN: owners}
    columns[ANSWERS_COLUMN] = [response.without_reasoning() for response in responses]
    prompts = [rows[owner]["prompt"] for owner in owners]
    rewards = iter(judge(plugin, prompts, [response.text for response in responses], columns))
    return [[next(rewards) for _ in group] for group in groups]


def reasons_to_drop(plugin: Plugin, example: Example) -> Mapping[int, str]:
    """Call a filter and return the reason for each response that it drops, by the response's index."""
    verdict = plugin.instance(example)
    if verdict is None or verdict == {}:
        return {}
    indices = range(len(example.responses))
    reasons = dict.fromkeys(indices, verdict) if isinstance(verdict, str) else verdict
    if not isinstance(reasons, Mapping) or not all(
        index in indices and isinstance(reason, str) and reason for index, reason in reasons.items()
    ):
        raise CurriError(
            f"The {plugin} must return the reason to drop an example, a dict of reasons by the index of a response, "
            f"or None to keep it, but returned {verdict!r:.80}."
        )
    return reasons


def export_state(plugin: Plugin) -> Any:
    """Return the plugin's state as a checkpoint will restore it, or None if it has no state."""
    save_state = plugin.traits.state_dict
    load_state = plugin.traits.load_state_dict
    if not (save_state or load_state):
        return None
    if not (save_state and load_state):
        raise CurriError(f"The {plugin} must offer both state_dict and load_state_dict, or neither.")
    try:
        return json.loads(json.dumps(save_state()))
    except TypeError as error:
        raise CurriError(f"The state_dict of the {plugin} must be JSON (use .tolist() for arrays): {error}") from error


def _judge_arguments(plugin: Plugin, offered: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and keyword arguments for a judge. As in TRL, they are matched by name."""
    signature = inspect.signature(plugin.instance)
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {name: value for name, value in offered.items() if takes_any or name in parameters}
    positional = []
    if _takes_texts_by_position([*parameters.values()], offered):
        positional = [offered["prompts"], offered["completions"]]
        keywords = {name: value for name, value in keywords.items() if name not in ("prompts", "completions")}
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise CurriError(
            f"The {plugin} takes ({', '.join(parameters)}), and cannot be called: {error}. A judge has the form of "
            "TRL's reward functions, f(prompts, completions, **columns), and returns a list with a reward for each "
            f"completion. Its arguments are matched by name, and these are available: {', '.join(sorted(offered))}."
        ) from None
    return positional, keywords


def _takes_texts_by_position(parameters: Sequence[inspect.Parameter], offered: Mapping[str, Any]) -> bool:
    """Return whether a judge has the form `f(*args)`, `f(prompts, completions, /)` or, for short, `f(p, c)`."""
    leading = [each for each in parameters[:2] if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    if any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in leading):
        return all(each.name != "completions" or each.kind is each.POSITIONAL_ONLY for each in parameters)
    if len(leading) < 2 or any(each.name == "completions" for each in parameters):
        return False
    first, second = leading
    is_for_prompts = "prompts".startswith(first.name.lstrip("_"))
    return is_for_prompts and second.name not in offered and second.default is second.empty


def _as_sources(sampler: Plugin, answer: Any, for_groups: bool) -> tuple[Source, ...]:
    """Convert a sampler's answer to sources, and check them against the sampler's traits."""
    try:
        sources = tuple(Source(float(policy), float(reference)) for policy, reference in answer)
    except (TypeError, ValueError):
        sources = ()
    if len(sources) < 2 or (len(sources) > 2 and not (for_groups or sampler.traits.pick)):
        raise CurriError(
            f"The {sampler} must return two Source(policy, reference), or more if it has a method `pick` or is used "
            f"with GroupCallback, but returned {answer!r}."
        )
    for source in sources:
        if not (any(source) and all(map(math.isfinite, source))):
            raise CurriError(f"The {sampler} named {source}. The weights must be finite, and not both 0.")
        if source.reference and sampler.traits.needs_reference is False:
            raise CurriError(f"The {sampler} says needs_reference = False, but named {source}.")
        if source not in (sampler.traits.sources or sources):
            raise CurriError(f"The {sampler} named {source}, which is not among its `sources`.")
    return sources


def _as_list(plugin: Plugin, answer: Any, expected: int, things: str) -> list[Any]:
    """Convert a plugin's answer to a list, and raise an error unless it has `expected` items."""
    try:
        values = None if isinstance(answer, str | Mapping) else list(answer)
    except TypeError:
        values = None
    if values is None or len(values) != expected:
        given = repr(answer) if values is None else f"{len(values)} scores"
        raise CurriError(f"The {plugin} returned {given} for {expected} {things}. It must return one number for each.")
    return values


def _as_float(value: Any) -> float | None:
    """Convert a Python, NumPy or torch number to a float. Return None for anything else."""
    if isinstance(value, float | numbers.Real) or hasattr(value, "item"):
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            return None
    return None
