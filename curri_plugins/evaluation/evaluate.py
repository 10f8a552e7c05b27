"""`evaluate`: measures a model against a baseline on held-out data."""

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
from curri_plugins.curriculum.scoring import scoring_from_models
from curri_plugins.data import prompt_index
from curri_plugins.data.options import PairOptions, Quoting, ReadingOptions
from curri_plugins.evaluation import measures, origins
from curri_plugins.evaluation.evaluated_model import Answer, Duel, EvaluatedModel, judge_duels
from curri_plugins.evaluation.questions import MAX_LENGTH, MAX_NEW_TOKENS, TEMPERATURE, HeldOut, read_held_out
from curri_plugins.evaluation.report.verdict import judge_evaluation
from curri_plugins.evaluation.statistics import is_repetitive, length_controlled, outcome, rate, rates_by
from curri_plugins.health import SampleStatistics, has_collapsed
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.models import Models, resolve_backend_generator
from curri_plugins.models.loading import load_models, load_tokenizer
from curri_plugins.models.weights import adapters
from curri_plugins.plugins.protocols import Cell
from curri_plugins.plugins.resolve import Plugin, Spec
from curri_plugins.settings import CurriculumSettings

# Number of prompts whose answers are included in the result as samples.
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
    count_from: int | None = None,
    reference: Any = None,
    strengths: origins.Strengths = (),
    limit: Count | None = None,
    max_new_tokens: Count = MAX_NEW_TOKENS,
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
    """Measure `model` against `baseline` on held-out data, and give a verdict.

    Answers, log-probabilities and rewards are cached, so a rerun reuses everything that was already computed. In a
    distributed launch, every process must call this function. The processes share the work, and each gets the result.

    Args:
        model: The model to evaluate: a Hub name, a folder (which may hold an adapter) or a model instance.
        baseline: The model to compare with, in any of the same forms. Usually the model that training started from.
        data: Prompts, as for `online_dataset`, or preference data, which also gives the preference accuracy.
        judge: The judge of the answers, as in `OnlineSamplingCallback`. Without a judge, there is no win rate.
        tokenizer: The tokenizer for both models. By default each model uses its own.
        split: See `load_preferences`.
        columns: See `load_preferences`.
        chat: See `load_preferences`.
        pairs: See `load_preferences`. By default, all pairs of a prompt's ranked responses are used.
        reader: See `load_preferences`.
        keep: Other columns of preference data to keep, for the judge or a scorer to read.
        filters: See `load_preferences`.
        encoding: See `load_preferences`.
        chat_template_kwargs: See `load_preferences`.
        quoting: See `load_preferences`.
        count_from: See `online_dataset`.
        reference: The model that both models were trained from, if that is not the baseline. By default it is read from
            their folders.
        strengths: Also measure models whose weights are interpolated at these fractions between the baseline (0) and
            the model (1).
        limit: The maximum number of prompts to use. They are drawn at random.
        max_new_tokens: The maximum number of tokens in an answer.
        max_length: The maximum number of tokens in a prompt and its answer. A longer prompt is truncated from the left.
        temperature: The sampling temperature for the answers.
        generator: The backend that samples the answers: `"local"` or `"vllm"`.
        dtype: The dtype of the models that are loaded by name. The default is their own dtype, or float32 if they
            differ. On an accelerator, it is the dtype of a model that was passed as an instance, or else the
            baseline's. With `strengths`, it is float32.
        grid: The number of bins on each axis, for the results by cell. The bins are computed on `data`. With `(1, 1)`,
            nothing is scored.
        prompt_scorer: See `CurriculumCallback`. The scorer runs on the baseline.
        pair_scorer: See `CurriculumCallback`.
        safety_classifier: A sequence classifier, or a judge whose reward is above 0 for a safe response.
        safe_label: The classifier's class for safe responses.
        unsafe_label: The classifier's class for unsafe responses, as an alternative to `safe_label`.
        safety_labels: Texts labelled safe or unsafe, for the two models to classify.
        seed: The seed for sampling the answers, and for drawing the prompts under `limit`.
        cache_dir: See `CurriculumCallback`.

    Returns:
        A JSON-serializable dict. It always has `verdict`, `length`, `kl` and `samples`. A judge adds `win_rate`,
        `length_controlled_win_rate` and `reward`, and preference data adds `preference_accuracy`.

    Example:
        ```python
        result = evaluate("out", "Qwen/Qwen2.5-0.5B-Instruct", "test.jsonl", judge="my/reward-model")
        print(result["win_rate"]["rate"], result["verdict"]["title"])
        ```
    """
    if max_new_tokens >= max_length:
        raise CurriError(f"max_new_tokens={max_new_tokens} leaves no room for a prompt within max_length={max_length}.")
    if dtype is not None and not any(isinstance(each, str | os.PathLike) for each in (model, baseline, reference)):
        raise CurriError("dtype is for models that are given by name. Remove it, and cast your own.")
    if safety_classifier is None and (safe_label, unsafe_label) != (None, None):
        raise CurriError("safe_label and unsafe_label name a class of safety_classifier. Give that too.")
    if strengths:
        origins.check_can_interpolate(model, baseline, reference)
        dtype = dtype or "float32"  # A fraction of an update may be rounded away in 16 bits.
    decoding = Decoding(temperature)
    cache = Cache("evaluation", cache_dir)
    curriculum = CurriculumConfig(
        CurriculumSettings(prompt_scorer, pair_scorer, grid=grid, ties="last", cache_dir=cache_dir)
    )
    tokenizer_source = model if tokenizer is None else tokenizer
    loaded_tokenizer = (
        load_tokenizer("model", tokenizer_source) if isinstance(tokenizer_source, str | os.PathLike) else tokenizer
    )
    can_chat = loaded_tokenizer is None or loaded_tokenizer.chat_template is not None
    options = ReadingOptions(split, columns, chat, encoding, chat_template_kwargs, quoting, count_from)
    held_out = read_held_out(data, options, PairOptions(pairs or "", keep, reader, filters), can_chat, limit, seed)
    if reference is not None and not held_out.has_pairs:
        raise CurriError("reference is for the preference accuracy, and the data holds no pairs. Remove it.")
    labelled = None if safety_labels is None else measures.read_safety_labels(safety_labels, encoding)
    judge_plugin = None if judge is None else resolve_judge(judge)
    classifier = None
    if safety_classifier is not None:
        classifier = measures.open_safety_classifier(safety_classifier, safe_label, unsafe_label)
    generator_plugin = resolve_backend_generator(generator, "an evaluation")
    dtype = dtype or origins.choose_dtype(baseline, model, reference)

    first_loaded: Models | None = None

    def evaluated(name: str, models: Models) -> EvaluatedModel:
        return EvaluatedModel(name, models, max_length, cache, is_chat(held_out.rows[0]), generator_plugin)

    def load(given: Any, name: str = "initial model") -> EvaluatedModel:
        nonlocal first_loaded
        origins.check_base_is_unchanged(given)
        models = load_models(name, given, tokenizer, dtype)
        if first_loaded is None:
            first_loaded = models
        elif isinstance(given, str | os.PathLike):
            _drop_unused_embeddings(models, like=first_loaded)
        if strengths:
            adapters.check_can_merge(models.policy.module)
        return evaluated(name, models)

    trained_model = load(model, "model")
    baseline_model = load(baseline, "baseline")
    result: dict[str, Any] = {"prompts": len(held_out.questions), "temperature": temperature}
    result |= _count_trained_on(held_out, model, baseline)
    run = origins.run_of(model)
    if run:
        prompts = [question.row["prompt"] for question in held_out.questions]
        count = origins.count_selection_prompts(Path(model), run, prompts)
        if count is not None:
            result["chose_weights"] = count
        run = run.until(identity.checkpoint_step(Path(model)))
    cells = _find_cells(curriculum, held_out, baseline_model, seed) if judge_plugin or held_out.has_pairs else []
    references = measures.choose_references(model, baseline, reference) if held_out.has_pairs else None

    def measure(candidate: EvaluatedModel) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        if held_out.has_pairs:
            metrics |= measures.preference_accuracy(candidate, baseline_model, references, load, held_out, cells)
        contest = _Contest(candidate, baseline_model, held_out, cells, cache, seed)
        question_numbers, turns, duels = contest.generate(max_new_tokens, decoding)
        metrics |= _describe_answers(duels)
        metrics |= _measure_degeneration(duels, held_out, candidate)
        if judge_plugin:
            metrics |= contest.judge(judge_plugin, question_numbers, turns, duels)
        if classifier:
            metrics["safe_share"] = measures.safe_share(classifier, duels, cache)
        if labelled:
            metrics["safety_accuracy"] = {
                "model": measures.safety_accuracy(candidate, labelled),
                "baseline": measures.safety_accuracy(baseline_model, labelled),
                "count": len(labelled),
            }
        return metrics

    at_full_strength = measure(trained_model)
    result |= at_full_strength
    if strengths:
        by_strength = {1.0: at_full_strength} if 1 in strengths else {}
        for strength, models in origins.interpolate(trained_model.models, baseline_model.models, {*strengths} - {1}):
            by_strength[strength] = measure(evaluated(f"model at strength {strength:g}", models))
        result["strengths"] = [{"strength": strength, **by_strength[strength]} for strength in sorted(by_strength)]
    return result | {"verdict": judge_evaluation(result, run).record()}


