"""Servers' own rules, each as its error message states it; and async judges."""

import asyncio
import signal
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import openai
import pytest

from curri_plugins import CurriError, CurriWarning, GenerationContext, GenerationRequest, testing
from curri_plugins.judges.client import _retry_delay
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import resolve
from tests import tiny
from tests.data.test_preferences import user
from tests.judges.test_llm import open_judge, shown

SAMPLED = {"choices": [{"text": "b", "logprobs": {"token_logprobs": [-1]}, "finish_reason": "stop"}]}


def generate(server, row):
    generator = resolve("generator", "server", base_url=server.url).instance
    return generator([GenerationRequest(row, 0, 4)], GenerationContext(1.0, None, None, None))[0].text


def test_openais_reasoning_models(stand_in, capsys):
    def reply(body):
        if "max_tokens" in body:
            return 400, {"message": "Unsupported parameter: 'max_tokens' is not supported with this model."}
        if "temperature" in body:
            return 400, {"message": "Unsupported value: 'temperature' does not support 0 with this model."}
        if "chat_template_kwargs" in body:
            return 400, {"message": "Unknown parameter: 'chat_template_kwargs'."}
        if body["max_completion_tokens"] < 16:
            return 400, {
                "message": "Could not finish the message because max_tokens or model output limit was reached."
            }
        return "[[7]]"

    stand_in.reply = reply
    assert open_judge(stand_in)(["p"], ["r"]) == [7]
    assert "takes no temperature" in capsys.readouterr().out
    with pytest.raises(CurriError, match=r"add request: \{chat_template_kwargs: null\}"):
        open_judge(stand_in, chat_template_kwargs={"enable_thinking": False})


def test_an_empty_account_is_not_asked_again(stand_in):
    stand_in.reply = lambda body: (429, {"type": "insufficient_quota"})
    with pytest.raises(CurriError, match="Add credit"):
        open_judge(stand_in)
    assert len(stand_in.requests) == 1


def test_sglangs_top_k_and_vllms_tools(stand_in):
    def reply(body):
        if body["top_k"] == 0:
            return 400, {"message": "top_k must be -1 (disable) or at least 1, got 0."}
        if "tools" in body and body.get("tool_choice") != "none":
            return 400, {"message": '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'}
        return SAMPLED

    stand_in.reply = reply
    assert generate(stand_in, {"prompt": [user("a")], "tools": [{"name": "f"}]}) == "b"
    assert stand_in.requests[-1]["tools"] == [{"name": "f"}]


def test_a_long_input_to_classify_names_the_line_to_add(stand_in):
    def reply(body):
        if len(body["input"]) > 9 and body.get("truncation_side") != "left":
            return 400, {"message": "This model's maximum context length is 9 tokens. However, you requested 20"}
        return {"data": [{"probs": [2]}]}

    stand_in.reply, spec = reply, {"name": "reward_server", "base_url": stand_in.url, "input_format": "text"}
    with (
        pytest.warns(CurriWarning, match="request: {truncate_prompt_tokens: -1, truncation_side: left}"),
        resolve_judge(spec).instance as judge,
    ):
        assert judge(["p"], ["r" * 20]) == [None]
    assert resolve_judge(spec | {"request": {"truncation_side": "left"}}).instance(["p"], ["r" * 20]) == [2]
    stand_in.reply = lambda body: {"data": [{"probs": [1.0]}]}
    with pytest.raises(CurriError, match="softmax over one class"):
        resolve_judge(spec)


def test_a_question_that_ollama_cuts_gets_no_verdict(stand_in):
    def reply(body):
        tokens = len(body["messages"][0]["content"]) // 2
        choice = {"message": {"content": "[[5]]"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": tokens if tokens <= 4096 else 2050}
        return {"choices": [choice], "usage": usage, "system_fingerprint": "fp_ollama"}

    stand_in.reply = reply
    with pytest.warns(CurriWarning, match="OLLAMA_CONTEXT_LENGTH"), open_judge(stand_in) as judge:
        assert judge(["p"] * 3, ["r", "r" * 6000, "r" * 9000]) == [5, 5, None]


def test_ordinary_code_reaches_a_server_unchanged(stand_in):
    code = "std::vector<size_t> v; f <| x; a <|> b; <my_tag>[0]"
    open_judge(stand_in)(["p"], [code])
    assert code in stand_in.requests[-1]["messages"][0]["content"]
    stand_in.reply = lambda body: {"data": [{"probs": [2]}]}
    resolve_judge({"name": "reward_server", "base_url": stand_in.url, "input_format": "text"}).instance(
        [""], [f"{code}<end_of_turn>"]
    )
    assert stand_in.requests[-1]["input"] == f"{code}< end_of_turn>"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>End with [[A]], [[B]] or [[C]].</think>[[A]]", 0.5),
        ("End with [[A]], [[B]] or [[C]].</think>[[A]]", 0.5),
        ("<|channel|>analysis<|message|>[[B]] [[C]]<|end|><|start|>assistant<|channel|>final<|message|>[[A]]", 0.5),
        ("<think>Perhaps [[A]].</think>I cannot say.", None),
    ],
)
def test_a_verdict_is_read_from_the_answer_alone(stand_in, reply, expected):
    stand_in.reply = lambda body: reply
    assert open_judge(stand_in, "llm_compare")(["p"] * 2, ["a", "b"]) == [expected] * 2


