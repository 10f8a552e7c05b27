"""The judges that check a response against a reference answer."""

import json
import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from curri_plugins import (
    CurriError,
    CurriWarning,
    ExactMatchJudge,
    MathJudge,
    MultipleChoiceJudge,
    NumericJudge,
    online_dataset,
    testing,
)
from curri_plugins.judges.answers.choosing import ANSWER_JUDGES, choose_judge
from curri_plugins.plugins.resolve import resolve
from tests import rewarded, tiny

QUESTION = "Tom has 23 apples and gets 45 more. How many are in his 2 bags?"
METALS = {"option_texts": [["Wool", "Tin", "Glass", "None of these"]]}


def reward(judge, response, answer, **columns):
    (found,) = judge(prompts=[QUESTION], completions=[response], answer=[answer], **columns)
    return found


@pytest.mark.parametrize(
    "response",
    [
        "68",
        "The final answer is 68.",
        "23 + 45 = 68",
        "The answer is 23 + 45 = 68.",
        "Answer: 23 apples plus 45 apples is 68 apples.",
        "The answer is 68, because 68 - 45 = 23.",
        "The answer is 68 (23 + 45).",
        "So Tom has **68** apples in his 2 bags.",
        "It costs $68.00.",
        "20 + 40 = 60\n3 + 5 = 8\n#### 68",
        "Answer: 68\n\n1. Add the tens.\n2. Add the ones.",
        r"First 60, then $8 + 60 = \boxed{68}$. That took 3 steps.",
        r"\boxed{68}, so the answer is \boxed{68}",
        "<think>Is it 67 or 69?</think> 68",
        "<answer>68</answer> in 3 steps",
        [{"role": "assistant", "content": "68"}],
    ],
    ids=str,
)
@pytest.mark.parametrize("judge", [NumericJudge(), MathJudge()], ids=["numeric", "math"])
def test_a_number_is_found_as_models_write_it(judge, response):
    assert [reward(judge, response, answer) for answer in (68, 45)] == [1, 0]


@pytest.mark.parametrize(
    "response",
    [
        "3 or 4",
        "3, 4, 5 or 6",
        "The answer is 3, 4, 5 or 6.",
        "The answer is 3. Or maybe 4.",
        "The answer is 3. The answer is 4.",
        "It is 3 apples, or perhaps 4 apples.",
        "It could be 3. It could be 4.",
        "It is between 3 and 4.",
        "3\n4\n5",
        "- 3\n- 4",
        r"\boxed{3} is wrong, I think it must be \boxed{4}",
        r"\boxed{3, 4}",
        r"\boxed{3 \text{ or 4}}",
        r"$\boxed{3} \text{ or } 4$",
        r"3 or \boxed{4}",
        r"\boxed{3}. The answer is 4.",
        "<answer>3</answer><answer>4</answer>",
        "<think>The answer is 4",
        "",
    ],
)
@pytest.mark.parametrize("judge", [NumericJudge(), MathJudge()], ids=["numeric", "math"])
def test_several_numbers_or_none_are_wrong_whatever_the_answer_is(judge, response):
    assert [reward(judge, response, answer) for answer in (3, 4, 5, 6)] == [0] * 4


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("1,000", "1000", 1),
        ("1000", "Add them.\n#### 1,000", 1),
        ("5", 5.0, 1),
        ("5", "5.0", 1),
        ("7", "007", 1),
        ("2.5", "2,5", 1),
        ("2 1/2", 2.5, 1),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        ("0.333333", "1/3", 1),
        ("0.33", "1/3", 0),
        ("1000001", 1000000, 0),
        ("1.5 million", 1500000, 1),
        ("18", "$18", 1),
        ("It is 5km.", "5 km", 1),
        ("50", "50%", 1),
        ("-5", 5, 0),
        ("It is -$5.", -5, 1),
        ("2 + 5", 5, 0),
        ("10-5", -5, 0),
        (r"\boxed{\sqrt{5}}", 5, 0),
        ("5^2", 5, 0),
        ("1/0", 0, 0),
        ("0", 0, 1),
    ],
)
def test_numeric_compares_values(response, answer, expected):
    assert reward(NumericJudge(), response, answer) == expected


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        (r"So $x = \sqrt{8}$.", r"We get $\boxed{2\sqrt{2}}$, as $x > 0$.", 1),
        ("The answer is x^2 + 2x + 1.", "(x+1)^2", 1),
        (r"It is \(0.5\).", r"$\frac{1}{2}$", 1),
        (r"\boxed{\frac{1}{3}}", r"\frac{1}{2}", 0),
        (r"\boxed{\frac12}. So the answer is 0.5", r"\frac{1}{2}", 1),
        (r"$\boxed{2}$ and $\boxed{1}$", "1, 2", 1),
        (r"\boxed{1, 2, 3}", "1, 2", 0),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        (r"$\pi$ or $2\pi$", r"2\pi", 0),
        (r"\boxed{90}", r"90^\circ", 1),
        ("It costs $9 * 2 = $18 in all.", 18, 1),
    ],
)
def test_math_compares_expressions(response, answer, expected):
    assert reward(MathJudge(), response, answer) == expected


