"""Each loss against a value derived by hand. With l = ln 2, h = (2l, l, 0) gives its pairs the odds 2, 4, 2."""

from math import log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curri_plugins import losses, testing

L = log(2)
H = torch.tensor([2 * L, L, 0])


def test_soft_pairs():
    # s = (ln 3, 0, 0) gives the labels 3/4, 3/4 and 1/2. The policy says 2/3, 4/5 and 2/3.
    pairs = [(3 / 4, 2 / 3), (3 / 4, 4 / 5), (1 / 2, 2 / 3)]
    expected = sum(-p * log(q) - (1 - p) * log(1 - q) for p, q in pairs) / 3
    assert losses.soft_pairs(H, torch.tensor([log(3), 0, 0])).item() == pytest.approx(expected)


def test_hard_pairs():
    # The last beats the two others, which are tied. The policy gives that the chances 1/5 and 1/3.
    assert losses.hard_pairs(H, torch.tensor([0.0, 0, 7])).item() == pytest.approx((log(5) + log(3)) / 2)
    assert losses.hard_pairs(H, torch.ones(3)).item() == 0


def test_regression():
    # s − h = (1, 2, 6), whose mean is 3: (4 + 1 + 9) / 3.
    assert losses.regression(torch.tensor([0.0, 1, -1]), torch.tensor([1.0, 3, 5])).item() == pytest.approx(14 / 3)


def test_infonca():
    # softmax(s) = (3, 1, 1) / 5 and softmax(h) = (4, 2, 1) / 7.
    expected = 3 / 5 * log(7 / 4) + 1 / 5 * log(7 / 2) + 1 / 5 * log(7)
    assert losses.infonca(H, torch.tensor([log(3), 0, 0])).item() == pytest.approx(expected)


def test_lipo():
    # s = (0, 0, ln 3): ψ = (5/12, 5/12, 2/3). By h the ranks are 1, 2, 3, so the last beats the others from below.
    gain = 2 ** (2 / 3) - 2 ** (5 / 12)
    expected = gain * ((1 / log(2) - 1 / log(4)) * log(5) + (1 / log(3) - 1 / log(4)) * log(3))
    assert losses.lipo(H, torch.tensor([0, 0, log(3)])).item() == pytest.approx(expected)


@pytest.mark.parametrize("loss", [losses.soft_pairs, losses.regression, losses.infonca])
@given(st.lists(st.floats(-3, 3), min_size=2, max_size=6), st.floats(-5, 5))
def test_the_optimum_is_at_the_rewards_whichever_responses_were_sampled(loss, rewards, shift):
    rewards = torch.tensor(rewards)
    implicit = (rewards + shift).requires_grad_()
    loss(implicit, rewards).backward()
    assert implicit.grad.abs().max() < 1e-5


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda h, r: (h - r) ** 2, "one of shape"),
        (lambda h, r: (h - r).var().item(), "torch tensor"),
        (lambda h, r: losses.hard_pairs(h, -r), "raises the better"),
        (lambda h, r: losses.hard_pairs(h.detach(), r), "raises the better"),
        (lambda h, r: -(h[0] - h[1]), "order of the responses"),
        (lambda h, r: -(h * (r - r.mean()) / r.std()).mean(), "not finite"),
        (lambda h, r: -(r.softmax(0) * h.softmax(0).log()).sum(), "not finite"),
    ],
)
def test_the_contract_check_catches_a_wrong_loss(loss, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_loss(loss)
