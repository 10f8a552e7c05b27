"""A language model so small that every response can be listed, and so its gap to the optimal policy is exact.

A prompt is three letters. A response is up to three. The optimum of reward − β · KL is the initial model reweighted by
exp(reward / β).
"""

import functools
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.study.parts import COLD, WithParts
from curri_plugins.base import files
from curri_plugins.base.seeds import stream

TOKENS, END = ".abcdefghi", 0
LENGTH = 3
"""Of a prompt, and at most of a response."""
BETA = 0.1
REWARD_SPREAD = 0.4
"""The standard deviation of the reward, over all responses."""
TRAINING_PROMPTS, HELD_OUT_PROMPTS = 192, 128
RESPONSES, TEMPERATURE = 6, 0.7
"""Of the stored responses to a prompt."""

_SIZE = len(TOKENS)
_IMITATION_STEPS = 200
_PROMPTS = torch.tensor(list(itertools.product(range(1, _SIZE), repeat=LENGTH)))
_GRID = torch.tensor(list(itertools.product(range(_SIZE), repeat=LENGTH)))
_IS_PADDING = (_GRID == END).cumsum(1).roll(1, 1).bool() & (torch.arange(LENGTH) > 0)
_IS_RESPONSE = ~(_IS_PADDING & (_GRID != END)).any(1)
ALL_RESPONSES = _GRID[_IS_RESPONSE]
"""Each filled up with end tokens."""


@dataclass(frozen=True)
class Table:
    """Scores a response's token by its place, by the prompt's letter at that place, and by the token before it."""

    by_place: Tensor
    by_prompt: Tensor
    by_previous: Tensor

    @classmethod
    def draw(cls, seed: int) -> Self:
        normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        return cls(normal(LENGTH, _SIZE), normal(LENGTH, _SIZE, _SIZE), normal(_SIZE, _SIZE))

    def __call__(self, prompt: Tensor, previous: Tensor, place: int) -> Tensor:
        """(..., letters) and (...) to (..., tokens), of variance 1."""
        return (self.by_place[place] + self.by_prompt[place, prompt[..., place]] + self.by_previous[previous]) / 3**0.5


_LANGUAGE, _TASTE = Table.draw(0), Table.draw(1)


def reward(prompts: Tensor, responses: Tensor) -> Tensor:
    """(..., letters) and (..., tokens) to (...)."""
    total, previous = torch.zeros(()), prompts[..., -1]
    for place, token in enumerate(responses.unbind(-1)):
        total = total + _TASTE(prompts, previous, place).gather(-1, token[..., None])[..., 0] * (token != END)
        previous = token
    return total * REWARD_SPREAD / LENGTH**0.5


def exact_judge(prompts: list[str], completions: list[str]) -> list[float]:
    return reward(as_ids(prompts), as_ids(completions)).tolist()


def noisy_judge(prompts: list[str], completions: list[str]) -> list[float]:
    """Its noise is as wide as the reward's own spread. Asked again among other responses, it draws anew."""
    noise = stream(0, json.dumps([prompts, completions])).normal(0, REWARD_SPREAD, len(prompts))
    return np.add(exact_judge(prompts, completions), noise).tolist()


@torch.no_grad()
def log_probs(model: Any, prompts: Tensor, temperature: float = 1.0) -> Tensor:
    """Of every response to each prompt: (prompts, responses)."""
    stems = _GRID[::_SIZE, :-1]
    ids = torch.cat([prompts.repeat_interleave(len(stems), 0), stems.repeat(len(prompts), 1)], 1).to(model.device)
    logits = torch.cat([model(part, use_cache=False).logits[:, LENGTH - 1 :] for part in ids.split(800)]).float().cpu()
    tables = (logits / temperature).log_softmax(-1).unflatten(0, (len(prompts), -1))
    of_tokens = tables[:, torch.arange(len(_GRID))[:, None] // _SIZE, torch.arange(LENGTH), _GRID]
    return of_tokens.masked_fill(_IS_PADDING, 0).sum(-1)[:, _IS_RESPONSE]


class NegativeGap(WithParts):
    """The metric: the policy's reward − β · KL to the start, less the optimum's. That is −β · KL(policy ‖ optimum)."""

    def measure(self, model: Any, tokenizer: Any, prompts: list[str]) -> dict[str, Tensor]:
        (start, rewards), ids = _known(self.start, tuple(prompts)), as_ids(prompts)
        policy, optimum = log_probs(model, ids), (start + rewards / BETA).log_softmax(1)
        each = {"value": BETA * (optimum - policy), "reward": rewards, "kl": policy - start}
        cold = {"cold_reward": (log_probs(model, ids, COLD).exp() * rewards).sum(1)}
        return {name: (policy.exp() * values).sum(1) for name, values in each.items()} | cold


@functools.cache
def _known(start: str, texts: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    """Every response's log-probability under the initial model, and its reward."""
    prompts = as_ids(texts)
    rewards = reward(prompts[:, None].expand(-1, len(ALL_RESPONSES), -1), ALL_RESPONSES.expand(len(prompts), -1, -1))
    return log_probs(LlamaForCausalLM.from_pretrained(start), prompts), rewards


def as_ids(texts: Any) -> Tensor:
    return torch.tensor([[*map(TOKENS.index, text.ljust(LENGTH, TOKENS[END]))] for text in texts])


def as_text(ids: Tensor) -> str:
    return "".join(TOKENS[token] for token in ids.tolist() if token != END)


def prepare(model: Path, data: Path, judge: Any) -> None:
    """Write the initial model, and its judged responses to every prompt."""
    torch.manual_seed(0)
    prompts = _PROMPTS[torch.randperm(len(_PROMPTS))[: TRAINING_PROMPTS + 2 * HELD_OUT_PROMPTS]]
    start = _imitate()
    start.save_pretrained(model)
    core = Tokenizer(models.WordLevel({token: number for number, token in enumerate(TOKENS)}, TOKENS[END]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=TOKENS[END], pad_token=TOKENS[END]).save_pretrained(model)
    drawn = ALL_RESPONSES[log_probs(start, prompts, TEMPERATURE).exp().multinomial(RESPONSES, True)]
    rows = [
        {"prompt": as_text(prompt), "responses": [*map(as_text, own)]}
        for prompt, own in zip(prompts, drawn, strict=True)
    ]
    files.write_lines(data, [row | {"scores": judge([row["prompt"]] * RESPONSES, row["responses"])} for row in rows])


def _imitate() -> Any:
    """The initial model learns a made-up language, in which a prompt's first letter sets how predictable it is."""
    size = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": _SIZE, "eos_token_id": END, "bos_token_id": None, "max_position_embeddings": 2 * LENGTH}
    model = LlamaForCausalLM(LlamaConfig(**size, **tokens))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(_IMITATION_STEPS):
        ids = batch = _PROMPTS[torch.randint(len(_PROMPTS), (64,))]
        targets = []
        for place in range(LENGTH):
            logits = _LANGUAGE(batch, ids[:, -1], place) * (0.2 + 0.15 * batch[:, :1])
            logits[:, END] = -2
            targets.append(logits.softmax(-1))
            ids = torch.cat([ids, targets[-1].multinomial(1)], 1)
        predicted = model(ids[:, :-1], use_cache=False).logits[:, LENGTH - 1 :]
        torch.nn.functional.cross_entropy(predicted.mT, torch.stack(targets, 2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()
