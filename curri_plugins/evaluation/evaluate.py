"""`evaluate`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from curri_plugins.base import identity
from curri_plugins.base.cache import Cache
from curri_plugins.base.checks import Count, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.ranks import warn
from curri_plugins.base.text import is_chat
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.curriculum.scoring import scoring_with
from curri_plugins.data import prompt_index
from curri_plugins.data.options import PairOptions, Quoting, ReadingOptions
from curri_plugins.evaluation import measures, origins
from curri_plugins.evaluation.evaluated_model import Duel, EvaluatedModel, judge_duels
from curri_plugins.evaluation.questions import MAX_LENGTH, TEMPERATURE, HeldOut, read_held_out
from curri_plugins.evaluation.report.verdict import judge_evaluation
from curri_plugins.evaluation.statistics import is_repetitive, length_controlled, outcome, rate, rates_by
from curri_plugins.health import SampleStatistics, has_collapsed
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.models import Models, resolve_follower
from curri_plugins.models.loading import load_models, load_tokenizer
from curri_plugins.models.weights import adapters
from curri_plugins.plugins.protocols import Cell
from curri_plugins.plugins.resolve import Plugin, Spec
from curri_plugins.settings import CurriculumSettings

_SIDES = ("model", "baseline")
_SAMPLES_KEPT = 8


@checked
def evaluate(
    model: Any,
    baseline: Any,
    data: Any,
    judge: Any = None,
    *,
    tokenizer: Any = None,
    split: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    chat: bool = False,
    pairs: str | None = None,
    reader: Spec | None = None,
    keep: Sequence[str] = (),
    filters: Sequence[Spec] = (),
    encoding: str = "utf-8",
    chat_template_kwargs: Mapping[str, Any] | None = None,
    quoting: Quoting = "auto",
    reference: Any = None,
    strengths: origins.Strengths = (),
    limit: Count | None = None,
    max_new_tokens: Count = 256,
    max_length: Count = MAX_LENGTH,
    temperature: float = TEMPERATURE,
    generator: Spec = "local",
    dtype: str | None = None,
    grid: Sequence[int] = CurriculumSettings.grid,
    prompt_scorer: Spec = CurriculumSettings.prompt_scorer,
    pair_scorer: Spec = CurriculumSettings.pair_scorer,
    safety_classifier: Any = None,
    safe_label: str | int | None = None,
    unsafe_label: str | int | None = None,
    safety_labels: Any = None,
    seed: int = 42,
    cache_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Measure `model` against `baseline`, and return the figures and their `verdict` as JSON.

    A rerun reuses all that was computed. In a launch of several processes, all must call it. They share the work, and
    each gets the figures.

    Args:
        model: A hub name, a folder (an adapter's too) or an instance.
        baseline: Likewise. Usually the model that training started from.
        data: Prompts, as for `online_dataset`; or preferences, which also give the preference accuracy.
        judge: As in `OnlineSamplingCallback`. Without one, there is no win rate.
        tokenizer: Of both. By default each has its own.
        split: As in `load_preferences`.
        columns: As in `load_preferences`.
        chat: As in `load_preferences`.
        pairs: As in `load_preferences`. By default, all the pairs of a prompt's ranked responses.
        reader: As in `load_preferences`.
        keep: Other columns of preference data, for the judge or a scorer to read.
        filters: As in `load_preferences`.
        encoding: As in `load_preferences`.
        chat_template_kwargs: As in `load_preferences`.
        quoting: As in `load_preferences`.
        reference: The model that both began from, if that is not the baseline. By default, what their folders say.
        strengths: Also measure the models that lie so far along the way from the baseline, 0, to the model, 1.
        limit: Use only so many prompts, drawn at random.
        max_new_tokens: Of an answer.
        max_length: Of a prompt with its answer. A longer prompt loses its beginning.
        temperature: Of the answers.
        generator: What samples them: `"local"` or `"vllm"`.
        dtype: Of the models that are loaded by name. By default their own, and float32 if those differ. On an
            accelerator, that of an instance among them, or else the baseline's. With `strengths`, float32.
        grid: The bins for the figures by cell, over `data`. `(1, 1)` scores nothing.
        prompt_scorer: As in `CurriculumCallback`. It runs on the baseline.
        pair_scorer: As in `CurriculumCallback`.
        safety_classifier: A sequence classifier, or a judge whose reward is above 0 for a safe response.
        safe_label: The classifier's class for safe responses.
        unsafe_label: Or else that for unsafe ones.
        safety_labels: Texts labelled safe or unsafe, for the two models to classify.
        seed: Of the answers, and of the prompts under `limit`.
        cache_dir: As in `CurriculumCallback`.
    """
    if max_new_tokens >= max_length:
        raise CurriError(f"max_new_tokens={max_new_tokens} leaves no room for a prompt within max_length={max_length}.")
    if dtype is not None and not any(isinstance(each, str | os.PathLike) for each in (model, baseline, reference)):
        raise CurriError("dtype is for models that are given by name. Remove it, and cast your own.")
    if safety_classifier is None and (safe_label, unsafe_label) != (None, None):
        raise CurriError("safe_label and unsafe_label name a class of safety_classifier. Give that too.")
    if strengths:
        origins.check_ends(model, baseline, reference)
        dtype = dtype or "float32"  # A part of an update may be lost in 16 bits.
    decoding, cache = Decoding(temperature), Cache("evaluation", cache_dir)
    curriculum = CurriculumConfig(
        CurriculumSettings(prompt_scorer, pair_scorer, grid=grid, ties="last", cache_dir=cache_dir)
    )
    named = model if tokenizer is None else tokenizer
    template_owner = load_tokenizer("model", named) if isinstance(named, str | os.PathLike) else tokenizer
    can_chat = template_owner is None or template_owner.chat_template is not None
    options = ReadingOptions(split, columns, chat, encoding, chat_template_kwargs, quoting)
    held_out = read_held_out(data, options, PairOptions(pairs or "", keep, reader, filters), can_chat, limit, seed)
    if reference is not None and not held_out.has_pairs:
        raise CurriError("reference is for the preference accuracy, and the data holds no pairs. Remove it.")
    labelled = None if safety_labels is None else measures.read_labelled(safety_labels, encoding)
    plugin = None if judge is None else resolve_judge(judge)
    classifier = (
        None if safety_classifier is None else measures.open_classifier(safety_classifier, safe_label, unsafe_label)
    )

    sampler, dtype = resolve_follower(generator, "an evaluation"), dtype or origins.choose(baseline, model, reference)

    loaded: list[Models] = []

    def evaluated(name: str, models: Models) -> EvaluatedModel:
        return EvaluatedModel(name, models, max_length, cache, is_chat(held_out.rows[0]), sampler)

    def load(given: Any, name: str = "starting model") -> EvaluatedModel:
        origins.check_base_is_unchanged(given)
        models = load_models(name, given, tokenizer, dtype)
        if loaded and isinstance(given, str | os.PathLike):
            _drop_spare_rows(models, like=loaded[0])
        if strengths:
            adapters.check_can_merge(models.policy.module)
        loaded[:] = loaded or [models]
        return evaluated(name, models)

    ours, theirs = load(model, "model"), load(baseline, "baseline")
    result: dict[str, Any] = {"prompts": len(held_out.questions), "temperature": temperature}
    result |= _count_trained_on(held_out, model, baseline)
    if run := origins.run_of(model):
        prompts = [question.row["prompt"] for question in held_out.questions]
        if (count := origins.count_choosing_prompts(Path(model), run, prompts)) is not None:
            result["chose_weights"] = count
        run = run.until(identity.checkpoint_step(Path(model)))
    cells = _find_cells(curriculum, held_out, theirs, seed) if plugin or held_out.has_pairs else []
    references = measures.choose_references(model, baseline, reference) if held_out.has_pairs else None

    def measure(ours: EvaluatedModel, theirs: EvaluatedModel) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if held_out.has_pairs:
            found |= measures.preference_accuracy((ours, theirs), references, load, held_out, cells)
        contest = _Contest(ours, theirs, held_out, cells, cache, seed)
        numbers, turns, duels = contest.answer(max_new_tokens, decoding)
        found |= _describe_answers(duels) | _degeneration(duels, held_out, ours)
        if plugin:
            found |= contest.judged(plugin, numbers, turns, duels)
        if classifier:
            found["safe_share"] = measures.safe_share(classifier, duels, cache)
        if labelled:
            found["safety_accuracy"] = {
                side: measures.accuracy(each, labelled) for side, each in zip(_SIDES, (ours, theirs), strict=True)
            }
            found["safety_accuracy"]["count"] = len(labelled)
        return found

    result |= (at_full := measure(ours, theirs))
    if strengths:
        by_strength = {1.0: at_full} if 1 in strengths else {}
        for share, models in origins.along_the_way(ours.models, theirs.models, {*strengths} - {1}):
            by_strength[share] = measure(evaluated(f"model at strength {share:g}", models), theirs)
        result["strengths"] = [{"strength": share, **by_strength[share]} for share in sorted(by_strength)]
    return result | {"verdict": judge_evaluation(result, run).record()}