@pytest.mark.parametrize(
    ("response", "chosen"),
    [
        ("B", "B"),
        ("b", "B"),
        ("(B)", "B"),
        ("B. Tin", "B"),
        ("Tin", "B"),
        ("A metal is tin.", "B"),
        ("I think the answer is **B**. Wool is a fibre.", "B"),
        ("B. Wool and glass are not metals.", "B"),
        (r"\boxed{\text{B}}", "B"),
        ("A) Wool is soft.\nB) Tin is hard.\nSo B is correct.", "B"),
        ("A is correct.", "A"),
        ("Answer: none of these", "D"),
        ("A or B", ""),
        ("a or b", ""),
        ("The answer is (A), (B).", ""),
        ("The answer is A. Or maybe B.", ""),
        ("Wool or tin", ""),
        ("B) Wool", ""),
        ("A. Wool\nB. Tin\nC. Glass", ""),
        ("The answer is:\nA. Wool\nB. Tin", ""),
        (r"\boxed{A} \boxed{B}", ""),
        ("Painting", ""),
    ],
)
def test_multiple_choice_accepts_one_option(response, chosen):
    rewarded_letters = [letter for letter in "ABCD" if reward(MultipleChoiceJudge(), response, letter, **METALS)]
    assert "".join(rewarded_letters) == chosen


def test_multiple_choice_does_not_guess_what_a_number_means():
    with pytest.raises(CurriError, match=r"needs a letter.*columns=\{'answer': 'answer'\}"):
        reward(MultipleChoiceJudge(), "B", 1, choices=[["Wool", "Tin"]])
    assert reward(MultipleChoiceJudge("answer"), "B", 1, answer_letter=["B"]) == 1


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        (" paris. ", "Paris", 1),
        ("The capital of France is Paris.", "Paris", 1),
        ('The answer is "Paris". It is large.', "Paris", 1),
        ("Answer: St. Louis", "St. Louis", 1),
        (r"\boxed{\text{Paris}}", "Paris", 1),
        ("The Nile", ["Nile", "River Nile"], 1),
        ("Nile", {"text": ["Nile"], "answer_start": [3]}, 1),
        ("007", "007", 1),
        ("7", "007", 0),
        ("5", "5.0", 1),
        ("Yes, there is no doubt.", True, 1),
        ("No.", "yes", 0),
        ("Yes or no", "yes", 0),
        ("Paris, Texas", "Paris", 0),
        ("Lyon or Paris", "Paris", 0),
        ("It is Lyon, or it is Paris.", "Paris", 0),
        ("Lyon\nParis", "Paris", 0),
        ("The answer is Paris. Or maybe Lyon.", "Paris", 0),
        ("Answer: Lyon\nAnswer: Paris", "Paris", 0),
        (r"\boxed{Lyon} \boxed{Paris}", "Paris", 0),
        (r"Lyon or \boxed{Paris}", "Paris", 0),
    ],
)
def test_exact_match(response, answer, expected):
    assert reward(ExactMatchJudge(), response, answer) == expected


def test_exact_match_can_tell_cases_apart():
    assert [reward(ExactMatchJudge(ignore_case=False), text, "ABC") for text in ("ABC", "abc")] == [1, 0]


@pytest.mark.parametrize(
    ("judge", "answers"),
    [
        (NumericJudge, ["many", "2x", [1, 2], None, float("nan")]),
        (MathJudge, [r"\frac{1}{", "We add the two numbers and get 5", ""]),
        (MultipleChoiceJudge, ["Tin", ["A", "B"], 5, None]),
        (ExactMatchJudge, [" ", "N/A"]),
    ],
)
def test_an_unusable_answer_gives_no_reward_and_a_warning(judge, answers):
    with pytest.warns(CurriWarning, match=f"no reward to {len(answers)} of {len(answers)} completions"):
        assert judge()(completions=["5"] * len(answers), answer=answers) == [None] * len(answers)
    assert not any(judge().can_check({"answer": answer}) for answer in answers)


def test_the_answer_column_is_found_or_named():
    for columns in ({"Final Answer": [4]}, {"reward_model": [{"ground_truth": "4"}]}, {"solution": [5], "Answer": [4]}):
        assert NumericJudge()(completions=["4"], **columns) == [1]
    assert NumericJudge("key.sum")(completions=["4"], answer=[5], key=[{"sum": 4}]) == [1]
    with pytest.raises(CurriError, match=r"has only \['key'\].*option `column`"):
        NumericJudge()(completions=["4"], key=[4])


