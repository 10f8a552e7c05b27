"""Each paper's own conditions. A KL target takes every arm about equally far, so none needs a search."""

import functools
from dataclasses import replace

from benchmarks.study import protocol, sentiment, solvable
from benchmarks.study.protocol import Arm, Settings, Task
from curri_plugins.plugins.protocols import SamplingContext, Source
from curri_plugins.sampling.samplers import BEYOND_POLICY, POLICY, MixP

_THREE_ROUNDS = {"max_steps": None, "num_train_epochs": 6, "resample_every": 2, "per_device_train_batch_size": 8}
_PAIRS_BATCH = 32
_FEW_PROMPTS = 340
"""Of the generated text online, where the judge takes most of the time. Most are held out."""


class WeakMixP(MixP):
    """A fifth as far from the policy."""

    sources = (POLICY, Source(1.1, -0.1), Source(0.9, 0.1))

    def __call__(self, context: SamplingContext) -> tuple[Source, ...]:
        return self.sources[1:] if BEYOND_POLICY in super().__call__(context) else (POLICY, POLICY)


def _curriculum(prompts: int, epochs: int, new_tokens: int, settings: Settings) -> dict[str, Arm]:
    """All arms take the same steps: `epochs` of the `top` pairs, of which a prompt has five unless some tie."""
    steps = round(epochs * 5 * prompts / _PAIRS_BATCH)
    pooled = settings | {"pairs": "top", "max_steps": steps, "per_device_train_batch_size": _PAIRS_BATCH}
    sampling = {"max_new_tokens": new_tokens}
    grid = pooled | {"curriculum": True, "pacing": "equal", "prompt_scorer": {"name": "perplexity_spread", **sampling}}
    # So rare a check is made only at the end of a stage.
    paper = grid | {"reference_policy": {"name": "kl_adaptive", "every": steps, "max_kl": None, **sampling}}
    arms = {
        "pooled": Arm(pooled, None),
        "best_worst": Arm(pooled | {"pairs": "best_worst"}, "pooled"),
        "grid": Arm(grid, "pooled"),
        "grid+kl": Arm(paper, "pooled"),
        "reversed+kl": Arm(paper | {"ordering": "reverse"}, "grid+kl"),
    }
    return _under(f"{epochs}_epoch{'s' * (epochs > 1)}", arms)


def _samplers(condition: str, mix_ratio: float, settings: Settings) -> dict[str, Arm]:
    shared = settings | _THREE_ROUNDS
    arms = {
        "on_policy": Arm(shared | {"sampler": protocol.of_two("on_policy")}, None),
        "mix_p": Arm(shared | {"sampler": protocol.of_two("mix_p", mix_ratio=mix_ratio)}, "on_policy"),
        "weak_mix_p": Arm(shared | {"sampler": {"name": f"{__name__}:WeakMixP", "mix_ratio": mix_ratio}}, "on_policy"),
    }
    return _under(condition, arms)


def _online(task: Task, beta: float, exact: Settings, noisy: Settings) -> Task:
    """`beta` is the metric's, so that each loss has the metric's own optimum."""
    replay = {"groups": True, "temperature": 1.0, "reward_scale": 1, "beta": beta}
    arms = _samplers("saturated", 1, exact | {"temperature": 0.7, "reward_scale": 4, "beta": 4 * beta})
    return _steered(task, "Mix-P", arms | _samplers("noisy_replay", 0.7, noisy | replay))


def _under(condition: str, arms: dict[str, Arm]) -> dict[str, Arm]:
    return {
        f"{condition}.{name}": Arm(arm.changes, arm.control and f"{condition}.{arm.control}")
        for name, arm in arms.items()
    }


def _steered(task: Task, method: str, arms: dict[str, Arm]) -> Task:
    title, search = task.title.partition(":")[0].partition(",")[0], task.search | {"beta": (0.01, 3), "length": (1,)}
    return replace(task, title=f"{title}: {method}, as in its paper", arms=arms, search=search, trials=1, baselines=())


def _solvable() -> dict[str, Task]:
    """The targets, and the β of hard labels, are about those that a search found for the baselines."""
    task, prompts, tokens = protocol.TASKS["exact"], solvable.TRAINING_PROMPTS, solvable.LENGTH
    once, thrice = (_curriculum(prompts, epochs, tokens, {"beta": 0.4, "target_kl": 0.6}) for epochs in (1, 3))
    exact = {"judge": solvable.exact_judge, "max_new_tokens": tokens, "target_kl": 1}
    noisy = exact | {"judge": solvable.noisy_judge, "target_kl": 0.5}
    online = _online(task, solvable.BETA, exact, noisy)
    both = {
        "curriculum": True,
        "selector": "grid",
        "prompt_scorer": {"name": "perplexity_spread", "max_new_tokens": tokens},
    }
    both |= {"reference_policy": {"name": "kl_adaptive", "max_new_tokens": tokens}}
    added = {
        name.replace("mix_p", "both_papers"): Arm(arm.changes | both, arm.control)
        for name, arm in online.arms.items()
        if name.endswith(".mix_p")
    }
    return {
        "curriculum_solvable": _steered(task, "the curriculum", once | thrice),
        "mix_p_solvable": replace(online, arms=online.arms | added),
    }


def _sentiment() -> dict[str, Task]:
    task = replace(protocol.TASKS["sentiment"], seeds=4)
    prepare = functools.partial(sentiment.prepare, prompts=_FEW_PROMPTS)
    stored = _curriculum(400, 1, sentiment.LENGTH, {"beta": 0.1, "target_kl": 0.4})
    config = task.config | {"test_size": 0.4}
    few = replace(task, prepare=prepare, config=config, metric=sentiment.ObjectiveAndCold)
    exact = {"judge": sentiment.judge, "max_new_tokens": sentiment.LENGTH, "target_kl": 0.4}
    return {
        "curriculum_sentiment": _steered(task, "the curriculum", stored),
        "mix_p_sentiment": _online(few, sentiment.BETA, exact, exact | {"judge": sentiment.noisy_judge}),
    }


TASKS = _solvable() | _sentiment()
