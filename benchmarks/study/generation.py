"""Task 2: a pretrained model learns to please a judge, and is measured on prompts that it has not seen."""

import functools
import itertools
import random
from statistics import fmean
from typing import Any

import torch

from benchmarks.study import pretrained
from benchmarks.study.problem import Metrics, Problem
from benchmarks.study.settings import Generation
from curri_plugins import CurriError, online_dataset

# With any subject, each opening is four tokens for GPT-2. So `max_length` takes the end token that TRL appends off
# every stored response that was cut, and stored and online pairs look alike.
_OPENINGS = (
    "I found the {}|Honestly, this {}|Critics say the {}|What a {}.|The new {} was|Overall the {} is|"
    "After that {} we|This {} made me|Our last {} had|We thought the {}|Your {} seems to|Sadly, the {}"
)
_SUBJECTS = (
    "film book meal hotel album concert play game show service phone trip course lecture museum novel restaurant "
    "sequel festival laptop tour movie song camera flight dinner class series car room party story store speech "
    "season app"
)


def split_prompts(settings: Generation) -> dict[str, list[Any]]:
    """The same for every seed. Of our own prompts, each split has its own subjects."""
    if settings.data is None:
        subjects, openings = _SUBJECTS.split(), _OPENINGS.split("|")
        pools = [[*itertools.starmap(str.format, itertools.product(openings, subjects[n::3]))] for n in range(3)]
    else:
        prompts = list(online_dataset(settings.data)["prompt"])
        random.Random(0).shuffle(prompts)
        held_out = settings.held_out_prompts
        pools = [prompts[2 * held_out :], prompts[:held_out], prompts[held_out : 2 * held_out]]
    if len(pools[0]) < settings.prompts or len(pools[2]) < settings.held_out_prompts:
        raise CurriError("There are too few prompts. Lower prompts or held_out_prompts, or give more in --prompts.")
    held_out = [random.Random(0).sample(pool, settings.held_out_prompts) for pool in pools[1:]]
    return dict(zip(("train", "validation", "test"), [pools[0], *held_out], strict=True))


def distinct_bigrams(texts: list[str]) -> float:
    """The share of all the texts' word pairs that differ."""
    bigrams = [bigram for text in texts for bigram in itertools.pairwise(text.lower().split())]
    return len(set(bigrams)) / max(len(bigrams), 1)


def build(settings: Generation, seed: int) -> Problem:
    start, tokenizer = pretrained.load(settings.model, settings.dtype)
    originals = split_prompts(settings)
    originals["train"] = random.Random(seed).sample(originals["train"], settings.prompts)
    prompts = {
        split: [pretrained.as_prompt(prompt, tokenizer, settings.prompt_tokens) for prompt in some]
        for split, some in originals.items()
    }
    both = zip(itertools.chain(*prompts.values()), itertools.chain(*originals.values()), strict=True)
    judge = pretrained.Classifier(settings.judge, settings, dict(both))

    def answer(model: Any, split: str, samples: int, temperature: float) -> tuple[list[str], list[Any], list[float]]:
        """Every model gets the same random numbers."""
        asked = [prompt for prompt in prompts[split] for _ in range(samples)]
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            found = pretrained.sample(model, tokenizer, asked, settings, temperature, None if model is start else start)
        return asked, found, judge(asked, [response.text for response in found])

    def fluency(asked: list[str], responses: list[pretrained.Response]) -> Metrics:
        texts = [response.text for response in responses]
        perplexity = pretrained.perplexity(settings.fluency_model, asked, texts, settings)
        return {"perplexity": perplexity, "diversity": distinct_bigrams(texts), "example": asked[0] + texts[0]}

    @functools.cache
    def at_start(split: str) -> tuple[list[float], Metrics]:
        asked, responses, rewards = answer(start, split, settings.samples, 1.0)
        return rewards, {"reward": fmean(rewards)} | fluency(asked, responses)

    def measure(model: Any, split: str, in_full: bool) -> Metrics:
        asked, responses, rewards = answer(model, split, settings.samples, 1.0)
        reward, kl = fmean(rewards), fmean(response.kl for response in responses)
        metrics = {"reward": reward, "kl": kl, "objective": reward - settings.beta * kl}
        if in_full:
            rivals, before = at_start(split)
            wins = [(ours > theirs) + (ours == theirs) / 2 for ours, theirs in zip(rewards, rivals, strict=True)]
            metrics |= {"win_rate": fmean(wins)} | fluency(asked, responses)
            metrics |= {f"start_{name}": value for name, value in before.items()}
        return metrics

    @functools.cache
    def rankings() -> list[dict[str, Any]]:
        count = 2 * settings.rounds
        asked, responses, scores = answer(start, "train", count, settings.temperature)
        texts = [response.text for response in responses]
        return [
            {"prompt": asked[first], "responses": texts[first : first + count], "scores": scores[first : first + count]}
            for first in range(0, len(asked), count)
        ]

    return Problem(
        start=start,
        tokenizer=tokenizer,
        steps=settings.rounds * settings.epochs * settings.prompts // settings.batch_size,
        max_length=max(map(len, tokenizer(prompts["train"]).input_ids)) + settings.response_tokens,
        rankings=rankings,
        measure=measure,
        complexity_tokens=min(settings.response_tokens, 128),
        snapshots=settings.snapshots,
        prompts=prompts["train"],
        judge=judge,
    )