def _drop_unused_embeddings(models: Models, like: Models) -> None:
    """Shrink the embedding to the size that it has in `like`, if that loses no token of the tokenizer.

    Some embeddings have more rows than the tokenizer has tokens, and `resize_token_embeddings` removes those rows.
    """
    size = like.policy.vocabulary_size
    if len(models.chat_tokenizer.tokenizer) <= size < models.policy.vocabulary_size:
        models.policy.base.resize_token_embeddings(size)


def _count_trained_on(held_out: HeldOut, *models: Any) -> dict[str, Any]:
    """Count the evaluation prompts that the model and the baseline were trained on, and warn if there are any."""
    prompts = [question.row["prompt"] for question in held_out.questions]
    counts = {}
    for side, model in zip(measures.SIDES, models, strict=True):
        folder = identity.run_folder(Path(model)) if isinstance(model, str | os.PathLike) else None
        count = prompt_index.count_trained_on(folder, prompts) if folder else 0
        if count:
            counts[side] = count
            warn(
                f"The {side} was trained on {count:,} of these {len(prompts):,} prompts, so its results may be "
                "too good. A verdict needs new prompts. To remove the training prompts from the evaluation data, "
                "run curri audit EVALUATION_FILE --eval_data TRAINING_FILE --output held_out.jsonl."
            )
    return {"trained_on": counts} if counts else {}


