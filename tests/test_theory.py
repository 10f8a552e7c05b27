import json
import math

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from curri_plugins import CurriError
from curri_plugins.cli.main import main
from curri_plugins.theory import SAMPLERS, run_bandit

REWARDS = [0, 1 / 3, 1]


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("unif", [5.940836e-02, 9.502774e-03, 1.589853e-03]),
        ("mix_r", [1.357005e-01, 3.387969e-03, 2.080626e-06]),
        ("mix_p", [5.940836e-02, 6.126666e-04, 6.808322e-08]),
    ],
)
def test_check_values(sampler, expected):
    assert run_bandit(REWARDS, sampler, beta=3, steps=3).max_delta == pytest.approx(expected, rel=1e-6)


def the_papers_step(theta, reference, rewards, sampler, beta):
    """Definitions 1 and 3 to 5: gradient descent on the loss under the pairs of samplers ① and ②."""
    theta = theta.clone().requires_grad_()
    implicit = beta * (theta.log_softmax(0) - reference.log_softmax(0))
    gaps, arms = implicit[:, None] - implicit, len(theta)
    losses = -(rewards[:, None] - rewards).sigmoid() * logsigmoid(gaps)

    def component(guide):
        pairs = guide.softmax(0)[:, None] * (-guide).softmax(0)
        return (guide[:, None] - guide).exp().sum() * (pairs + pairs.T)

    first, by_reward, by_policy = (component(guide) for guide in (0 * rewards, rewards, implicit.detach()))
    weights = {
        "unif": 2 * first,
        "uniform_part": first,
        "mix_r": first + by_reward,
        "mix_r_guided": by_reward,
        "mix_p": first + by_policy,
        "mix_p_guided": by_policy,
        "mix_p_star": first + by_policy * (math.cosh(1) / gaps.detach().cosh()).clamp(max=1),
    }[sampler]
    (weights * losses).sum().backward()
    return (theta - theta.grad / (beta**2 * arms)).detach()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_run_is_gradient_descent_on_the_papers_loss(sampler):
    rewards, reference = torch.tensor([[0, 0.4, 1.7, 0.9], [1, -1, 0, 0.5]], dtype=torch.float64)
    found, theta = run_bandit(rewards, sampler, beta=2, steps=3, reference=reference), reference

    def value(logits):
        return (logits.softmax(0) * (rewards - 2 * (logits.log_softmax(0) - reference.log_softmax(0)))).sum()

    for step in range(3):
        theta = the_papers_step(theta, reference, rewards, sampler, 2)
        assert found.implicit_rewards[step] == pytest.approx(2 * (theta - reference).numpy())
        assert found.value_gap[step] == pytest.approx(float(value(reference + rewards / 2) - value(theta)), abs=1e-12)


def test_the_upper_bounds_hold_on_random_bandits():
    rng, steps = np.random.default_rng(0), np.arange(1, 8)
    bounds = {"unif": 0.588**steps, "mix_r": 0.5 ** (2**steps - 1), "mix_p": 0.611 ** (2**steps - 1)}
    for _ in range(60):
        rewards = rng.beta(0.3, 0.3, (3, rng.integers(2, 30)))
        for sampler, bound in bounds.items():
            assert (run_bandit(rewards, sampler, beta=rng.uniform(0.05, 9), steps=7).max_delta <= bound + 1e-14).all()


def test_the_uniform_sampler_converges_only_linearly():
    # Near the optimum a step is linear, and the slowest rate is the second eigenvalue of its matrix.
    slopes = 4 / (2 + 2 * np.cosh(np.subtract.outer(REWARDS, REWARDS))) / 3
    rate = np.linalg.eigvalsh(np.eye(3) - np.diag(slopes.sum(1)) + slopes)[-2]
    found = run_bandit(REWARDS, "unif", steps=13).max_delta
    assert found[9:] / found[8:-1] == pytest.approx([rate] * 4, rel=1e-2)
    assert rate > 0.1


@pytest.mark.parametrize("sampler", ["mix_r", "mix_p_star"])
@pytest.mark.parametrize("noise", [1 / 600, 1e-5])
def test_the_noise_bound(sampler, noise):
    rewards = np.tile(np.linspace(0, 1, 6), (500, 1))  # Each context has noise of its own.
    found = run_bandit(rewards, sampler, steps=math.floor(math.log2(1 / noise)), noise=noise)
    errors = rewards - found.implicit_rewards[-1]
    worst = np.sqrt(((errors[:, :, None] - errors[:, None]) ** 2).mean(0)).max()
    assert noise < worst <= 14 * noise


def test_contexts_are_independent_bandits():
    rewards = [REWARDS, [0.9, 0.1, 0.2]]
    together, alone = run_bandit(rewards, steps=2), [run_bandit(row, steps=2) for row in rewards]
    assert together.max_delta == pytest.approx(np.maximum(*(run.max_delta for run in alone)))
    assert together.value_gap == pytest.approx(np.mean([run.value_gap for run in alone], axis=0))


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bandit", "--rewards", "-1,-0.5,0", "--beta", "3", "--steps", "5", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert list(printed) == ["unif", "mix_r", "mix_p", "mix_p_star"]
    assert printed["unif"] == pytest.approx(run_bandit([0, 0.5, 1], "unif", steps=5).max_delta)
    assert not any(tmp_path.iterdir())
    assert main(["bandit", "--contexts", "2"]) == 0
    assert (tmp_path / "bandit.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("rewards", [[1], [0, math.nan], [[0, 1], [2]], np.zeros(5000)])
def test_bad_rewards(rewards):
    with pytest.raises(CurriError, match=r"finite numbers|at most"):
        run_bandit(rewards)
