"""Sampling and judging agree with the trainer on templates, ends of turn and reasoning."""

import datetime
from pathlib import Path

import pytest
import trl
from transformers import ProcessorMixin
from transformers.utils import chat_template_utils

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    CurriWarning,
    OnlineSamplingCallback,
    PackingCallback,
    attach,
    audit,
    evaluate,
    load_preferences,
    online_dataset,
    score_prompts,
)
from tests import scenarios, servers, tiny
from tests.data.test_preferences import assistant, user

A, B, C = (tiny.WORDS.index(letter) for letter in "abc")
ASSISTANT = tiny.WORDS.index("assistant")


def sampled(folder, tokenizer, policy, judge=tiny.likes_a, prompts=("t0", "t1"), **reading):
    callback = OnlineSamplingCallback("on_policy", judge, max_new_tokens=8)
    data, given = online_dataset(list(prompts), **{"chat": True} | reading), {"processing_class": tokenizer}
    trainer = attach(tiny.trainer(folder, callback, data=data, policy=policy, given=given, max_length=128))
    trainer.train()
    return trainer, tiny.round_pairs(folder, 1)


def with_tokens(*words, special=False, **options):
    tokenizer = tiny.tokenizer(**options)
    tokenizer.add_tokens(list(words), special_tokens=special)
    return tokenizer, tiny.model(vocab_size=len(tokenizer)), tokenizer.convert_tokens_to_ids(list(words))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.matrix
def test_sampling_stops_at_the_templates_end_of_turn(tmp_path, special):
    tokenizer, model, (end,) = with_tokens(
        "<end>", special=special, chat_template=tiny.TEMPLATE.replace("</s>", "<end>")
    )
    tiny.dictate(model, [A, end, B, C], after=ASSISTANT)
    _, pairs = sampled(tmp_path, tokenizer, model)
    assert {(p["chosen"]["text"], *p["chosen"]["token_ids"], p["chosen"]["truncated"]) for p in pairs} == {
        ("a", A, end, False)
    }
    assert evaluate(model, model, ["t0"], tokenizer=tokenizer, chat=True)["length"]["model"] == 2
    assert (
        evaluate(model, model, ["assistant"], tokenizer=tokenizer)["length"]["model"] == 5
    )  # Plain text has no turns.


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.matrix
def test_a_function_sees_the_reasoning_unless_it_asks_for_the_answer(tmp_path, special, opened):
    template = tiny.TEMPLATE.replace("%}assistant {%", "%}assistant <think> {%" if opened else "%}assistant {%")
    tokenizer, model, (opening, closing) = with_tokens("<think>", "</think>", special=special, chat_template=template)
    tiny.dictate(model, [opening, A, closing, B], after=ASSISTANT)
    heard = {"plain": set(), "curious": set()}

    def judge(name):
        return lambda completions: [heard[name].add(text[0]["content"]) or 0.0 for text in completions]

    judges = [judge("plain"), judge("curious")]
    judges[0].reads_reasoning = False
    _, pairs = sampled(tmp_path, tokenizer, model, judges)
    evaluate(model, model, ["t0"], judges, tokenizer=tokenizer, chat=True, grid=(1, 1))
    score_prompts(
        online_dataset(["t0"], chat=True), model, {"name": "reward_spread", "judge": judges}, tokenizer=tokenizer
    )
    assert heard["plain"] == {"b"}
    assert all("a" in text.split() for text in heard["curious"])
    assert pairs[0]["chosen"]["token_ids"][-4:] == [A, closing, B, tiny.EOS]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nPear.<|im_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Pear.<|return|>",
        ),
    ],
)
def test_real_templates(name, written):
    from curri_plugins.models.chat_tokenizer import ChatTokenizer

    tokenizer = servers.byte_tokenizer()
    markers = ("im_start", "im_end", "channel", "message", "end", "start", "return")
    tokenizer.add_tokens([f"<|{marker}|>" for marker in markers], special_tokens=True)
    if not (path := Path(trl.__file__).with_name("chat_templates") / f"{name}.jinja").exists():
        pytest.skip("this release of TRL ships no template files")
    tokenizer.chat_template = path.read_text()
    chat_tokenizer, ids = ChatTokenizer(tokenizer), tokenizer(written).input_ids
    prompt = chat_tokenizer.encode([user("Fruit?")])
    assert ids[-1] in chat_tokenizer.end_tokens(is_chat=True)
    assert [chat_tokenizer.answer(prompt, some, is_chat=True) for some in (ids, ids[:13])] == ["Pear.", ""]
    assert getattr(tokenizer, "response_template", None) is None


def test_thinking_can_be_turned_off(tmp_path):
    tokenizer = tiny.tokenizer(chat_template=tiny.TEMPLATE + "{% if enable_thinking is false %}h {% endif %}")
    _, pairs = sampled(tmp_path, tokenizer, tiny.model(), chat_template_kwargs={"enable_thinking": False})
    assert tokenizer.decode(pairs[0]["prompt_ids"]) == "user t0 </s> assistant h"