def _find_cells(curriculum: CurriculumConfig, held_out: HeldOut, baseline: EvaluatedModel, seed: int) -> list[Cell]:
    """Return the grid cell of each held-out row."""
    rows = held_out.rows
    scoring = scoring_from_models(baseline.models, seed, curriculum.settings.cache_dir)
    if curriculum.pair_scorer and not held_out.has_pairs:
        raise CurriError("The data holds only prompts, so pair_scorer has nothing to score. Remove it.")
    pair_scorer = curriculum.choose_pair_scorer(rows.column_names) if held_out.has_pairs else None
    prompt_scorer = curriculum.choose_prompt_scorer(rows.column_names)
    complexity = scoring.score(prompt_scorer, rows)
    distinguishability = scoring.score(pair_scorer, rows)
    cells = curriculum.build_grid(complexity, distinguishability, pair_scorer, seed, None).cells
    return [cell for _, cell in sorted((row, cell) for cell, members in cells.items() for row in members)]


@dataclass
class _Contest:
    """Generates the answers of a model and its baseline to the same questions, and has a judge compare them."""

    model: EvaluatedModel
    baseline: EvaluatedModel
    held_out: HeldOut
    cells: list[Cell]
    """The grid cell of each held-out row."""
    cache: Cache
    seed: int

    def generate(self, max_new_tokens: int, decoding: Decoding) -> tuple[list[int], list[int], list[Duel]]:
        """Return three parallel lists: each duel's question number, its turn (counted from 1), and the duel."""
        questions = self.held_out.questions
        can_measure_kl = self.model.shares_vocabulary(self.baseline)
        if not can_measure_kl:
            warn("The model and the baseline have different vocabularies, so the KL between them is not measured.")
        kl_to = self.baseline if can_measure_kl else None
        model_answers = self.model.answer(questions, max_new_tokens, decoding, self.seed, kl_to)
        baseline_answers = self.baseline.answer(questions, max_new_tokens, decoding, self.seed, None)
        question_numbers = []
        turns = []
        duels = []
        for number, answers in enumerate(model_answers):
            for turn, answer in enumerate(answers):
                question_numbers.append(number)
                turns.append(turn + 1)
                duels.append((questions[number], answer, baseline_answers[number][turn]))
        return question_numbers, turns, duels

    def judge(self, plugin: Plugin, question_numbers: list[int], turns: list[int], duels: list[Duel]) -> dict[str, Any]:
        """Return the win rates and the mean rewards. Duels on which the judge gave no verdict are left out."""
        verdicts = judge_duels(plugin, "Judging", duels, self.cache)
        rewards = {index: pair for index, pair in enumerate(verdicts) if pair}
        if not rewards:
            raise CurriError(f"The {plugin} gave no verdict. The answers are cached, so a rerun will be quick.")
        if unscored := len(duels) - len(rewards):
            warn(f"The {plugin} gave no verdict on {unscored:,} of {len(duels):,} turns. They are left out.")
        prompt_numbers = self.held_out.prompt_numbers()
        outcomes = {
            index: (prompt_numbers[question_numbers[index]], outcome(a - b)) for index, (a, b) in rewards.items()
        }
        categories = {index: duels[index][0].category for index in rewards}
        cells_of: dict[int, set[Cell]] = {}
        for number, cell in zip(self.held_out.question_of_row, self.cells, strict=True):
            cells_of.setdefault(number, set()).add(cell)

        def mean_rewards(indices: Sequence[int]) -> dict[str, float]:
            return {side: fmean(rewards[index][n] for index in indices) for n, side in enumerate(measures.SIDES)}

        breakdowns = {
            "by_category": rates_by((categories[index], result) for index, result in outcomes.items()),
            "by_turn": rates_by((turns[index], result) for index, result in outcomes.items()),
            "by_cell": rates_by(
                (cell, result) for index, result in outcomes.items() for cell in cells_of[question_numbers[index]]
            ),
        }
        by_category = {
            name: mean_rewards([index for index in rewards if categories[index] == name])
            for name in breakdowns["by_category"]
        }
        samples = [_sample(duels[index]) | {"rewards": list(rewards[index])} for index in list(rewards)[:_SAMPLES_KEPT]]
        by_prompt = {"by_prompt": self.held_out.means(outcomes.values())}
        length_gaps = [len(duels[index][1].final) - len(duels[index][2].final) for index in rewards]
        return {
            "judge": plugin.describe(),
            "win_rate": rate(list(outcomes.values())) | {"unscored": unscored} | breakdowns | by_prompt,
            "length_controlled_win_rate": length_controlled(list(outcomes.values()), length_gaps),
            "reward": mean_rewards(list(rewards)) | {"by_category": by_category},
            "samples": samples,
        }