def _drop_spare_rows(models: Models, like: Models) -> None:
    """Some embeddings have more rows than the tokenizer has tokens, which `resize_token_embeddings` then removes."""
    size = like.policy.vocabulary_size
    if len(models.chat_tokenizer.tokenizer) <= size < models.policy.vocabulary_size:
        models.policy.base.resize_token_embeddings(size)


def _count_trained_on(held_out: HeldOut, *models: Any) -> dict[str, Any]:
    prompts, counts = [question.row["prompt"] for question in held_out.questions], {}
    for side, model in zip(_SIDES, models, strict=True):
        folder = identity.run_folder(Path(model)) if isinstance(model, str | os.PathLike) else None
        if folder and (count := prompt_index.count_trained_on(folder, prompts)):
            counts[side] = count
            warn(
                f"The {side} was trained on {count:,} of these {len(prompts):,} prompts, so its figures will look "
                "better than on new ones. Evaluate on held-out data: curri train --test_size sets some aside."
            )
    return {"trained_on": counts} if counts else {}


def _find_cells(curriculum: CurriculumConfig, held_out: HeldOut, baseline: EvaluatedModel, seed: int) -> list[Cell]:
    rows, scoring = held_out.rows, scoring_with(baseline.models, seed, curriculum.settings.cache_dir)
    if curriculum.pair_scorer and not held_out.has_pairs:
        raise CurriError("The data holds only prompts, so pair_scorer has nothing to score. Remove it.")
    pair_scorer = curriculum.choose_pair_scorer(rows.column_names) if held_out.has_pairs else None
    scores = [
        scoring.score(scorer, rows) for scorer in (curriculum.choose_prompt_scorer(rows.column_names), pair_scorer)
    ]
    cells = curriculum.build_grid(scores[0], scores[1], pair_scorer, seed, None).cells
    return [cell for _, cell in sorted((row, cell) for cell, members in cells.items() for row in members)]


