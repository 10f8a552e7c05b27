"""No reference moves on past the run's KL budget, whatever its policy and trainer."""

import pytest

from curri_plugins import CurriError, CurriWarning, HealthCallback, ReferenceUpdateCallback
from tests import rewarded, tiny

POLICIES = [
    {"name": "kl_adaptive", "threshold": 0, "every": 1, "batches": 1, "max_new_tokens": 4},
    {"name": "interval", "every": 1},
]


def moves_and_kls(folder):
    kls = {event["step"]: event["kl"] for event in tiny.events(folder, "kl_to_start")}
    return [event["step"] for event in tiny.events(folder, "reference_update")], kls


@pytest.mark.parametrize("policy", [*POLICIES, lambda context: True], ids=["kl_adaptive", "interval", "plugin"])
@pytest.mark.matrix
def test_by_default_it_stops_at_a_nat_a_token(tmp_path, policy):
    trainer = tiny.trainer(tmp_path, ReferenceUpdateCallback(policy), learning_rate=0.1, max_steps=8)
    with pytest.warns(CurriWarning, match="past max_kl=1, so the reference stays"):
        trainer.train()
    moves, kls = moves_and_kls(tmp_path)
    assert moves == [step for step in range(1, 9) if kls[step] <= 1]
    assert tiny.logged(trainer, "curri/kl_to_start") == [*kls.values()]


@pytest.mark.parametrize("policy", POLICIES, ids=["kl_adaptive", "interval"])
@pytest.mark.matrix
def test_the_health_checks_budget_is_the_references_unless_that_is_lifted(tmp_path, policy):
    for lifted, moves in (({}, []), ({"max_kl": None}, [1, 2, 3])):
        callbacks = ReferenceUpdateCallback(policy | lifted), HealthCallback(1, max_kl=1e-6)
        tiny.trainer(tmp_path, *callbacks, max_steps=3).train()
        assert moves_and_kls(tmp_path)[0] == moves


def test_far_from_the_budget_a_move_at_every_step_is_seldom_measured(tmp_path):
    tiny.trainer(tmp_path, ReferenceUpdateCallback(POLICIES[1]), learning_rate=1e-5, max_steps=30).train()
    moves, kls = moves_and_kls(tmp_path)
    assert (moves, [*kls]) == ([*range(1, 31)], [*range(1, 31, 3)])


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.matrix
def test_the_loss_of_grpo_and_rloo_sees_the_moved_reference_and_it_resumes(tmp_path, kind, lora):
    def run(resume):
        callback = ReferenceUpdateCallback(POLICIES[0] | {"every": 2})
        options = {"kind": kind, "peft": tiny.lora() if lora else None, "beta": 0.1, "max_steps": 6, "save_steps": 3}
        trainer = rewarded.build(tmp_path, tiny.likes_a, callback, learning_rate=5e-3, **options)
        trainer.train(resume)
        return tiny.logged(trainer, "kl"), tiny.weights(trainer.model)

    kls, weights = run(None)
    assert [abs(kl) < 1e-7 for kl in kls] == [True, False] * 3
    again = run(str(tmp_path / "checkpoint-3"))
    assert again[0] == kls
    assert tiny.same(again[1], weights)


def test_without_a_reference_in_the_loss_it_is_refused(tmp_path):
    with pytest.raises(CurriError, match="With beta=0 the loss has no reference"):
        rewarded.build(tmp_path, tiny.likes_a, ReferenceUpdateCallback())
