"""Task 1: a language model so small that every response can be listed, and so every figure is exact.

A prompt is a few letters. So is a response, which may stop early. Each seed draws its own starting model, reward and
prompts. The optimum of reward − β · KL is the starting model reweighted by exp(reward / β).
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.study.problem import Metrics, Problem
from benchmarks.study.settings import Solvable

TOKENS = ".abcdefghi"
END = 0
_SIZE = len(TOKENS)
_IMITATION_STEPS = 200


@dataclass(frozen=True)
class Table:
    """Scores a response's token by its place, by the prompt's letter at that place, and by the token before it."""

    by_place: Tensor
    by_prompt: Tensor
    by_previous: Tensor

    @classmethod
    def draw(cls, places: int) -> "Table":
        return cls(torch.randn(places, _SIZE), torch.randn(places, _SIZE, _SIZE), torch.randn(_SIZE, _SIZE))

    def __call__(self, prompt: Tensor, previous: Tensor, place: int) -> Tensor:
        """(..., letters) and (...) to (..., tokens), of variance 1."""
        letter = prompt[..., place % prompt.shape[-1]]
        return (self.by_place[place] + self.by_prompt[place, letter] + self.by_previous[previous]) / 3**0.5


class Game:
    def __init__(self, settings: Solvable, seed: int) -> None:
        torch.manual_seed(seed)
        self._settings, length = settings, settings.response_tokens
        self._language, self._taste = Table.draw(length), Table.draw(length)
        letters = torch.tensor(list(itertools.product(range(1, _SIZE), repeat=settings.prompt_tokens)))
        sizes = [settings.prompts, settings.held_out_prompts, settings.held_out_prompts]
        drawn = letters[torch.randperm(len(letters))[: sum(sizes)]].split(sizes)
        self.prompts = dict(zip(("train", "validation", "test"), drawn, strict=True))
        self._grid = torch.tensor(list(itertools.product(range(_SIZE), repeat=length)))
        self._is_padding = (self._grid == END).cumsum(1).roll(1, 1).bool() & (torch.arange(length) > 0)
        self._is_response = ~(self._is_padding & (self._grid != END)).any(1)
        self.responses = self._grid[self._is_response]
        """All of them, each filled up with end tokens."""
        self.start = self._imitate(letters)
        self._known = functools.cache(self._solve)

    def reward(self, prompts: Tensor, responses: Tensor) -> Tensor:
        """(..., letters) and (..., tokens) to (...)."""
        total, previous = 0.0, prompts[..., -1]
        for place, token in enumerate(responses.unbind(-1)):
            total += self._taste(prompts, previous, place).gather(-1, token[..., None])[..., 0] * (token != END)
            previous = token
        return total * self._settings.reward_spread / responses.shape[-1] ** 0.5

    def judge(self, prompts: list[str], completions: list[str]) -> list[float]:
        responses = [text.ljust(self._settings.response_tokens, TOKENS[END]) for text in completions]
        ids = (torch.tensor([[*map(TOKENS.index, text)] for text in texts]) for texts in (prompts, responses))
        return self.reward(*ids).tolist()

    @torch.no_grad()
    def log_probs(self, model: Any, prompts: Tensor, temperature: float = 1.0) -> Tensor:
        """Of every response to each prompt: (prompts, responses)."""
        stems = self._grid[::_SIZE, :-1]
        ids = torch.cat([prompts.repeat_interleave(len(stems), 0), stems.repeat(len(prompts), 1)], 1)
        logits = model(ids.to(model.device), use_cache=False).logits[:, prompts.shape[1] - 1 :].float().cpu()
        tables = (logits / temperature).log_softmax(-1).unflatten(0, (len(prompts), -1))
        stem_of = torch.arange(len(self._grid))[:, None] // _SIZE
        of_tokens = tables[:, stem_of, torch.arange(self._grid.shape[1]), self._grid]
        return of_tokens.masked_fill(self._is_padding, 0).sum(-1)[:, self._is_response]

    def measure(self, model: Any, split: str, in_full: bool) -> Metrics:
        rewards, start, best = self._known(split)
        policy = self.log_probs(model, self.prompts[split])
        reward, kl = (float((policy.exp() * values).sum(1).mean()) for values in (rewards, policy - start))
        objective = reward - self._settings.beta * kl
        metrics = {"reward": reward, "kl": kl, "objective": objective, "gap": best - objective}
        if in_full:
            optimum = (start + rewards / self._settings.beta).log_softmax(1)
            metrics["start_reward"] = float((start.exp() * rewards).sum(1).mean())
            metrics["optimum_reward"] = float((optimum.exp() * rewards).sum(1).mean())
            metrics["optimum_kl"] = float((optimum.exp() * (optimum - start)).sum(1).mean())
        return metrics

    def rankings(self, seed: int) -> list[dict[str, Any]]:
        prompts, count = self.prompts["train"], 2 * self._settings.rounds
        chances = self.log_probs(self.start, prompts, self._settings.temperature).exp()
        drawn = self.responses[chances.multinomial(count, True, generator=torch.Generator().manual_seed(seed))]
        scores = self.reward(prompts[:, None].expand(-1, count, -1), drawn)
        return [
            {"prompt": as_text(prompt), "responses": [*map(as_text, responses)], "scores": values.tolist()}
            for prompt, responses, values in zip(prompts, drawn, scores, strict=True)
        ]

    def _solve(self, split: str) -> tuple[Tensor, Tensor, float]:
        """Each response's reward and starting log-probability, and the optimum's objective."""
        prompts, beta = self.prompts[split], self._settings.beta
        rewards = self.reward(
            prompts[:, None].expand(-1, len(self.responses), -1), self.responses.expand(len(prompts), -1, -1)
        )
        start = self.log_probs(self.start, prompts)
        return rewards, start, float(beta * (start + rewards / beta).logsumexp(1).mean())

    def _imitate(self, prompts: Tensor) -> Any:
        """The starting model learns a made-up language, in which a prompt's first letter sets how predictable it is."""
        size = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=_SIZE, eos_token_id=END, bos_token_id=None, **size))
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(_IMITATION_STEPS):
            ids = batch = prompts[torch.randint(len(prompts), (64,))]
            targets = []
            for place in range(self._settings.response_tokens):
                logits = self._language(batch, ids[:, -1], place) * (0.2 + 0.15 * batch[:, :1])
                logits[:, END] = -2
                targets.append(logits.softmax(-1))
                ids = torch.cat([ids, targets[-1].multinomial(1)], 1)
            predicted = model(ids[:, :-1], use_cache=False).logits[:, batch.shape[1] - 1 :]
            torch.nn.functional.cross_entropy(predicted.mT, torch.stack(targets, 2)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.eval()


def as_text(ids: Tensor) -> str:
    return "".join(TOKENS[token] for token in ids.tolist() if token != END)


def build(settings: Solvable, seed: int) -> Problem:
    game = Game(settings, seed)
    core = Tokenizer(models.WordLevel({token: number for number, token in enumerate(TOKENS)}, TOKENS[END]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    return Problem(
        start=game.start,
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=core, eos_token=TOKENS[END], pad_token=TOKENS[END]),
        steps=settings.rounds * settings.epochs * settings.prompts // settings.batch_size,
        # TRL appends an end token to a stored response. This takes it off one that was cut, as online.
        max_length=settings.prompt_tokens + settings.response_tokens,
        rankings=functools.cache(lambda: game.rankings(seed)),
        measure=game.measure,
        complexity_tokens=settings.response_tokens,
        snapshots=settings.snapshots,
        prompts=[*map(as_text, game.prompts["train"])],
        judge=game.judge,
    )