def _sample(duel: Duel) -> dict[str, Any]:
    _, answer, baseline_answer = duel
    return {"prompt": answer.prompt, "model": answer.text, "baseline": baseline_answer.text}


def _answers_by_side(duels: Sequence[Duel]) -> dict[str, list[Answer]]:
    return {"model": [duel[1] for duel in duels], "baseline": [duel[2] for duel in duels]}


def _measure_degeneration(duels: Sequence[Duel], held_out: HeldOut, model: EvaluatedModel) -> dict[str, Any]:
    """Measure the repetition and diversity of the answers, and warn if they have degenerated.

    The data's chosen responses also count as healthy text, since the correct answers to a task may well be alike.
    """
    model_stats, baseline_stats = (
        SampleStatistics.of([answer.token_ids for answer in answers], [not answer.truncated for answer in answers])
        for answers in _answers_by_side(duels).values()
    )
    chosen_stats = None
    if held_out.has_pairs:
        rows = [question.row for question in held_out.questions]
        chosen = [model.models.chat_tokenizer.encode_responses(row, [row["chosen"]])[1][0] for row in rows]
        chosen_stats = SampleStatistics.of(chosen, [True] * len(chosen))
    repeats = is_repetitive(model_stats.repetition, chosen_stats.repetition if chosen_stats else 0.0)
    is_degenerate = has_collapsed(model_stats, baseline_stats, chosen_stats)
    if is_degenerate:
        warn(
            f"The answers of the {model.name} have degenerated: {model_stats.repetition:.0%} of an answer repeats "
            f"itself, and {model_stats.diversity:.0%} of the text is distinct (the baseline: "
            f"{baseline_stats.repetition:.0%} and {baseline_stats.diversity:.0%}). Do not trust a win rate or an "
            "accuracy; read the answers."
        )
    elif repeats:
        warn(
            f"{model_stats.repetition:.0%} of an answer of the {model.name} repeats itself (the baseline: "
            f"{baseline_stats.repetition:.0%}). Read the answers before you trust a win rate. A higher temperature "
            "may help."
        )
    return {
        "repetition": {"model": model_stats.repetition, "baseline": baseline_stats.repetition},
        "diversity": {"model": model_stats.diversity, "baseline": baseline_stats.diversity},
        "degenerate": is_degenerate,
        "repetitive": repeats,
    }


def _describe_answers(duels: Sequence[Duel]) -> dict[str, Any]:
    by_side = _answers_by_side(duels)
    lengths = {side: fmean(len(answer.token_ids) for answer in answers) for side, answers in by_side.items()}
    kls = [answer.kl for answer in by_side["model"] if answer.kl is not None]
    return {
        "length": lengths,
        "truncated_share": {side: fmean(answer.truncated for answer in answers) for side, answers in by_side.items()},
        "kl": {"per_token": fmean(kls) / lengths["model"], "per_sequence": fmean(kls)} if kls else None,
        "samples": [*map(_sample, duels[:_SAMPLES_KEPT])],
    }
