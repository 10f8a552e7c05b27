import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from curri_plugins import (
    HealthCallback,
    OnlineSamplingCallback,
    ReferenceUpdateCallback,
    evaluate,
    load_preferences,
    online_dataset,
)
from curri_plugins.base import files, rendering
from curri_plugins.evaluation.report import charts
from curri_plugins.evaluation.report.page import write_report
from curri_plugins.evaluation.report.runs import read_run
from tests import scenarios, tiny

pytestmark = pytest.mark.xdist_group("report")
HOSTILE = "<script>document.title='run'</script><img/src=x/onerror=alert(1)>{{7*7}}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A user's own script, whose report is also written while it trains."""
    folder = tmp_path_factory.mktemp("runs") / "$a^<b>$"
    prompts = [
        {"prompt": f"{prompt} {HOSTILE}", "category": HOSTILE * (n % 2)} for n, prompt in enumerate(tiny.prompts(12))
    ]
    evaluation = {"eval_strategy": "epoch", "given": {"eval_dataset": tiny.pairs(4)}}
    trainer = scenarios.build(
        folder, online=True, data=online_dataset(prompts), plugins={"prompt_scorer": "length"}, **evaluation
    )
    trainer.add_callback(tiny.After(lambda step: step == 2 and write_report([folder], folder / "early.html")))
    trainer.train()
    options = {"tokenizer": tiny.tokenizer(), "max_new_tokens": 3, "prompt_scorer": "length", "cache_dir": folder}
    found = evaluate(trainer.model, tiny.model(), prompts, tiny.likes_a, **options)
    files.write_json(folder / "_curri" / "evaluations" / "final.json", found)
    return folder, trainer


def drawn(chart, folder):
    seen = []
    rendering.draw({"": lambda axes: seen.append(axes) or chart(axes, read_run(folder, "run"))})
    return seen[0]


def test_the_charts_show_what_the_run_did(run):
    folder, trainer = run
    training, validation = (line.get_ydata().tolist() for line in drawn(charts.loss, folder).lines)
    assert (training, validation) == (tiny.logged(trainer), tiny.logged(trainer, "eval_loss"))
    checks, threshold = (axes := drawn(charts.kl_to_reference, folder)).lines
    assert (checks.get_ydata().tolist(), threshold.get_ydata()[0]) == (tiny.logged(trainer, "curri/kl"), 0.003)
    updates = [event["step"] for event in tiny.events(folder, "reference_update")]
    assert [segment[0, 0] for segment in axes.collections[0].get_segments()] == updates != []
    plans = tiny.plan(folder)["traversals"]
    assert len(axes.patches) == sum(len(plan["stages"]) for plan in plans)
    arrows = [list(text.xy) for text in drawn(charts.grid, folder).texts if hasattr(text, "arrow_patch")]
    assert arrows == [cell["cell"] for cell in plans[-1]["cells"][1:]]


def train_watched(folder, every=2, *callbacks, **args):
    health = HealthCallback(every, num_prompts=8, max_new_tokens=12)
    data = load_preferences(tiny.pairs(12))
    data.info.dataset_name = "my/pairs"
    trainer = tiny.trainer(folder, health, *callbacks, data=data, **{"learning_rate": 1e-3, "seed": 7} | args)
    trainer.train()
    return trainer


def page_of(*folders):
    """Its text, and the titles of its charts."""
    page = write_report(folders).read_text().partition("<body>")[2]
    return " ".join(re.sub("<[^>]*>", " ", page).split()), re.findall('alt="(.*?)"', page)


def store_evaluation(folder, low, high, count=99, **more):
    rates = {"rate": (low + high) / 2, "interval": [low, high], "count": count, "by_cell": {}}
    record = {"version": 2, "prompts": count, "win_rate": rates, **more}  # Its interval is the bootstrap's alone.
    files.write_json(folder / "_curri" / "evaluations" / "final.json", record)


def test_the_verdict_comes_first_then_results_one_prompt_and_the_run(tmp_path):
    trainer = train_watched(tmp_path)
    assert page_of(tmp_path)[0].startswith(f"{tmp_path.name} No verdict yet The model moved")
    for (low, high), more, title in [
        ((0.4, 0.9), {}, "No detectable difference"),
        ((0.1, 0.4), {}, "Worse than its baseline"),
        ((0.8, 0.9), {"degenerate": True}, "The model has degenerated"),
        ((0.8, 0.9), {"step": 3}, "No verdict yet"),
        ((0.8, 0.9), {"trained_on": {"model": 2}}, "No verdict, because some prompts are in the training data"),
        ((1, 1), {"count": 2}, "Too few prompts for a verdict"),
        ((0, 0), {}, "Worse than its baseline"),
        ((1, 1), {}, "Better than its baseline"),
        ((0.6, 0.9), {}, "Better than its baseline"),
    ]:
        store_evaluation(tmp_path, low, high, **more)
        assert page_of(tmp_path)[0].startswith(f"{tmp_path.name} {title}")
    (text, titles), checks = page_of(tmp_path), tiny.lines(tmp_path / "_curri" / "health.jsonl")
    last = f"step 6 {checks[-1]['samples'][0]}"
    parts = ["Held-out results", checks[0]["prompts"][0], last, "my/pairs trainer DPOTrainer learning rate 1e-3 β 0.1"]
    assert [text.index(part) for part in parts] == sorted(text.index(part) for part in parts)
    assert {"Chosen and rejected rewards", "Margin", "Accuracy", "Reward against KL to the initial model"} <= set(
        titles
    )
    (line,) = drawn(charts.reward_against_kl, tmp_path).lines
    assert line.get_xdata()[1::2].tolist() == tiny.logged(trainer, "curri/kl_to_start")
    assert line.get_ydata().tolist() == tiny.logged(trainer, "rewards/margins")