@dataclass
class _Contest:
    ours: EvaluatedModel
    theirs: EvaluatedModel
    held_out: HeldOut
    cells: list[Cell]
    """Of each row."""
    cache: Cache
    seed: int

    def answer(self, new_tokens: int, decoding: Decoding) -> tuple[list[int], list[int], list[Duel]]:
        """Each duel's question and turn, and the duels."""
        questions, comparable = self.held_out.questions, self.ours.shares_vocabulary(self.theirs)
        if not comparable:
            warn("The model and the baseline have different vocabularies, so there is no KL between them.")
        ours = self.ours.answer(questions, new_tokens, decoding, self.seed, self.theirs if comparable else None)
        theirs = self.theirs.answer(questions, new_tokens, decoding, self.seed, None)
        indices = [(number, turn) for number, answers in enumerate(ours) for turn in range(len(answers))]
        duels = [(questions[number], ours[number][turn], theirs[number][turn]) for number, turn in indices]
        return [number for number, _ in indices], [turn + 1 for _, turn in indices], duels

    def judged(self, judge: Plugin, numbers: list[int], turns: list[int], duels: list[Duel]) -> dict[str, Any]:
        verdicts = judge_duels(judge, "Judging", duels, self.cache)
        rewards = {index: both for index, both in enumerate(verdicts) if both}
        if not rewards:
            raise CurriError(f"The {judge} gave no verdict. The answers are cached, so a rerun will be quick.")
        if unscored := len(duels) - len(rewards):
            warn(f"The {judge} gave no verdict on {unscored:,} of {len(duels):,} turns. They are left out.")
        prompts = self.held_out.prompt_numbers()
        outcomes = {index: (prompts[numbers[index]], outcome(a - b)) for index, (a, b) in rewards.items()}
        categories = {index: duels[index][0].category for index in rewards}
        cells_of: dict[int, set[Cell]] = {}
        for number, cell in zip(self.held_out.question_of_row, self.cells, strict=True):
            cells_of.setdefault(number, set()).add(cell)

        def means(indices: Sequence[int]) -> dict[str, float]:
            return {side: fmean(rewards[index][n] for index in indices) for n, side in enumerate(_SIDES)}

        breakdowns = {
            "by_category": rates_by((categories[index], found) for index, found in outcomes.items()),
            "by_turn": rates_by((turns[index], found) for index, found in outcomes.items()),
            "by_cell": rates_by(
                (cell, found) for index, found in outcomes.items() for cell in cells_of[numbers[index]]
            ),
        }
        by_category = {
            name: means([index for index in rewards if categories[index] == name]) for name in breakdowns["by_category"]
        }
        samples = [_sample(duels[index]) | {"rewards": list(rewards[index])} for index in list(rewards)[:_SAMPLES_KEPT]]
        by_prompt = {"by_prompt": self.held_out.means(outcomes.values())}
        gaps = [len(duels[index][1].final) - len(duels[index][2].final) for index in rewards]
        return {
            "judge": judge.describe(),
            "win_rate": rate(list(outcomes.values())) | {"unscored": unscored} | breakdowns | by_prompt,
            "length_controlled_win_rate": length_controlled(list(outcomes.values()), gaps),
            "reward": means(list(rewards)) | {"by_category": by_category},
            "samples": samples,
        }


