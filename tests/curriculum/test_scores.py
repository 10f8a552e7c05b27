import math
import sqlite3
import statistics

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import get_peft_model

from curri_plugins import CurriError, CurriWarning, score_prompts
from curri_plugins.models.generation.engine import Engine
from tests import tiny

QUICK = {"name": "perplexity_spread", "samples": 3, "max_new_tokens": 6}


def score(prompts, model=None, scorer=QUICK, tokenizer=None, **options):
    dataset = Dataset.from_dict({"prompt": prompts})
    scored = score_prompts(dataset, model or tiny.model(), scorer, tokenizer=tokenizer or tiny.tokenizer(), **options)
    return list(scored["prompt_complexity"])


@pytest.fixture
def sampled(monkeypatch):
    """Every response that the engine draws."""
    responses, stock = [], Engine.sample

    def sample(*args, **kwargs):
        responses.extend(drawn := stock(*args, **kwargs))
        return drawn

    monkeypatch.setattr(Engine, "sample", sample)
    return responses


def test_complexity_is_the_sample_deviation_of_perplexities(sampled):
    model = tiny.model()
    model.generation_config.update(do_sample=True, top_k=1)
    (found,) = score(["t1 a b"], model, "perplexity_spread")
    log_probs = [tiny.plain_log_probs(model, r.request.prompt, r.token_ids) for r in sampled]
    assert len({tuple(response.token_ids) for response in sampled}) == 10
    assert found == pytest.approx(statistics.stdev(math.exp(-values.mean()) for values in log_probs), rel=1e-4)


def test_an_external_model_scores_the_text_with_its_own_tokenizer(sampled, tmp_path):
    other, words = tiny.model("gpt2", seed=5), tiny.WORDS[:3] + tiny.WORDS[:2:-1]
    other.save_pretrained(tmp_path / "other")
    tiny.tokenizer(words).save_pretrained(tmp_path / "other")
    (found,) = score(["t1 a b"], scorer={**QUICK, "max_new_tokens": 60, "scoring_model": str(tmp_path / "other")})

    def translated(ids):
        return [words.index(tiny.WORDS[token]) for token in ids if token not in (0, 2)]

    log_probs = [tiny.plain_log_probs(other, translated(r.request.prompt), translated(r.token_ids)) for r in sampled]
    assert found == pytest.approx(statistics.stdev(math.exp(-values.mean()) for values in log_probs), rel=1e-4)


def test_a_score_does_not_depend_on_the_neighbours(tmp_path):
    prompts = tiny.prompts(9)
    together = score(prompts, cache_dir=tmp_path / "a")
    assert score(prompts[::-4], cache_dir=tmp_path / "b") == pytest.approx(together[::-4], rel=1e-4)


def test_the_cache_is_reused_and_only_what_changed_is_scored_again(sampled):
    def newly_sampled(*args, **kwargs):
        sampled.clear()
        return score(*args, **kwargs), len({response.request.prompt for response in sampled})

    chats = [[{"role": "user", "content": prompt}] for prompt in tiny.prompts(5)]
    first, _ = newly_sampled(chats + chats[:2])
    assert len(sampled) == 5 * 3
    assert newly_sampled(chats) == (first[:5], 0)
    assert newly_sampled(chats, get_peft_model(tiny.model(), tiny.lora())) == (first[:5], 0)
    assert newly_sampled([*chats[:4], [{"role": "user", "content": "h h"}]])[1] == 1

    changed = tiny.model()
    changed.model.norm.weight.data[7] += 1e-3
    assert newly_sampled(chats, changed)[1] == 5
    assert newly_sampled(chats, get_peft_model(tiny.model(), tiny.lora(init_lora_weights=False)))[1] == 5
    assert newly_sampled(chats, tokenizer=tiny.tokenizer(chat_template=f"system {tiny.TEMPLATE}"))[1] == 5
    assert newly_sampled(chats, scorer={**QUICK, "temperature": 0.5})[1] == 5
    assert newly_sampled(chats, seed=1)[1] == 5


class Interruptible:
    def __init__(self, fails_after=math.inf):
        self.fails_after, self.seen = fails_after, 0

    def cache_key(self):
        return "same"

    def __call__(self, rows, context):
        if self.seen >= self.fails_after:
            raise KeyboardInterrupt
        self.seen += len(rows)
        return [len(row["prompt"]) for row in rows]


def test_interrupted_scoring_goes_on_where_it_stopped(capsys):
    prompts, first, second = ["a " * n for n in range(1, 151)], Interruptible(fails_after=100), Interruptible()
    with pytest.raises(KeyboardInterrupt):
        score(prompts, scorer=first)
    assert score(prompts, scorer=second) == [len(prompt) for prompt in prompts]
    assert 0 < second.seen == 150 - first.seen
    assert "150/150 [00:00<00:00" in capsys.readouterr().err  # A bar, with the time left.


def test_a_plain_function_is_never_cached():
    assert score(["a"], scorer=lambda rows, context: [1] * len(rows)) == [1]
    assert score(["a"], scorer=lambda rows, context: [2] * len(rows)) == [2]


def test_the_context_gives_log_probabilities():
    model = tiny.model()
    found = score(["t1 a"], model, lambda rows, context: [sum(context.log_probs(rows, [" b c"])[0])])
    ids = tiny.tokenizer()("t1 a b c</s>").input_ids
    assert found == pytest.approx([tiny.plain_log_probs(model, ids[:2], ids[2:]).sum().item()], rel=1e-5)


def test_a_prompt_that_fills_the_context_is_reported():
    with pytest.warns(CurriWarning, match="3 sequences cut to fit the model's context of 128"):
        assert np.isfinite(score(["a " * 200, "b", ""], tiny.model("gpt2"))).all()


def test_a_model_that_ends_at_once_has_finite_complexity():
    model = tiny.model()
    model.lm_head.register_forward_hook(
        lambda _, args, logits: logits + 99 * (torch.arange(len(tiny.WORDS)) == tiny.EOS)
    )
    with pytest.warns(CurriWarning, match="3 empty responses; 1 prompts whose samples were all the same"):
        assert score(["a"], model) == [0]


def test_a_damaged_or_newer_cache_is_named(tmp_path):
    (tmp_path / "scores.sqlite").write_text("not a database" * 20)
    with pytest.raises(CurriError, match=r"scores\.sqlite cannot be used"):
        score(["a"], cache_dir=tmp_path)
    (tmp_path / "scores.sqlite").unlink()
    sqlite3.connect(tmp_path / "scores.sqlite").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(CurriError, match="format version 99"):
        score(["a"], cache_dir=tmp_path)
