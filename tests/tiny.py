"""Tiny models, data and trainers, built on the spot, and ways to watch what reaches the model."""

import copy
import json
import os
import random
import statistics
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from packaging.version import Version
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

DEVICE = os.environ.get("CURRI_TEST_DEVICE", "cpu")
IS_TRL_1_0 = Version(trl.__version__).release[:2] == (1, 0)
LETTERS = list("abcdefgh")
TAGS = [f"t{number}" for number in range(48)]
WORDS = ["<pad>", "</s>", "<unk>", "user", "assistant", "system", "tool", *LETTERS, *TAGS]
PAD, EOS, FIRST_TAG = 0, 1, WORDS.index("t0")
TEMPLATE = (
    "{% for tool in tools or [] %}tool {% endfor %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }} "
    "{% if m.tool_calls is defined %}tool {% endif %}</s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
NO_SYSTEM_TEMPLATE = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + TEMPLATE

_SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SIZE, "intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 128}
_GEMMA = {**_LLAMA, "head_dim": 8, "sliding_window": 4, "query_pre_attn_scalar": 8}
_GEMMA_4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 4, "num_hidden_layers": 4}
_GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_GEMMA_4 |= {"vocab_size_per_layer_input": len(WORDS), "hidden_size_per_layer_input": 4}
_QWEN_3_5 = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_QWEN_3_5 |= {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
_QWEN_3_5 |= {f"linear_num_{side}_heads": 2 for side in ("key", "value")}
FAMILIES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 8},
    "gpt2": {**_SIZE, "max_position_embeddings": 128},
    "mistral": {**_LLAMA, "sliding_window": 4},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {**_LLAMA, "num_local_experts": 4, "router_aux_loss_coef": 0.5, "output_router_logits": True},
    "gpt_oss": {**_LLAMA, "head_dim": 8, "sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": {**_LLAMA, **_GEMMA_4},
    "bloom": _SIZE,
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {**_LLAMA, **_QWEN_3_5},
}
FAMILIES = {name: settings for name, settings in FAMILIES.items() if name in transformers.CONFIG_MAPPING}
CANNOT_BE_ROUTED = ("bloom", "lfm2", "qwen3_5_text")
"""When they sample. Only the first cannot be packed."""


def tokenizer(words=WORDS, **special):
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": TEMPLATE} | special
    return PreTrainedTokenizerFast(tokenizer_object=core, **special)


def model(family="llama", seed=0, auto=AutoModelForCausalLM, **changes):
    """Its weights are large enough for its predictions to depend strongly on the context."""
    settings = {"vocab_size": len(WORDS), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    settings |= {"initializer_range": 0.15} | FAMILIES[family] | changes
    implementation = settings.pop("attn_implementation", None)
    transformers.set_seed(seed)
    return auto.from_config(AutoConfig.for_model(family, **settings), attn_implementation=implementation).to(DEVICE)


def lora(**changes):
    return LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | changes)


def prompts(count):
    """Prompt n begins with the word tn, so that a row can be told from its tokens."""
    rng = random.Random(0)
    return [" ".join([TAGS[number], *rng.choices(LETTERS, k=rng.randint(1, 6))]) for number in range(count)]


def pairs(count, **columns):
    rng = random.Random(1)
    responses = {
        side: [f" {first} " + " ".join(rng.choices(LETTERS, k=rng.randint(1, 7))) for _ in range(count)]
        for side, first in (("chosen", "a"), ("rejected", "b"))
    }
    scores = {"score_chosen": [1.0 + number % 3 for number in range(count)], "score_rejected": [0.0] * count}
    return Dataset.from_dict({"prompt": prompts(count), **responses, **scores, **columns})


def easy_pairs(count, hard=0):
    """Any model prefers the chosen responses, which are far shorter, except in the first `hard` pairs."""
    rng = random.Random(3)
    rows = []
    for number, prompt in enumerate(prompts(count)):
        short, long = (f" {' '.join(rng.choices(LETTERS, k=size))} " for size in (1, 5))
        chosen, rejected = (long, short) if number < hard else (short, long)
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return Dataset.from_list(rows)


def rankings(count):
    """Prompt n has 3 + n % 3 responses, in no order. Each ends in a space, so that an end token can follow."""
    rng = random.Random(2)
    return [
        {
            "prompt": prompt,
            "responses": [
                f" {first} {' '.join(rng.choices(LETTERS, k=rng.randint(1, 4)))} " for first in LETTERS[:size]
            ],
            "scores": [score / 2 for score in rng.sample(range(9), size)],
        }
        for number, prompt in enumerate(prompts(count))
        for size in [3 + number % 3]
    ]


