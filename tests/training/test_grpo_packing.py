"""With `PackingCallback`, GRPO and RLOO make the stock trainer's update from fewer tokens."""

import functools
import re

import pytest
import torch
import trl
from datasets import Dataset

from curri_plugins import CurriculumCallback, CurriError, CurriWarning, PackingCallback
from curri_plugins.models.attention import route
from tests import tiny, vllm_stand_in
from tests.rewarded import Judge, build

# With plain SGD the change of the weights is the sum of the gradients. Adam would magnify their rounding.
PLAIN = {"optim": "sgd", "learning_rate": 0.3, "max_steps": 3, "max_completion_length": 6, "max_grad_norm": 0.0}
ACCUMULATING = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
# These are means over the rows that were run, and over batches whose rows are dealt anew.
BATCH_METRICS = ("entropy", "clip_ratio", "cispo_clip_ratio", "vespo", "kl", "sampling/")
TIMES = ("step_time", "eval_runtime", "eval_samples_per_second", "eval_steps_per_second")


class Run:
    """A finished run, and the tokens that went through the policy's layers with gradients on."""

    def __init__(self, folder, *callbacks, judge=None, resume=None, policy=None, **options):
        settings = PLAIN | options
        self.judge = judge or Judge()
        self.trainer = build(folder, self.judge, *callbacks, policy=policy and policy(), **settings)
        self.start = tiny.weights(self.trainer.model)
        self.tokens = 0
        self.trainer.model.get_input_embeddings().register_forward_pre_hook(self._count)
        self.trainer.train(resume)
        self.weights = tiny.weights(self.trainer.model)

    def _count(self, module, args):
        self.tokens += args[0].numel() * torch.is_grad_enabled()

    @property
    def logs(self):
        logs = (log for log in self.trainer.state.log_history if "train_loss" not in log)
        return [{name: log[name] for name in log if not name.startswith(BATCH_METRICS + TIMES)} for log in logs]


def compare(folder, judge=Judge, **options):
    """Train both ways. TRL samples in both, so they get the same completions."""
    config = getattr(trl, f"{options.get('kind', 'GRPO')}Config")
    if missing := options.keys() - {*config.__dataclass_fields__, "kind", "peft", "policy", "given", "trainer"}:
        pytest.skip(f"this release of TRL has no {missing}")
    stock = Run(folder / "stock", judge=judge(), **options)
    packed = Run(folder / "packed", PackingCallback(generate=False), judge=judge(), **options)
    assert not tiny.same(stock.weights, stock.start)
    torch.testing.assert_close(packed.weights, stock.weights, atol=2e-6, rtol=0)
    for ours, theirs in zip(packed.logs, stock.logs, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-5, nan_ok=True)
    return packed.tokens / stock.tokens


def has_loss(name):
    return name in trl.GRPOConfig.__dataclass_fields__["loss_type"].metadata["help"]


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"])
@pytest.mark.matrix
def test_every_loss_makes_the_stock_update_and_skips_the_ties(tmp_path, loss_type):
    """Two thirds of the groups tie. With two iterations, the second is off policy."""
    if not has_loss(loss_type):
        pytest.skip("this release of TRL lacks the loss")
    level = {"importance_sampling_level": "sequence"} if loss_type == "luspo" else {}
    assert compare(tmp_path, loss_type=loss_type, num_iterations=2, max_steps=4, **ACCUMULATING | level) < 0.4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale_rewards": "batch"},
        {"scale_rewards": "none"},
        {"steps_per_generation": 2, "max_steps": 4},
        {"steps_per_generation": 1, "gradient_accumulation_steps": 3},
        {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "num_iterations": 2, "max_steps": 5},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4},
        {"peft": tiny.lora(init_lora_weights=False)},
        {"importance_sampling_level": "sequence", "num_iterations": 2},
        {"mask_truncated_completions": True, "max_completion_length": 40},
        {"temperature": 0.7, "pad_to_multiple_of": 8},
        {"gradient_checkpointing": False},
        {"kind": "RLOO"},
        {"kind": "RLOO", "mask_truncated_completions": True, "max_completion_length": 40},
        {"kind": "RLOO", "num_iterations": 2, "normalize_advantages": False, **ACCUMULATING},
    ],
    ids=str,
)
@pytest.mark.matrix
def test_other_settings_make_the_stock_update_and_skip_the_ties(tmp_path, options):
    if options.get("kind") == "RLOO":
        options |= {"beta": 0.0}
    assert compare(tmp_path, **options) < 0.5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"beta": 0.1, "num_iterations": 2, **ACCUMULATING}, "beta=0.1"),
        ({"beta": 0.1, "peft": tiny.lora(init_lora_weights=False)}, "beta=0.1"),
        ({"beta": 0.1, "kind": "RLOO"}, "beta=0.1"),
        ({"top_entropy_quantile": 0.5, **ACCUMULATING}, "top_entropy_quantile"),
        ({"entropy_coef": 0.1, **ACCUMULATING}, "the entropy bonus"),
    ],
    ids=str,
)
@pytest.mark.matrix
def test_ties_that_have_a_gradient_are_packed(tmp_path, capsys, options, reason):
    assert 0.4 < compare(tmp_path, **options) < 0.95
    assert f"does not skip tied groups, because of {reason}" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "mixtral", "lfm2"])