@pytest.mark.parametrize("name", ANSWER_JUDGES)
def test_each_is_a_plugin_with_a_name_for_trl(name):
    answers = ["B", "C"] if name == "multiple_choice" else ["2", "3"]
    testing.check_judge(name, prompts=["a", "b"], completions=answers[:1] * 2, answer=answers)
    assert pickle.loads(pickle.dumps(resolve("judge", name).instance)).__name__ == name


@pytest.mark.parametrize("name", ANSWER_JUDGES)
def test_hostile_text_is_judged_quickly(name):
    pieces = (
        "9",
        "1 ",
        "1, ",
        " ",
        "\n",
        "$",
        "$1",
        "{",
        r"\boxed{",
        r"\boxed{1}",
        r"\[",
        r"\(",
        "answer is ",
        "1 or ",
    )
    texts = [piece * 200_000 for piece in (*pieces, "A ", "answer to ", "<answer>", "is 1+", "1\n", "no, ")]
    judge = resolve("judge", name).instance
    start = time.process_time()
    assert judge(completions=texts, answer=["B" if name == "multiple_choice" else "7"] * len(texts)) == [0] * len(texts)
    assert time.process_time() - start < 0.1 * len(texts)


@pytest.mark.slow
def test_math_stops_an_endless_calculation_off_the_main_thread():
    judge = MathJudge(timeout=1)
    responses = [r"\boxed{9^{9^{9^{9^9}}}}", r"\boxed{\frac{34}{2}}", r"\boxed{\frac{36}{2}}"]
    with ThreadPoolExecutor(3) as pool, pytest.warns(CurriWarning, match="more than 1 seconds"):
        assert list(pool.map(lambda response: reward(judge, response, 17), responses)) == [0, 1, 0]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["3 + 4 = 7\n#### 7", 5.0, "007", "$1,200", None], "numeric"),
        ([1, 2, 3, "(5)"], "numeric"),
        (["4", r"So $\boxed{\sqrt{2}}$."], "math"),
        (["(A)", "B"], "multiple_choice"),
        (["Paris", "yes", "1066"], "exact_match"),
        (["00123", "12345"], "exact_match"),
        (["1 2 3", "2020-01-02"], "exact_match"),
    ],
)
def test_the_judge_is_chosen_from_the_answers(answers, expected):
    assert choose_judge(answers) == expected


def test_no_judge_is_chosen_for_free_text():
    with pytest.raises(CurriError, match="many are free text"):
        choose_judge(["The sky is blue because the air scatters short waves more than long ones."])


def test_a_judge_is_a_reward_function_of_grpo(tmp_path):
    rows = [{"Question": prompt, "Answer": "ab"[number % 2]} for number, prompt in enumerate(tiny.prompts(4))]
    judge = ExactMatchJudge()
    dataset = online_dataset(rows, chat=True).remove_columns(["chosen", "rejected"]).filter(judge.can_check)
    policy = tiny.dictate(tiny.model(), [tiny.WORDS.index("a")], after=tiny.WORDS.index("assistant"))
    sizes = {"per_device_train_batch_size": 16, "max_steps": 1}
    trainer = rewarded.build(tmp_path, judge, policy=policy, given={"train_dataset": dataset}, **sizes)
    trainer.train()
    assert tiny.logged(trainer, "rewards/exact_match/mean") == [0.5]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("judge", "has_last_line", "least"),
    [(NumericJudge, True, 0.99), (NumericJudge, False, 0.97), (MathJudge, True, 0.99)],
)
@pytest.mark.slow
def test_agreement_with_the_marks_of_gsm8k(shared_data, judge, has_last_line, least):
    agreed = []
    questions = read(shared_data / "gsm8k_questions.jsonl")
    for question, row in zip(questions, read(shared_data / "gsm8k_solutions.jsonl"), strict=True):
        texts = [text if has_last_line else re.sub(r"\nA: .*", "", text) for text in row["responses"]]
        rewards = judge()([row["prompt"]] * 4, texts, answer=[question["answer"]] * 4)
        agreed += [found == mark for found, mark in zip(rewards, row["scores"], strict=True)]
    print(f"{sum(agreed)} of {len(agreed)}")
    assert len(agreed) == 4000
    assert sum(agreed) >= least * len(agreed)


@pytest.mark.slow
def test_agreement_with_the_rationales_of_aqua(shared_data):
    rows = online_dataset(shared_data / "aqua_questions.jsonl").to_dict()
    judge = MultipleChoiceJudge()
    right = sum(judge(completions=rows["rationale"], **rows))
    shifted = (["ABCDE"[("ABCDE".index(key) + shift) % 5] for key in rows["correct"]] for shift in range(1, 5))
    wrong = sum(sum(judge(completions=rows["rationale"], **rows | {"answer_letter": keys})) for keys in shifted)
    print(f"{right} right and {wrong} wrong of {len(rows['correct'])}")
    assert right >= 0.95 * 254
    assert wrong <= 0.02 * 254
