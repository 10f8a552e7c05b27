"""The interface that a feature implements."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest
from transformers import TrainerCallback

from curri_plugins import PackingCallback
from curri_plugins.training import component, run
from curri_plugins.training.component import Component
from tests import tiny

EVENTS = ["start", "before_epoch", "before_step", "after_optimizer_step", "after_step", "after_epoch", "close"]


def test_the_example_in_the_docstring_logs_and_resumes(tmp_path, monkeypatch):
    names = dict(vars(component))
    exec(textwrap.dedent(re.search(r"```python\n(.*)```", inspect.getdoc(Component), re.DOTALL)[1]), names)
    monkeypatch.setattr(run, "COMPONENTS", [*run.COMPONENTS, names["BatchCounter"]])
    settings = {"max_steps": 3, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        trainer = tiny.trainer(tmp_path, PackingCallback(), **settings)
        trainer.train(checkpoint)
        assert tiny.logged(trainer, "curri/batches") == [2, 4, 6]


@pytest.mark.parametrize("fails", [False, True])
def test_a_component_gets_its_events_in_order_and_is_cleaned_up(tmp_path, monkeypatch, fails):
    def listen(event):
        def method(self, *arguments):
            heard.append(event)
            if event == "start":
                self.run.cleanup.callback(heard.append, "cleanup")
            if event == "after_step" and fails:
                raise KeyboardInterrupt

        return method

    heard = []
    listener = type("Listener", (Component,), {event: listen(event) for event in EVENTS})
    monkeypatch.setattr(run, "COMPONENTS", [*run.COMPONENTS, listener])
    trainer = tiny.trainer(tmp_path, PackingCallback(), max_steps=1)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
    else:
        trainer.train()
    assert heard == [*EVENTS[: 5 if fails else None], "cleanup"]


def test_a_component_reads_the_logs_of_evaluations_during_training_and_none_after(tmp_path, monkeypatch):
    class Reader(Component):
        def after_log(self, logs, control):
            if "eval_loss" in logs:
                heard.append(logs["step"])

    heard = []
    monkeypatch.setattr(run, "COMPONENTS", [*run.COMPONENTS, Reader])
    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "given": {"eval_dataset": tiny.pairs(2)}}
    trainer = tiny.trainer(tmp_path, PackingCallback(), **settings)
    trainer.train()
    trainer.evaluate()
    assert heard == [2]
    assert len(tiny.metrics(tmp_path, "eval_loss")) == 2


def test_every_component_that_has_state_has_a_key_of_its_own(tmp_path, monkeypatch):
    has_state = [kind for kind in run.COMPONENTS if kind.state_dict is not Component.state_dict]
    assert [kind for kind in has_state if not kind.name] == []
    monkeypatch.setattr(run, "COMPONENTS", [*run.COMPONENTS, type("Logger", (Component,), {"name": "log"})])
    with pytest.raises(AssertionError, match="the same name"):
        tiny.trainer(tmp_path, PackingCallback()).train()


def test_a_step_that_a_save_after_sigterm_has_cut_short_is_finished_on_resuming(tmp_path, monkeypatch):
    class Listener(Component):
        def after_step(self, global_step, control):
            heard.append(global_step)

    class Preempt(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            saver = next(each for each in stopped.callback_handler.callbacks if hasattr(each, "jit_manager"))
            saver.jit_manager.is_checkpoint_requested = state.global_step == 1

    heard = []
    monkeypatch.setattr(run, "COMPONENTS", [*run.COMPONENTS, Listener])
    stopped = tiny.trainer(tmp_path, PackingCallback(), Preempt(), max_steps=3, enable_jit_checkpoint=True)
    stopped.train()
    heard.clear()
    tiny.trainer(tmp_path, PackingCallback(), max_steps=3).train(str(tmp_path / "checkpoint-2"))
    assert heard == [2, 3]


def test_the_architecture_page_names_every_feature():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    modules = {Path(inspect.getfile(kind)).name for kind in run.COMPONENTS}
    assert [name for name in modules if name not in page] == []