@pytest.mark.matrix
def test_other_architectures_make_the_stock_update(tmp_path, family):
    if family not in tiny.FAMILIES:
        pytest.skip("this release of transformers lacks it")
    changes = {"output_router_logits": False} if family == "mixtral" else {}  # `generate` cannot take them.
    assert compare(tmp_path, policy=functools.partial(tiny.model, family, **changes), max_steps=2) < 1


def test_a_model_with_absolute_positions_is_not_packed_and_still_skips_the_ties(tmp_path):
    """TRL's left padding shifts its positions."""
    policy = functools.partial(tiny.model, "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    with pytest.warns(CurriWarning, match="gave other values on the first batch"):
        assert compare(tmp_path, policy=policy) < 0.7


def test_under_longrope_each_row_keeps_the_frequencies_of_its_stock_batch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 32, "rope_theta": 10_000.0}

    def policy():
        model = tiny.model(rope_parameters=rope)
        model.lm_head.bias = torch.nn.Parameter(2.0 * (torch.arange(len(tiny.WORDS)) == tiny.EOS), False)
        return model

    compare(tmp_path, policy=policy, max_completion_length=40, max_steps=2, **ACCUMULATING)


def test_packing_is_verified_though_every_completion_is_masked(tmp_path, monkeypatch):
    def outputs_agree(found, expected, *args):
        sizes.append(expected.numel())
        return stock(found, expected, *args)

    sizes, stock = [], route.outputs_agree
    monkeypatch.setattr(route, "outputs_agree", outputs_agree)
    settings = {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [tiny.PAD, tiny.EOS]}}
    Run(tmp_path, PackingCallback(generate=False), max_steps=1, **settings)
    assert min(sizes) > 0


def test_the_entropy_is_that_of_the_rows_that_were_run(tmp_path):
    def reward(completion_ids, **_):
        return [float(place % 2 and place < 4) for place in range(len(completion_ids))]

    settings = {"max_steps": 1, "max_completion_length": 1, "shuffle_dataset": False}
    packed = Run(tmp_path, PackingCallback(), judge=reward, **settings)
    logits = tiny.plain_logits(tiny.model(), tiny.tokenizer()(tiny.prompts(1)[0])["input_ids"])[-1]
    expected = torch.distributions.Categorical(logits=logits).entropy().item()
    assert tiny.logged(packed.trainer, "entropy") == [pytest.approx(expected, rel=1e-4)]


def test_a_step_with_only_ties_still_steps_the_optimizer(tmp_path):
    """Adam's momentum and weight decay move the weights in such a step."""

    def judge():
        def reward(completion_ids, trainer_state, **_):
            return [float(sum(ids) % 3) if trainer_state.global_step == 1 else 0.5 for ids in completion_ids]

        return reward

    adam = {"optim": "adamw_torch", "adam_epsilon": 0.1, "weight_decay": 0.1, "learning_rate": 0.01}
    stock = Run(tmp_path / "stock", judge=judge(), **adam)
    packed = Run(tmp_path, PackingCallback(generate=False), judge=judge(), **adam)
    torch.testing.assert_close(packed.weights, stock.weights, atol=1e-6, rtol=0)
    assert tiny.logged(packed.trainer, "grad_norm")[::2] == [0, 0]
    assert packed.tokens < 0.4 * stock.tokens
    assert 0 not in tiny.logged(packed.trainer, "entropy")


def test_ties_are_found_by_their_rewards_where_rounding_gives_them_an_advantage(tmp_path):
    def reward(completions, **_):
        return [1000.1] * len(completions)

    settings = {"num_generations": 7, "per_device_train_batch_size": 7, "max_steps": 1}
    stock = Run(tmp_path / "stock", judge=reward, **settings)
    assert not tiny.same(stock.weights, stock.start)
    packed = Run(tmp_path, PackingCallback(), judge=reward, **settings)
    assert tiny.same(packed.weights, packed.start)


def test_a_group_with_a_missing_reward_makes_the_stock_update(tmp_path):
    def judge():
        def reward(completion_ids, number, **_):
            rewards = [float(sum(ids) % 3) if row % 2 else 1.0 for row, ids in zip(number, completion_ids, strict=True)]
            return [None if place % 4 == 0 else value for place, value in enumerate(rewards)]

        return reward

    compare(tmp_path, judge)


