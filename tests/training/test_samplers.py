"""The samplers that pick or redraw, and fresh pairs at every step."""

import math

import pytest

from curri_plugins import CurriculumCallback, CurriError, CurriWarning, ReferenceUpdateCallback, Source
from curri_plugins.sampling.samplers import MixPStar
from tests import tiny
from tests.tiny import After, Watch
from tests.training.test_online import build, margin, online, sequences


def test_the_best_and_the_worst_of_the_scored_candidates_reach_the_model(tmp_path):
    heard = {}

    def judge(prompts, completions, completion_ids):
        rewards = [None if place % 5 == 0 else float(place * 7 % 5) for place in range(len(prompts))]
        for prompt, ids, reward in zip(prompts, completion_ids, rewards, strict=True):
            heard.setdefault(prompt, {})[reward] = tiny.tokenizer()(prompt).input_ids + ids
        return rewards

    trainer = build(tmp_path, online("best_worst", judge, candidates=5), prompts=4, per_device_train_batch_size=1)
    watch = Watch(trainer)
    trainer.train()
    assert sorted(rows for _, rows in watch.batches) == sorted([found[4], found[1]] for found in heard.values())


def test_mix_p_star_sees_the_true_margin_and_the_judge_sees_no_rejected_pair(tmp_path):
    margins, judged = {}, []

    class Spy(MixPStar):
        def redraw(self, candidates, context):
            answer = super().redraw(candidates, context)
            margins[context.row["prompt"]] = (candidates[0].implicit_reward - candidates[1].implicit_reward, answer)
            return answer

    def judge(prompts, completions):
        judged.extend(prompts)
        return tiny.likes_a(prompts, completions)

    build(tmp_path, online(Spy(1.0), judge), prompts=16, ref_model=tiny.model(seed=1), beta=0.4, max_steps=8).train()
    assert len(judged) == 32
    assert 2 < sum(answer is not None for _, answer in margins.values()) < 14
    for pair in tiny.round_pairs(tmp_path, 1):
        seen, redrawn = margins[pair["prompt"]]
        assert (pair["chosen"]["source"] == [1, 0]) == (not pair["mixed"]) == bool(redrawn)
        if not redrawn:
            assert abs(seen) == pytest.approx(abs(4 * margin(tiny.model(), tiny.model(seed=1), pair).item()), abs=1e-4)


@pytest.mark.slow
def test_each_step_trains_on_responses_of_the_weights_that_it_begins_with(tmp_path):
    rows = [{"prompt": prompt, "level": -row} for row, prompt in enumerate(tiny.prompts(9))]
    callbacks = (
        online(lambda context: [Source(1, 0), Source(0.5, 0.5)], top_k=1, resample_every="step"),
        CurriculumCallback(tiny.column("level"), smoothing=0),
        ReferenceUpdateCallback("interval", every=4),
    )
    sizes = {"gradient_accumulation_steps": 2, "num_train_epochs": 2}
    trainer = build(tmp_path, *callbacks, prompts=rows, ref_model=tiny.model(seed=1), **sizes)
    policies, watch = [tiny.model()], Watch(trainer)
    trainer.add_callback(
        After(lambda step: policies.append(tiny.model()) or policies[-1].load_state_dict(trainer.model.state_dict()))
    )
    trainer.train()

    def greedy(prompt, a, b, step):
        ids, reference = list(prompt), policies[4] if step >= 4 else tiny.model(seed=1)
        while len(ids) < len(prompt) + 6 and ids[-1] != tiny.EOS:
            logits = a * tiny.plain_logits(policies[step], ids) + b * tiny.plain_logits(reference, ids)
            ids.append(int(logits[-1].argmax()))
        return ids

    assert [len(step) for step in watch.steps] == [4, 4, 1] * 2
    assert [2 - row // 3 for row in watch.rows] == ([0] * 3 + [1] * 3 + [2] * 3) * 2
    stored = tiny.lines(tmp_path / "_curri" / "rounds" / "steps.jsonl")
    for step in range(6):
        pairs = [pair for pair in stored if pair["step"] == step + 1]
        expected = [greedy(pair["prompt_ids"], *source, step) for pair in pairs for source in ((1, 0), (0.5, 0.5))]
        assert sorted(ids for at, batch in watch.batches if at == step for ids in batch) == sorted(expected)
        assert sorted(ids for pair in pairs for ids in sequences(pair)) == sorted(expected)
    assert tiny.logged(trainer, "curri/mixed_share") == [1, 1, 1, 1, 0, 1]


def test_a_step_fills_unscored_places_and_tries_again_if_all_are(tmp_path):
    answers = [[None] * 4, [None, 1, 1, 0]]
    trainer = build(tmp_path, online(judge=lambda p, c: answers.pop(0), resample_every="step"), prompts=2)
    watch = Watch(trainer)
    with pytest.warns(CurriWarning, match="3 unscored"):
        trainer.train()
    assert len(watch.rows) == 2 > len(set(watch.rows))
    assert tiny.logged(trainer) == pytest.approx([math.log(2)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: build(f, online(resample_every="step"), CurriculumCallback("length", "score_gap")), "no pair to"),
        (lambda f: build(f, online(judge=lambda p, c: [None] * 4, resample_every="step")), "no pair of step 1"),
        (lambda f: build(f, online(lambda context: [(1, 0)] * 3)), "more if it has a method `pick`"),
        (lambda f: build(f, online("mix_r", labels="hard", weigh_loss=True), loss_type="ipo"), "weigh_loss=False"),
        (lambda f: online("best_worst", candidates=1), "greater than or equal to 2"),
        (lambda f: online("on_policy", anchor="initial"), "no option 'anchor'"),
    ],
)
def test_bad_input_fails_before_a_step(tmp_path, make, message):
    with pytest.raises(CurriError, match=message):
        make(tmp_path).train()
