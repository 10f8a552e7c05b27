"""What the report shows and concludes from a run's held-out reward before and after training."""

import html
import re
from dataclasses import replace
from statistics import fmean

import pytest

from curri_plugins import CurriculumCallback
from curri_plugins.base import rendering
from curri_plugins.base.reward_change import PromptResult, compare
from curri_plugins.evaluation.report import charts
from curri_plugins.evaluation.report.page import write_report
from curri_plugins.evaluation.report.runs import RunFiles, read_run
from curri_plugins.evaluation.report.verdict import judge_run
from curri_plugins.evaluation.statistics import rate
from tests import tiny
from tests.held_out_runs import Correct, dpo, grpo, is_right, result, rows

pytestmark = pytest.mark.xdist_group("reward_report")
HOSTILE = "<script>alert(1)</script>"
NUMBERS = range(24, 36)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of GRPO and one of online DPO, each with two reward functions, and the judge of the second."""

    def size(completion_ids, number, **_):
        if number[0] not in NUMBERS:
            sizes.append(fmean(ids[0] / 100 for ids in completion_ids))
        return [ids[0] / 100 for ids in completion_ids]

    folder = tmp_path_factory.mktemp("runs")
    settings = {"held_out": rows(NUMBERS, f" {HOSTILE}"), "eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
    sizes = []
    grpo(folder / "grpo", [Correct(), size], CurriculumCallback(), per_device_eval_batch_size=48, **settings).train()
    sizes = []
    dpo(folder / "dpo", [judge := Correct(), size], **settings).train()
    return folder, judge, sizes


def test_two_runs_share_a_chart_of_held_out_reward(runs):
    folder, _, _ = runs
    seen = []
    both = [read_run(folder / name, name) for name in ("grpo", "dpo")]
    rendering.draw({"": lambda axes: seen.append(axes) or charts.held_out_reward(axes, both)})
    expected = []
    for name, metric in (("grpo", "eval_reward"), ("dpo", "eval_curri/reward")):
        total = result(folder / name)["figures"][0]
        expected += [[*enumerate(tiny.metrics(folder / name, metric), 1)], [(0, total["before"]), (2, total["after"])]]
    assert [[*map(tuple, line.get_xydata().tolist())] for line in seen[0].lines[:4]] == expected


def test_each_part_of_a_weighted_judge_is_logged(runs):
    folder, _, sizes = runs
    assert tiny.metrics(folder / "dpo", "curri/rewards/size/mean")[:2] == pytest.approx(sizes)


@pytest.mark.slow
def test_the_page_has_each_reward_function_the_ties_and_the_questions_that_changed(runs):
    folder, judge, _ = runs
    header, *sections = write_report([folder / "grpo", folder / "dpo"]).read_text().split("<section>")
    assert {"Held-out reward", "Tied prompts"} <= set(re.findall('alt="(.*?)"', header))
    for section in sections:
        titles = set(re.findall('alt="(.*?)"', section))
        assert {"Reward function: correct", "Reward function: size", "Tied prompts", "Held-out reward"} <= titles
        assert HOSTILE not in section

    def rewards(step, number):
        return {is_right(ids) + ids[0] / 100: ids for ids in judge.responses(step)[number][:4]}

    def mean(step, number):
        return fmean(is_right(ids) + ids[0] / 100 for ids in judge.responses(step)[number][:4])

    for title, old, new in (("gained", min, max), ("lost", max, min)):
        number = new(NUMBERS, key=lambda number: mean(2, number) - mean(0, number))
        first = sections[1].partition(f"Questions {title}")[2].partition("</article>")[0]
        prompt, *responses = (html.unescape(text).strip() for text in re.findall("<p>(.*?)</p>", first))
        assert prompt == f"{tiny.prompts(48)[number]} {HOSTILE}"
        shown = (rewards(step, number)[pick(rewards(step, number))] for step, pick in ((0, old), (2, new)))
        assert responses == [tiny.tokenizer().decode(ids, skip_special_tokens=True) for ids in shown]


def measured(right, prompts=30):
    return {row: PromptResult.of("", [(float(row < right), "")], {}) for row in range(prompts)}


def run_with(before, after, events=(), repetition=0.1, **changes):
    stored = {"step": 8, "chose_weights": False, "trained_on": 0} | compare(before, after, 1) | changes
    health = [{"step": 8, "kl": 0.1, "repetition": repetition, "troubles": []}]
    return replace(RunFiles.empty("run"), events=list(events), health=health, stored_reward=stored)


GAIN = measured(5), measured(20)
WARNING = {"event": "health", "step": 2, "check": "length_drift", "message": "It drifts."}


@pytest.mark.parametrize(
    ("run", "outcome", "caveats"),
    [
        (run_with(*GAIN), "better", ()),
        (run_with(*reversed(GAIN)), "worse", ()),
        (run_with(measured(5), measured(7)), "no_difference", ()),
        (run_with(measured(0, 19), measured(19, 19)), "too_few_prompts", ()),
        (run_with(None, measured(20)), "not_evaluated", ()),
        (run_with(*GAIN).until(4), "not_evaluated", ()),
        (run_with(*GAIN, trained_on=1), "trained_on", ()),
        (run_with(*GAIN, chose_weights=True), "better", ("chose_weights",)),
        (run_with(*GAIN, [WARNING], repetition=0.9), "better", ("repetitive", "health_warnings")),
        (replace(run_with(*GAIN), evaluations={"": {"win_rate": rate([*enumerate([0] * 30)])}}), "worse", ()),
    ],
)
def test_it_gives_the_verdict_unless_there_is_an_evaluation(run, outcome, caveats):
    verdict = judge_run(run)
    assert (verdict.outcome, verdict.caveats) == (outcome, caveats)


def test_the_verdict_has_the_figures():
    text = judge_run(run_with(*GAIN)).text
    assert text.startswith("Held-out pass@1 went from 16.7% to 66.7%, a change of +50.0 points (")
    assert "on 30 prompts: 15 wins, 15 ties, 0 losses." in text
