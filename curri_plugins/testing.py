"""Contract checks for plugin authors. Each raises an `AssertionError` that says what the plugin does wrong.

A check takes the plugin in any form that a callback accepts (a name, a dict with options, an instance or a function),
or as a class. No check downloads anything. Use them in your own tests:

    def test_contract():
        check_ordering("my_ordering")
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import stream
from curri_plugins.base.text import Row, Text
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import (
    POLICY,
    Candidate,
    GenerationContext,
    GenerationRequest,
    Pair,
    Ranking,
    ReadingContext,
    ReferenceContext,
    RowResult,
    Sample,
    SamplingContext,
    ScoringContext,
    SelectionContext,
    Traversal,
)
from curri_plugins.plugins.resolve import Plugin, resolve

__all__ = [
    "check_filter",
    "check_generator",
    "check_judge",
    "check_loss",
    "check_ordering",
    "check_pair_picker",
    "check_pair_sampler",
    "check_pair_scorer",
    "check_prompt_scorer",
    "check_reader",
    "check_reference_policy",
    "check_selector",
]

_ROWS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected, "score_chosen": high, "score_rejected": low}
    for prompt, chosen, rejected, high, low in [
        ("Name a colour.", " Deep blue.", " Seven.", 9.0, 2.0),
        ("Why is the sky blue, and why are sunsets red?", " Air scatters short waves more.", "", 8.0, 7.5),
        ("Hi", " Hello! How can I help?", " Go away.", 5.0, 5.0),
        ("Übersetze: 猫", " cat", " a small dog that barks", 6.0, 1.0),
    ]
]


def check_prompt_scorer(scorer: Any, rows: Sequence[Row] | None = None) -> None:
    """Check that a prompt scorer gives each row one finite number, which does not depend on the batch.

    Args:
        scorer: The scorer to check. It receives a fake model, and no tokenizer.
        rows: The rows to score. Pass them if the scorer reads columns that a preference dataset does not have.

    Example:
        ```python
        check_prompt_scorer(lambda rows, context: [len(row["prompt"]) for row in rows])
        ```
    """
    _check_scorer("prompt_scorer", scorer, rows or _ROWS)


def check_pair_scorer(scorer: Any, rows: Sequence[Row] | None = None) -> None:
    """Check that a pair scorer gives each row one finite number, which does not depend on the batch.

    Args:
        scorer: The scorer to check. It receives a fake model, and no tokenizer.
        rows: The rows to score. Pass them if the scorer reads columns that a preference dataset does not have.

    Example:
        ```python
        check_pair_scorer({"name": "column", "column": "gap"}, rows=[{"gap": 0.5}, {"gap": 2.0}])
        ```
    """
    _check_scorer("pair_scorer", scorer, rows or _ROWS)


def check_ordering(ordering: Any) -> None:
    """Check that an ordering returns each cell once, and gives the same order every time.

    Args:
        ordering: The ordering to check. It is tried on full grids and on grids with empty cells.

    Example:
        ```python
        check_ordering(lambda cells: sorted(cells, key=max))
        ```
    """
    with _checking("ordering", ordering) as build:
        plugin = build()
        grids = [list(itertools.product(range(1, k + 1), range(1, m + 1))) for k, m in [(1, 1), (1, 4), (3, 3), (5, 2)]]
        for cells in [*grids, [(1, 1), (1, 3), (2, 2), (3, 1)], [(1, 2), (2, 1)]]:
            orders = [calls.order(plugin, cells, seed=0) for _ in range(3)]
            _require(orders[0] == orders[1] == orders[2], plugin, "gives another order each time. Draw from `seed`.")


def check_selector(selector: Any) -> None:
    """Check that a selector returns the requested number of valid rows, and the same rows after a resume.

    The selector goes through two traversals with different rows. It receives results with and without losses, margins
    and rewards.

    Args:
        selector: The selector to check.

    Example:
        ```python
        check_selector(lambda context: context.rng.choice(context.traversal.rows, context.size))
        ```
    """
    ids = np.arange(24)
    scores = stream("scores").random(24)
    traversals = [
        Traversal({(1, 1): ids[2:9], (1, 2): ids[12:]}, scores, scores, 1, np.full(30, 4), 7, 0),
        Traversal({(2, 1): ids[:3]}, scores, scores, 31, np.full(30, 4), 7, 1),
    ]

    def select(plugin: Plugin, step: int) -> list[int]:
        context = SelectionContext(step + 1, 4, traversals[step // 30], stream("selector", step))
        rows = calls.select(plugin, context).tolist()
        rng = stream("results", step)
        if report := plugin.traits.report:
            name = plugin.traits.followed_reward or "reward"
            results = [RowResult(rows[0], None, None, [], {name: []}, has_signal=False)]
            for row in rows[1:]:
                loss = rng.random()
                margin = rng.normal()
                rewards = rng.integers(2, size=4).tolist()
                results.append(RowResult(row, loss, margin, rewards, {name: rewards}, len(set(rewards)) > 1))
            report(results)
        return rows

    with _checking("selector", selector) as build:
        _check_resumes(build, select, 60)


def check_reference_policy(policy: Any) -> None:
    """Check that a reference policy returns a weight from 0 to 1, and makes the same decisions after a resume.

    Args:
        policy: The reference policy to check.

    Example:
        ```python
        check_reference_policy(lambda context: context.ends_stage)
        ```
    """

    def decide(plugin: Plugin, step: int) -> float:
        stage, stage_step = divmod(step, 60)
        kl = 0.2 * stream("kl", step).random()
        context = ReferenceContext(step + 1, 180, stage + 1, stage_step + 1, 60, step == 119, lambda **_: kl)
        alpha = calls.decide(plugin, context)
        _require(plugin.traits.moves or not alpha, plugin, "says moves = False, but moved.")
        return alpha

    with _checking("reference_policy", policy) as build:
        _check_resumes(build, decide, 180)


def check_pair_sampler(sampler: Any) -> None:
    """Check that a pair sampler returns valid sources, and draws random numbers only from `context.rng`.

    Args:
        sampler: The sampler to check. Its `pick` and `redraw` methods are checked too, if it has them.

    Example:
        ```python
        check_pair_sampler({"name": "mix_p", "mix_ratio": 0.5})
        ```
    """

    def choose_sources(plugin: Plugin, call: int) -> Any:
        context = _sampling_context(call)
        for_groups = plugin.traits.candidates > 2
        sources = calls.choose_sources(plugin, context, for_groups)
        candidates = _candidates(sources, call)
        redrawn = calls.redraw(plugin, candidates, context, for_groups) if plugin.traits.redraw else None
        choice = calls.pick(plugin, candidates, context) if plugin.traits.pick else None
        return sources, redrawn, choice

    with _checking("pair_sampler", sampler) as build:
        _check_resumes(build, choose_sources, 60)


def check_pair_picker(picker: Any) -> None:
    """Check that a pair picker picks two different candidates, and draws random numbers only from `context.rng`.

    Args:
        picker: The picker to check. It is tried on two to six candidates, some with tied rewards.

    Example:
        ```python
        check_pair_picker(lambda candidates, context: (0, len(candidates) - 1))
        ```
    """

    def pick(plugin: Plugin, call: int) -> Any:
        return calls.pick(plugin, _candidates([None] * (2 + call % 5), call), _sampling_context(call))

    with _checking("pair_picker", picker) as build:
        _check_resumes(build, pick, 60)


def check_generator(generator: Any) -> None:
    """Check that a generator returns one sample for each request, within the request's length limit.

    The same request must give the same text in any batch.

    Args:
        generator: The generator to check. Its `context.sample_locally` is a fake model.

    Example:
        ```python
        check_generator(lambda requests, context: context.sample_locally(requests))
        ```
    """

    def sample_locally(requests: Sequence[GenerationRequest]) -> list[Sample]:
        return [_fake_generate([f"{r.row} {r.seed}"], max_new_tokens=r.max_new_tokens)[0][0] for r in requests]

    with _checking("generator", generator) as build:
        plugin = build()
        context = GenerationContext(1.0, None, None, sample_locally)
        source = (plugin.traits.sources or [POLICY])[0]
        requests = [GenerationRequest({"prompt": row["prompt"]}, seed, 4, source) for seed, row in enumerate(_ROWS)]
        together = [sample.text for sample in calls.generate(plugin, requests, context)]
        alone = [calls.generate(plugin, [request], context)[0].text for request in requests]
        _require(together == alone, plugin, "depends on the batch or on chance. Draw from each request's seed.")


def check_judge(
    judge: Any,
    prompts: Sequence[Text] | None = None,
    completions: Sequence[Text] | None = None,
    **columns: Sequence[Any],
) -> None:
    """Check that a judge gives each completion one reward, which does not depend on the batch.

    Args:
        judge: The judge to check.
        prompts: The prompts to use instead of the built-in ones.
        completions: One completion for each prompt. The built-in ones include an empty completion.
        **columns: The dataset columns that the judge reads, with one value for each prompt.

    Example:
        ```python
        def is_correct(completions, answer, **columns):
            return [float(text == expected) for text, expected in zip(completions, answer)]

        check_judge(is_correct, prompts=["1 + 1 =", "2 + 2 ="], completions=["2", "5"], answer=["2", "4"])
        ```
    """
    from curri_plugins.judges.resolve import JudgeLog

    prompts = prompts or [str(row["prompt"]) for row in _ROWS]
    completions = completions or [str(_ROWS[n % len(_ROWS)]["rejected"]) for n in range(len(prompts))]
    lengths = [len(completion) for completion in completions]
    columns = {"completion_ids": [list(range(length + 1)) for length in lengths], **columns}

    def rewards(plugin: Plugin, indices: list[int]) -> list[float | None]:
        rivals = 2 if plugin.traits.compares else 1  # A comparing judge needs a second completion to compare with.
        owners = [index for index in indices for _ in range(rivals)]
        picked = {name: [values[index] for index in owners] for name, values in columns.items()}
        texts = [completions[index - rival] for index in indices for rival in range(rivals)]
        answers = [calls.Completion(text, ()).without_reasoning() for text in texts]
        keywords = picked | {calls.GROUPS_COLUMN: owners, calls.ANSWERS_COLUMN: answers} | JudgeLog().keywords
        return calls.judge(plugin, [prompts[owner] for owner in owners], texts, keywords)[::rivals]

    with _checking("judge", judge) as build, (plugin := build()).entered():
        _require(any(r is not None for r in rewards(plugin, list(range(len(prompts))))), plugin, "gave no verdict.")
        _check_batch_independence(plugin, rewards, len(prompts))


def check_loss(loss: Any) -> None:
    """Check that a loss returns a finite scalar with a finite gradient, whatever the order of the responses.

    When the policy equals the reference model, the gradient must raise the better of two responses above the worse.

    Args:
        loss: The loss to check. It is tried on small, large and tied groups.

    Example:
        ```python
        check_loss(lambda implicit_rewards, rewards: (implicit_rewards - rewards).square().mean())
        ```
    """
    import torch

    def evaluate(plugin: Plugin, implicit: Sequence[float], rewards: Sequence[float]) -> tuple[float, Any]:
        given = torch.tensor(implicit, dtype=torch.float32, requires_grad=True)
        value = calls.group_loss(plugin, given * 1, torch.tensor(rewards, dtype=torch.float32))
        gradient = torch.autograd.grad(value, given)[0] if value.requires_grad else torch.zeros_like(given)
        is_finite = bool(value.isfinite() and gradient.isfinite().all())
        _require(is_finite, plugin, f"or its gradient is not finite at {list(implicit)}, with rewards {list(rewards)}.")
        return value.item(), gradient

    with _checking("loss", loss) as build:
        plugin = build()
        rng = stream("loss")
        for size, spread, levels in itertools.product((2, 3, 8), (0, 1, 100), (1, 2, 10)):
            implicit = (spread * rng.normal(size=size)).tolist()
            rewards = rng.integers(levels, size=size).tolist()
            values = [evaluate(build(), implicit[::way], rewards[::way])[0] for way in (1, -1)]
            is_same = math.isclose(*values, rel_tol=1e-3, abs_tol=1e-5)
            _require(is_same, plugin, f"depends on the order of the responses or on chance: it gave {values}.")
        better, worse = evaluate(plugin, [0.0, 0.0], [10.0, 0.0])[1]
        _require(bool(better < worse), plugin, "has no gradient that raises the better response above the worse.")


def check_reader(reader: Any, records: Sequence[Row]) -> None:
    """Check that a reader matches its own layout but not an unrelated one, and yields valid pairs or rankings.

    Args:
        reader: The reader to check.
        records: Sample records in the reader's layout.

    Example:
        ```python
        check_reader("pairs", [{"prompt": "Greet me.", "chosen": "Hello.", "rejected": "Go away."}])
        ```
    """
    with _checking("reader", reader) as build:
        plugin = build()
        _require(
            hasattr(plugin.instance, "matches") and plugin.instance.matches(records[0]),
            plugin,
            "does not match its sample.",
        )
        _require(not plugin.instance.matches({"unrelated": 1}), plugin, "matches a layout that is not its own.")
        # Pass an iterator, as real loading does, to catch a reader that iterates over its records twice.
        items = list(plugin.instance(iter(records), ReadingContext(lambda reason: None)))
        _require(bool(items), plugin, "read nothing from its sample.")
        for item in items:
            _require(isinstance(item, Pair | Ranking), plugin, f"must yield a Pair or a Ranking, not {item!r}.")
            scored = item.responses if isinstance(item, Ranking) else [(item.chosen, 0), (item.rejected, 0)]
            for text, score in [(item.prompt, 0), *scored]:
                _require(isinstance(text, str | list), plugin, f"gave {text!r}, which is neither text nor messages.")
                _require(isinstance(score, int | float) and math.isfinite(score), plugin, f"gave the score {score!r}.")


def check_filter(filter: Any, records: Sequence[Row] | None = None) -> None:
    """Check that a filter returns a valid verdict for each example, and drops the same ones on a second pass.

    Args:
        filter: The filter to check. It is tried on plain text and on chat messages.
        records: The records to filter. By default, built-in pairs and rankings.

    Example:
        ```python
        check_filter(lambda example: "short prompts" if len(str(example.prompt)) < 10 else None)
        ```
    """
    from curri_plugins.data import examples
    from curri_plugins.data.options import ReadingOptions
    from curri_plugins.data.reading import Reading

    def drops(plugin: Plugin, source: Sequence[Row], chat: bool) -> list[tuple[str, int]]:
        reading = Reading(source, ReadingOptions(chat=chat))
        dropped: list[tuple[str, int]] = []
        found = (
            each for each in reading.examples(reading.choose_reader()) if each.is_pair or not plugin.traits.of_pairs
        )
        list(examples.apply([plugin], found, lambda reason, example: dropped.append((reason, example.number))))
        return dropped

    lists = [
        {"prompt": row["prompt"], "responses": [row["chosen"], row["rejected"], " Yes."], "scores": [2, 0, 1]}
        for row in _ROWS
    ]
    with _checking("filter", filter) as build:
        for source, chat in itertools.product([records] if records else [_ROWS, lists], (False, True)):
            plugin = build()
            is_same = drops(plugin, source, chat) == drops(plugin, source, chat)
            _require(is_same, plugin, "drops other things the second time. Forget the last source in start().")


@contextmanager
def _checking(kind: str, spec: Any) -> Iterator[Callable[[], Plugin]]:
    """Yield a function that builds a fresh copy of the plugin, and turn any `CurriError` into an `AssertionError`."""

    def build() -> Plugin:
        if isinstance(spec, str | Mapping):
            return resolve(kind, spec)
        if isinstance(spec, type):
            return resolve(kind, spec())
        return resolve(kind, copy.deepcopy(spec))

    try:
        calls.export_state(build())
        yield build
    except CurriError as error:
        raise AssertionError(str(error)) from error


def _require(holds: bool, plugin: Plugin, otherwise: str) -> None:
    if not holds:
        raise AssertionError(f"The {plugin} {otherwise}")


def _check_scorer(kind: str, scorer: Any, rows: Sequence[Row]) -> None:
    context = ScoringContext(None, 0, _fake_encode, _fake_generate, _fake_log_probs, _fake_held_out_margins)

    def scores(plugin: Plugin, indices: list[int]) -> list[float]:
        columns = plugin.traits.columns
        shown = [*columns, *plugin.traits.optional_columns] if columns is not None else list(rows[0])
        given = [{name: rows[index][name] for name in shown if name in rows[index]} for index in indices]
        try:
            return calls.score(plugin, given, context, indices)
        except KeyError as error:
            raise AssertionError(f"The {plugin} reads the column {error}, but is given only {shown}.") from error

    with _checking(kind, scorer) as build, (plugin := build()).entered():
        if plugin.traits.needs_all_rows:
            first, second = [scores(plugin, list(range(len(rows)))) for _ in range(2)]
            _require(
                np.allclose(first, second, equal_nan=True), plugin, "depends on chance. Draw from the context's seed."
            )
        else:
            _check_batch_independence(plugin, scores, len(rows))


def _check_batch_independence(plugin: Plugin, run: Callable[[Plugin, list[int]], Sequence[Any]], count: int) -> None:
    """Check that `run` gives the same values for a whole batch, for the reversed batch, and row by row."""
    together = run(plugin, list(range(count)))
    backwards = run(plugin, list(range(count))[::-1])[::-1]
    alone = [run(plugin, [index])[0] for index in range(count)]
    as_array = functools.partial(np.array, dtype=float)
    same = all(
        np.allclose(as_array(together), as_array(other), 1e-3, 1e-4, equal_nan=True) for other in (backwards, alone)
    )
    _require(same, plugin, f"depends on the batch or on chance: {together} together, {alone} one by one.")


def _check_resumes(build: Callable[[], Plugin], call: Callable[[Plugin, int], Any], count: int) -> None:
    """Check that a fresh plugin, restored from the state at several points, answers as an uninterrupted one does."""
    uninterrupted = build()
    states: list[Any] = []
    answers: list[Any] = []
    for number in range(count):
        states.append(calls.export_state(uninterrupted))
        answers.append(call(uninterrupted, number))
    for start in (0, 1, count // 3 + 1, count // 2 + 7):
        resumed = build()
        if states[start] is not None:
            resumed.instance.load_state_dict(states[start])
        same = [call(resumed, number) for number in range(start, count)] == answers[start:]
        _require(
            same,
            resumed,
            "answers differently when resumed. Keep all its state in state_dict, and use no global generator.",
        )


def _sampling_context(call: int) -> SamplingContext:
    return SamplingContext(_ROWS[call % len(_ROWS)], call // 20 + 1, stream("sampler", call))


def _candidates(sources: Sequence[Any], call: int) -> list[Candidate]:
    rng = stream("candidates", call)
    return [Candidate("a" * n, float(rng.integers(3)), rng.normal(), source) for n, source in enumerate(sources)]


def _fake_encode(prompt: Text | Row) -> list[int]:
    return list(str(prompt["prompt"] if isinstance(prompt, Mapping) else prompt).encode())


def _fake_generate(
    prompts: Sequence[Text | Row], *, samples: int = 1, max_new_tokens: int = 128, **_: Any
) -> list[list[Sample]]:
    """Return random letters that depend only on the prompt, in place of a model's completions."""
    groups = []
    for rng in (stream(_fake_encode(prompt)) for prompt in prompts):
        drawn = [rng.integers(97, 123, rng.integers(min(max_new_tokens, 8)) + 1).tolist() for _ in range(samples)]
        groups.append([Sample(ids, (-rng.random(len(ids))).tolist(), bytes(ids).decode(), False) for ids in drawn])
    return groups


def _fake_held_out_margins(rows: Sequence[Row], trained: Sequence[int], scored: Sequence[int], **_: Any) -> list[float]:
    return stream("margins", list(trained)).normal(size=len(scored)).tolist()


def _fake_log_probs(prompts: Sequence[Text | Row], responses: Sequence[Text]) -> list[list[float]]:
    pairs = zip(prompts, responses, strict=True)
    return [(-stream(_fake_encode(prompt), response).random(len(response) + 1)).tolist() for prompt, response in pairs]