def automatic_scale(groups):
    return statistics.fmean(statistics.variance(scores) for scores in groups if len(set(scores)) > 1) ** -0.5


def column(name):
    return {"name": "column", "column": name}


def likes_a(prompts, completions, **columns):
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [text.split().count("a") + len(text) / 10 for text in texts]


def config(folder, kind=DPOConfig, **changes):
    """Float32 and short rows let tests compare exactly and quickly. `tests/cli/test_defaults.py` has neither."""
    settings = {
        "per_device_train_batch_size": 2,
        "num_train_epochs": 1,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": DEVICE == "cpu",
        "report_to": [],
        "disable_tqdm": True,
    }
    if kind is DPOConfig:
        settings |= {"max_length": 64, "pad_to_multiple_of": None}
    return kind(str(folder), **settings | changes)


def trainer(folder, *callbacks, data=None, policy=None, peft=None, ref_model=None, kind=DPOTrainer, given=None, **args):
    """`given` is for the trainer, `args` for its configuration."""
    policy = model() if policy is None else policy
    if ref_model is None and peft is None and not hasattr(policy, "peft_config"):
        ref_model = copy.deepcopy(policy)
    made = kind(
        policy,
        ref_model=ref_model,
        args=config(folder, **args),
        train_dataset=pairs(12) if data is None else data,
        peft_config=peft,
        callbacks=list(callbacks),
        **{"processing_class": tokenizer()} | (given or {}),
    )
    made.remove_callback(PrinterCallback)
    return made


class Watch:
    """The batches that reach the policy with gradients on, by optimizer step."""

    def __init__(self, trainer, paired=True):
        self.trainer, self.paired, self.batches = trainer, paired, []
        trainer.model.register_forward_pre_hook(self._see, with_kwargs=True)

    def _see(self, module, args, kwargs):
        if torch.is_grad_enabled() and module.training:
            rows = [
                ids[mask.bool()].tolist()
                for ids, mask in zip(kwargs["input_ids"], kwargs["attention_mask"], strict=True)
            ]
            self.batches.append((self.trainer.state.global_step, rows))

    @property
    def steps(self):
        """For each step, the numbers of its rows."""
        steps = {}
        for step, rows in self.batches:
            firsts = rows[: len(rows) // 2] if self.paired else rows
            steps.setdefault(step, []).extend(next(t for t in ids if t >= FIRST_TAG) - FIRST_TAG for ids in firsts)
        return list(steps.values())

    @property
    def rows(self):
        return [row for step in self.steps for row in step]


class After(TrainerCallback):
    """Calls `action(step)` at the end of each step. Put it last to see what our callbacks have done."""

    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        self.action(state.global_step)


def logged(trainer, name="loss"):
    return [log[name] for log in trainer.state.log_history if name in log and "train_loss" not in log]


def metrics(folder, name):
    return [log[name] for log in lines(Path(folder, "_curri", "metrics.jsonl")) if name in log]


def events(folder, kind):
    return [event for event in lines(Path(folder, "_curri", "events.jsonl")) if event["event"] == kind]


def plan(folder):
    return json.loads(Path(folder, "_curri", "plan.json").read_text())


def round_pairs(folder, number):
    return lines(Path(folder, "_curri", "rounds", f"round-{number:04d}.jsonl"))


def lines(path):
    records = map(json.loads, path.read_text().splitlines())
    return [{name: value for name, value in record.items() if name != "version"} for record in records]


def weights(module):
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in module.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@torch.no_grad()
def plain_logits(module, ids):
    was_training = module.training
    logits = module.eval()(input_ids=torch.tensor([list(ids)], device=module.device)).logits[0].cpu()
    module.train(was_training)
    return logits


def plain_log_probs(module, prompt, response):
    log_probs = plain_logits(module, [*prompt, *response])[len(prompt) - 1 : -1].log_softmax(-1)
    return log_probs[range(len(response)), list(response)]


def dictate(module, tokens, after):
    """Make `module` write `tokens`: each follows from the one before, and the first from the token `after`."""
    following = torch.full((module.config.vocab_size,), EOS)
    following[[after, *tokens[:-1]]] = torch.tensor(tokens)
    inputs = []
    module.get_input_embeddings().register_forward_pre_hook(lambda _, args: inputs.append(args[0]))

    def steer(_, args, kwargs, output):
        if getattr(output, "logits", None) is not None:
            kept = kwargs.get("logits_to_keep", 0)
            latest = inputs[-1][:, -output.logits.shape[1] :] if isinstance(kept, int) else inputs[-1][:, kept]
            output.logits = output.logits + 100 * torch.nn.functional.one_hot(
                following.to(latest)[latest], len(following)
            )

    module.register_forward_hook(steer, with_kwargs=True)
    return module