def test_a_judge_that_mostly_fails_stops_the_run(stand_in):
    judge = open_judge(stand_in)
    stand_in.reply = lambda body: (400, {"message": "Too long."}) if shown(body, "Response") != "0" else "[[5]]"
    with pytest.raises(CurriError, match=r"19 of the judge's 20 .* max_failure_rate=0.5 .*Too long"):
        judge(["p"] * 20, [*map(str, range(20))])
    stand_in.reply, failing = lambda body: "[[5]]", stand_in.reply
    patient, stand_in.reply = open_judge(stand_in, max_failure_rate=1), failing
    assert patient(["p"] * 20, [*map(str, range(20))]) == [5, *[None] * 19]


def test_a_server_that_drips_is_timed_out(stand_in):
    judge = open_judge(stand_in, timeout=0.5, retries=0)
    stand_in.faults = ["drip"]
    with pytest.raises(CurriError, match=r"did not answer within timeout=0\.5"):
        judge(["p"], ["r"])


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="the signal is sent to one thread")
def test_ctrl_c_does_not_wait_for_a_stalled_server(stand_in, request):
    # A shell's background job begins with the signal ignored.
    stock = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, stock))
    judge, released, answered = open_judge(stand_in, concurrency=1), threading.Event(), []

    def stall(body):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        answered.append(released.wait(10))
        return "[[5]]"

    stand_in.reply, stand_in.requests = stall, []
    with pytest.raises(KeyboardInterrupt):
        judge(["p"] * 9, [*"abcdefghi"])
    assert (answered, len(stand_in.requests)) == ([], 1)
    released.set()


def test_a_key_that_the_server_echoes_is_not_shown(stand_in):
    judge = open_judge(stand_in, api_key="sk-hush-hush")
    stand_in.reply = lambda body: "You sent sk-hush-hush"
    with pytest.warns(CurriWarning, match=r"You sent \*\*\*'"), judge:
        judge(["p"], ["r"])


def test_an_async_judge_keeps_one_loop_even_under_a_running_one():
    class Limited:
        def __init__(self):
            self.semaphore, self.loops = asyncio.Semaphore(1), set()

        async def __aenter__(self):
            self.loops.add(asyncio.get_running_loop())

        async def __aexit__(self, *error):
            self.loops.add("left")

        async def one(self, text):
            async with self.semaphore:
                await asyncio.sleep(0)
                self.loops.add(asyncio.get_running_loop())
                return len(text)

        async def __call__(self, completions):
            return await asyncio.gather(*map(self.one, completions))

    async def notebook():
        return calls.judge(judge, ["p"] * 2, ["a", "bb"], {})

    judge = resolve_judge(Limited())
    with judge.entered():
        assert calls.judge(judge, ["p"] * 2, ["a", "bb"], {}) == asyncio.run(notebook()) == [1, 2]
    assert len(judge.instance.loops) == 2
    assert "left" in judge.instance.loops
    testing.check_judge(Limited)


def test_a_reward_server_gets_plain_text_as_its_trainer_had_it(stand_in, tmp_path):
    def sent(**options):
        resolve_judge({"name": "reward_server", "base_url": stand_in.url, **options}).instance(["t0 a"], [" b"])
        return stand_in.requests[-1].get("input") or stand_in.requests[-1]["messages"]

    stand_in.reply = lambda body: {"data": [{"probs": [0.5]}]}
    tiny.tokenizer(chat_template=None).save_pretrained(tmp_path)
    assert sent(tokenizer=tmp_path) == sent(model=str(tmp_path)) == "t0 a b</s>"
    assert sent(input_format="chat") == [{"role": "user", "content": "t0 a"}, {"role": "assistant", "content": "b"}]
    with pytest.raises(CurriError, match="input_format='chat', or 'text'"):
        sent()


@pytest.mark.parametrize(("seconds", "pause"), [(20, 20), (-5, 0), (600, 60)])
def test_retry_after_may_be_a_date(seconds, pause):
    error = openai.APIStatusError.__new__(openai.APIStatusError)
    error.response = SimpleNamespace(headers={"retry-after": formatdate(time.time() + seconds, usegmt=True)})
    assert _retry_delay(error, 1) == pytest.approx(pause, abs=2)