def _sample(duel: Duel) -> dict[str, Any]:
    return {"prompt": duel[1].prompt, "model": duel[1].text, "baseline": duel[2].text}


def _degeneration(duels: Sequence[Duel], held_out: HeldOut, model: EvaluatedModel) -> dict[str, Any]:
    """The chosen responses count as sound too, since a task's right answers may well be alike."""
    ours, theirs = (
        SampleStatistics.of([answer.token_ids for answer in some], [not answer.truncated for answer in some])
        for some in ([ours for _, ours, _ in duels], [theirs for *_, theirs in duels])
    )
    data = None
    if held_out.has_pairs:
        rows = [question.row for question in held_out.questions]
        chosen = [model.models.chat_tokenizer.encode_responses(row, [row["chosen"]])[1][0] for row in rows]
        data = SampleStatistics.of(chosen, [True] * len(chosen))
    repeats = is_repetitive(ours.repetition, data.repetition if data else 0.0)
    if is_degenerate := has_collapsed(ours, theirs, data):
        warn(
            f"The answers of the {model.name} have degenerated: {ours.repetition:.0%} of an answer repeats itself, and "
            f"{ours.diversity:.0%} of the text is distinct (the baseline: {theirs.repetition:.0%} and "
            f"{theirs.diversity:.0%}). Do not trust a win rate or an accuracy; read the answers."
        )
    elif repeats:
        warn(
            f"{ours.repetition:.0%} of an answer of the {model.name} repeats itself (the baseline: "
            f"{theirs.repetition:.0%}). Read the answers before you trust a win rate. A higher temperature may help."
        )
    found = {name: {"model": vars(ours)[name], "baseline": vars(theirs)[name]} for name in ("repetition", "diversity")}
    return found | {"degenerate": is_degenerate, "repetitive": repeats}


def _describe_answers(duels: Sequence[Duel]) -> dict[str, Any]:
    answers = {"model": [ours for _, ours, _ in duels], "baseline": [theirs for *_, theirs in duels]}
    lengths = {side: fmean(len(answer.token_ids) for answer in some) for side, some in answers.items()}
    kls = [answer.kl for answer in answers["model"] if answer.kl is not None]
    return {
        "length": lengths,
        "truncated_share": {side: fmean(answer.truncated for answer in some) for side, some in answers.items()},
        "kl": {"per_token": fmean(kls) / lengths["model"], "per_sequence": fmean(kls)} if kls else None,
        "samples": [*map(_sample, duels[:_SAMPLES_KEPT])],
    }