@pytest.mark.slow
def test_a_collapsed_run_is_called_that_whatever_it_wins_and_runs_share_a_table(tmp_path):
    train_watched(tmp_path / "sound")
    train_watched(tmp_path / "wild", learning_rate=0.5)
    store_evaluation(tmp_path / "wild", 0.9, 1.0)
    assert re.match(r"wild The model has degenerated .*lower the learning rate.*95.0%", page_of(tmp_path / "wild")[0])
    text, titles = page_of(tmp_path / "sound", tmp_path / "wild")
    assert re.match(
        r"The runs compared run verdict .* sound No verdict yet .* wild The model has degenerated 95.0%", text
    )
    assert titles[:3] == ["Training accuracy", "Training loss", "KL to the initial model"]


def test_the_verdict_is_on_the_best_model_if_that_is_loaded_at_the_end(tmp_path):
    policy = tiny.model()
    ruin = tiny.After(lambda step: step == 4 and policy.lm_head.weight.data.normal_(0, 9))
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "given": {"eval_dataset": tiny.pairs(4)}}
    best = {"save_steps": 2, "save_strategy": "steps", "load_best_model_at_end": True}
    trainer = train_watched(tmp_path, 2, ruin, policy=policy, **evaluation | best)
    assert re.search("health check at step 2 found no repetition.*step 6 runaway_kl", page_of(tmp_path)[0])
    assert read_run(tmp_path, "").validation("loss", ".4f") == f"{min(tiny.logged(trainer, 'eval_loss')):.4f}"


def test_no_chart_shows_a_single_number(tmp_path):
    train_watched(tmp_path, 1, max_steps=1)
    kl = {"per_token": 1, "per_sequence": 1}
    store_evaluation(tmp_path, 0.1, 0.9, temperature=0.1, kl=kl, reward={"model": 1, "baseline": 0})
    assert page_of(tmp_path)[1] == []


def test_a_run_that_is_still_going(run):
    assert "step 2 of 6, not finished" in (run[0] / "early.html").read_text()


@pytest.mark.slow
def test_in_a_browser_it_loads_nothing_runs_nothing_and_sets_runs_side_by_side(run, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    path, requests = write_report([run[0], Path(__file__).parents[1] / "fixtures" / "v1"], tmp_path / "report.html"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1300, "height": 900})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert page.title().endswith("curri report")
        assert page.locator("script, img[src=x], b").count() == 0
        assert page.get_by_text(HOSTILE).count() > 8
        images = page.eval_on_selector_all("section:first-child img", "all => all.map(i => i.naturalWidth > 0)")
        first, second = (section.bounding_box() for section in page.locator("section").all())
        assert page.evaluate("document.documentElement.scrollWidth") <= 1300
    assert len(images) > 7
    assert all(images)
    assert (first["y"], first["x"] + first["width"] < second["x"]) == (second["y"], True)
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def test_a_moving_reference_shows_kl_to_the_start_and_held_out_reward(tmp_path):
    data = online_dataset(tiny.prompts(8))
    moves = ReferenceUpdateCallback(threshold=0, max_new_tokens=4)
    sampling = OnlineSamplingCallback(judge=tiny.likes_a, max_new_tokens=4)
    evaluation = {"eval_strategy": "epoch", "given": {"eval_dataset": data}}
    trainer = tiny.trainer(tmp_path, sampling, moves, data=data, num_train_epochs=4, **evaluation)
    trainer.train()
    to_reference, to_start = (tiny.logged(trainer, f"curri/{name}") for name in ("kl", "kl_to_start"))
    assert to_start[0] == to_reference[0]
    assert to_start[-1] > 5 * to_reference[-1]
    assert {"KL to the initial model", "Held-out reward"} <= set(page_of(tmp_path)[1])


def test_a_large_kl_with_sound_samples_is_reported_as_that(tmp_path):
    health = HealthCallback(max_kl=1e-3, max_new_tokens=8)
    tiny.trainer(tmp_path, health, learning_rate=2e-3, loss_type=["sigmoid", "sft"]).train()
    text = page_of(tmp_path)[0]
    assert "which is past its KL budget. The health check at step" in text
    assert "degenerate" not in text


def test_the_report_and_plugins_commands_import_no_training_library():
    code = "import sys; from curri_plugins.cli import main, plugins, results; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "datasets"} & set(imported)