class Processor(ProcessorMixin):
    def __init__(self, tokenizer, chat_template=None):
        super().__init__(tokenizer, chat_template=chat_template)

    def __call__(self, text, **options):
        return self.tokenizer([text] if isinstance(text, str) else text)


@pytest.mark.skipif(tiny.IS_TRL_1_0, reason="it gives a processor its messages in another form")
@pytest.mark.parametrize("own", [None, "{{ messages[0].role }}"])
def test_a_template_on_the_processor_gives_the_trainers_ids(tmp_path, own):
    processor = Processor(tiny.tokenizer(chat_template=own), tiny.TEMPLATE.replace("m.content", "m.content[0].text"))
    trainer, pairs = sampled(tmp_path, processor, tiny.model())
    assert [pair["prompt_ids"] for pair in pairs] == list(trainer.train_dataset["prompt_ids"])


@pytest.mark.parametrize(
    ("columns", "lost"),
    [
        ({"prompt": [{"role": "customer", "content": "t9"}]}, "a message with the role 'customer'"),
        ({"tools": '[{"name": "f"}]'}, "the column 'tools'"),
    ],
)
def test_what_the_template_renders_to_nothing_is_reported(tmp_path, columns, lost):
    template = (
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    )
    row = {"prompt": [user("t0")], "chosen": [assistant("a")], "rejected": [assistant("b")]}
    data, given = (
        load_preferences([row, row, row | columns]),
        {"processing_class": tiny.tokenizer(chat_template=template)},
    )
    with pytest.warns(CurriWarning, match=f"renders nothing for {lost}"):
        attach(tiny.trainer(tmp_path, PackingCallback(), data=data, given=given)).train()


def test_a_system_column_that_is_handed_straight_to_the_trainer_is_reported(tmp_path):
    with pytest.warns(CurriWarning, match="will not see the column 'system'"):
        tiny.trainer(tmp_path, CurriculumCallback("length"), data=tiny.pairs(2, system=["Be brief."] * 2)).train()


@pytest.mark.parametrize("kind", [{}, {"groups": {}}, {"online": True}], ids=["pairs", "groups", "online"])
@pytest.mark.slow
def test_a_template_that_prints_the_date_resumes_exactly_on_another_day(tmp_path, monkeypatch, kind):
    def build(day, template="t{{ strftime_now('%d') | int }} " + tiny.TEMPLATE, rows=8, **args):
        monkeypatch.setattr(
            chat_template_utils, "datetime", type("Clock", (), {"now": lambda: datetime.datetime(2025, 1, day)})
        )
        data = load_preferences(tiny.pairs(rows), chat=True)
        data = type(data).from_dict(data[:])  # With no cache of the tokens.
        given = {"processing_class": tiny.tokenizer(chat_template=template)}
        return scenarios.build(tmp_path, data=data, given=given, plugins={"prompt_scorer": "length"}, **kind, **args)

    (unbroken := build(1, save_strategy="steps", save_steps=2)).train()
    checkpoint = str(tmp_path / "checkpoint-2")
    (resumed := build(2)).train(checkpoint)
    assert tiny.same(tiny.weights(resumed.model), tiny.weights(unbroken.model))
    assert "t2 " in resumed.processing_class.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    with pytest.raises(CurriError, match="same text, but the tokenizer or its chat template"):
        build(2, tiny.TEMPLATE).train(checkpoint)
    with pytest.raises(CurriError, match="other rows"):
        build(2, rows=7).train(checkpoint)


DROPS_REASONING = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
FAULTS = {
    "dropped_by_template": [{"role": "assistant", "content": "<think> c d </think> a"}],
    "foreign_turn": [{"role": role, "content": "a"} for role in ("assistant", "user", "assistant")],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_a_response_should_not_hold_is_found_by_the_audit_and_before_the_first_step(tmp_path, fault):
    def rows(faulty):
        sound = list(load_preferences(tiny.pairs(4), chat=True))
        return [row | {"chosen": FAULTS[fault]} if number < faulty else row for number, row in enumerate(sound)]

    def train(data):
        tiny.trainer(tmp_path, PackingCallback(), data=data, given={"processing_class": tokenizer}).train()

    tokenizer = tiny.tokenizer(chat_template=DROPS_REASONING)
    assert audit(rows(3), tokenizer=tokenizer)["findings"][fault]["count"] == 3
    with pytest.raises(CurriError, match=f"In 3 of the 4 rows.*the filter {fault}"):
        train(load_preferences(rows(3)))
    with pytest.warns(CurriWarning, match=f"In 1 of the 4 rows.*the filter {fault}"):
        train(load_preferences(rows(1)))
    options = {"tokenizer": tokenizer} if fault == "dropped_by_template" else {}
    assert len(load_preferences(rows(3), filters=[{"name": fault, **options}])) == 1


def test_reasoning_that_the_template_keeps_is_no_fault():
    rows = [{"prompt": "t0", "chosen": FAULTS["dropped_by_template"], "rejected": "b"}]
    assert audit(rows, tokenizer=tiny.tokenizer())["findings"]["dropped_by_template"]["count"] == 0