def test_evaluation_is_the_stock_one(tmp_path):
    held_out = Dataset.from_dict({"prompt": tiny.prompts(3), "number": [0, 1, 2], "topic": ["x"] * 3})
    evaluation = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    compare(tmp_path, given={"eval_dataset": held_out}, beta=0.1, max_steps=2, **evaluation)


def test_a_subclass_with_its_own_loss_is_packed_and_gets_every_row(tmp_path, capsys):
    class OwnLoss(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs | {"advantages": inputs["advantages"] + 0.5})

    assert 0.4 < compare(tmp_path, trainer=OwnLoss, **ACCUMULATING) < 0.95
    assert "because of the _compute_loss of OwnLoss" in capsys.readouterr().out


def test_with_vllm_the_update_is_the_stock_one(tmp_path, vllm):
    def policy():
        return vllm_stand_in.named(tiny.model())

    assert compare(tmp_path, policy=policy, use_vllm=True, vllm_mode="colocate") < 0.7
    assert vllm[0].drawn == vllm[1].drawn


@pytest.mark.parametrize("mode", ["sequence_mask", "token_truncate"])
def test_skipped_rows_do_not_hide_a_mismatch_with_vllm(tmp_path, vllm, monkeypatch, mode):
    def respond(engine, *args, **kwargs):
        tokens, log_probs = stock(engine, *args, **kwargs)
        return tokens, [value - 1.5 for value in log_probs]

    stock = vllm_stand_in.Engine.respond
    monkeypatch.setattr(vllm_stand_in.Engine, "respond", respond)
    settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_mode": mode}
    settings |= {"policy": lambda: vllm_stand_in.named(tiny.model()), "max_completion_length": 1, "max_steps": 1}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 3, "shuffle_dataset": False}
    theirs, ours = (Run(tmp_path, *callbacks, **settings).trainer for callbacks in ([], [PackingCallback()]))
    names = [name for name in theirs.state.log_history[0] if re.match("sampling/(.*mean|frac)", name)]
    assert len(names) == 4
    for name in names:
        assert tiny.logged(ours, name) == pytest.approx(tiny.logged(theirs, name), abs=1e-4), name


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_tokens_from_an_environment_are_read_and_not_trained_on(tmp_path):
    def rollout(prompts, trainer):
        completions = [[7 + place % 4, 6, 9, 8 + place % 3, 1][: 4 + place % 2] for place in range(len(prompts))]
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": completions,
            "logprobs": [[0.0] * len(ids) for ids in completions],
            "env_mask": [[1, 0, 0, 1, 1][: len(ids)] for ids in completions],
        }

    assert compare(tmp_path, given={"rollout_func": rollout}, loss_type="bnpo", **ACCUMULATING) < 0.5


def test_skipping_can_be_turned_off(tmp_path):
    stock = Run(tmp_path / "stock")
    packed = Run(tmp_path, PackingCallback(skip_ties=False, generate=False))
    assert 0.5 < packed.tokens / stock.tokens < 0.95
    assert tiny.logged(packed.trainer, "entropy") == pytest.approx(tiny.logged(stock.trainer, "entropy"), rel=1e-5)


def test_in_dpo_the_options_for_grpo_are_refused(tmp_path):
    with pytest.raises(CurriError, match="skip_ties=False has an effect only in GRPO and RLOO"):
        tiny.trainer(tmp_path, PackingCallback(skip_ties=False)).train()


def test_the_run_says_what_share_of_the_tokens_it_saved(tmp_path, capsys):
    settings = {"gradient_checkpointing": False, **ACCUMULATING}
    stock = Run(tmp_path / "stock", **settings)
    packed = Run(tmp_path, PackingCallback(generate=False), **settings)
    saved = 1 - packed.tokens / stock.tokens
    assert tiny.plan(tmp_path)["settings"]["saved_token_share"] == pytest.approx(saved, abs=1e-4)
    assert f"saved {saved:.0%} of the tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "num_iterations": 2},
        {"kind": "RLOO", "steps_per_generation": 2, "peft": tiny.lora()},
        {"peft": tiny.lora(lora_dropout=0.05, init_lora_weights=False), **ACCUMULATING},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_curriculum", [False, True])
@pytest.mark.filterwarnings("ignore::curri_plugins.CurriWarning")
@pytest.mark.matrix
def test_it_resumes_exactly(tmp_path, options, has_curriculum):
    def run(resume):
        callbacks = [PackingCallback(), *[CurriculumCallback()] * has_curriculum]
        return Run(tmp_path, *callbacks, resume=resume, max_steps=5, save_steps=1, **options)

    unbroken = run(None)
    share = tiny.plan(tmp_path)["settings"]["saved_token_share"]
    resumed = run(str(tmp_path / "checkpoint-1"))
    assert tiny.same(resumed.weights, unbroken.weights)
    assert tiny.plan(tmp_path)["settings"]["saved_token_share"] == share
