import math

import numpy as np
import pytest

from curri_plugins import CurriError, ReferenceContext, SamplingContext
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import resolve

CELLS = [(k, m) for k in (1, 2, 3) for m in (1, 2, 3)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sum_pd", "11 21 12 31 22 13 32 23 33"),
        ("sum_pc", "11 12 21 13 22 31 23 32 33"),
        ("pc_first", "11 12 13 21 22 23 31 32 33"),
        ("pd_first", "11 21 31 12 22 32 13 23 33"),
        ("reverse", "33 23 32 13 22 31 12 21 11"),
    ],
)
def test_orderings(name, expected):
    assert " ".join(f"{k}{m}" for k, m in calls.order(resolve("ordering", name), CELLS[::-1], 0)) == expected


def test_the_random_ordering_follows_the_seed():
    by_run, by_own = resolve("ordering", "random"), resolve("ordering", "random", seed=1)
    assert calls.order(by_run, CELLS, 1) == calls.order(by_own, CELLS, 2) != calls.order(by_run, CELLS, 2)


@pytest.mark.parametrize(("steps", "checked"), [(120, [50, 100]), (50, [50]), (20, [20])])
def test_kl_is_checked_every_so_many_steps_or_at_the_end_of_a_short_stage(steps, checked):
    policy = resolve("reference_policy", "kl_adaptive").instance
    contexts = [ReferenceContext(7 + n, 999, 2, n, steps, False, lambda **_: 0.051) for n in range(1, steps + 1)]
    assert [context.stage_step for context in contexts if policy(context)] == checked
    assert not policy(ReferenceContext(50, 999, 1, 50, 50, False, lambda **_: 0.05))


@pytest.mark.parametrize(
    ("options", "ratio"), [({}, 0.7), ({"reward_margin": 1}, 0.6068), ({"reward_margin": 4}, 0.9647)]
)
def test_mix_p_mixes_at_its_ratio(options, ratio):
    sampler, rng = resolve("pair_sampler", "mix_p", **options).instance, np.random.default_rng(0)
    drawn = [sampler(SamplingContext({}, 1, rng)) for _ in range(4000)]
    assert sampler.mix_ratio == pytest.approx(ratio, abs=1e-4)
    assert set(drawn) == {((1.5, -0.5), (0.5, 0.5)), ((1, 0), (1, 0))}
    assert drawn.count(((1.5, -0.5), (0.5, 0.5))) / 4000 == pytest.approx(ratio, abs=0.025)


@pytest.mark.parametrize(
    ("kind", "spec", "message"),
    [
        ("ordering", "sum_dp", "Did you mean 'sum_pd'"),
        ("ordering", {"of": "sum_pd"}, "needs a 'name'"),
        ("ordering", 3, "or a callable, but not"),
        ("pair_scorer", "column", "missing a required argument: 'column'"),
        ("reference_policy", {"name": "kl_adaptive", "treshold": 1}, "no option 'treshold'. Did you mean 'threshold'"),
        (
            "reference_policy",
            {"name": "kl_adaptive", "threshold": math.nan},
            "threshold=nan must be greater than or equal to 0",
        ),
        ("reference_policy", {"name": "interval", "every": 0}, "every=0 must be greater than or equal to 1"),
        ("reference_policy", {"name": "fixed", "every": 3}, "no option 'every'"),
        ("pair_sampler", {"name": "mix_p", "mix_ratio": 1.5}, "less than or equal to 1"),
        ("pair_sampler", {"name": "mix_p", "mix_ratio": 1, "reward_margin": 4}, "give only one"),
        ("prompt_scorer", {"name": "perplexity_spread", "samples": 1}, "greater than or equal to 2"),
    ],
)
def test_a_bad_plugin_argument_names_the_cause(kind, spec, message):
    with pytest.raises(CurriError, match=message):
        resolve(kind, spec)


def test_a_secret_option_is_not_described():
    plugin = resolve("ordering", "sum_pd")
    described = type(plugin)("judge", "j", None, {"api_key": "hush", "max_new_tokens": 3}, None).describe()
    assert described == {"name": "j", "max_new_tokens": 3}
