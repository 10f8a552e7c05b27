"""The sampling loop: admit rows, get each model's logits, mix, draw, and release the finished rows."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from curri_plugins.base.errors import notify
from curri_plugins.models.attention.route import rope_switch
from curri_plugins.models.generation import budget, cache
from curri_plugins.models.generation.budget import Budget
from curri_plugins.models.generation.decoders import Decoder, RoutedDecoder, open_decoder
from curri_plugins.models.generation.draw import Decoding, Generation, Request, draw, exact_kl
from curri_plugins.models.generation.preparing import LoraRows, prepared
from curri_plugins.models.network import Diverged, Network

_LENGTH_SPREAD = 1.5  # The widest tree of a block over its narrowest.
_TOKENS_PER_SYNC = 8  # On an accelerator. A CPU loses nothing by looking at each token.
_MANY_TOKENS = 16  # Of a response: enough to pay for a slow preparation of the weights.


class Engine:
    """Samples from a policy, a reference, or any mix of their logits, row by row."""

    def __init__(
        self, policy: Network, reference: Network | None, end_tokens: Callable[[bool], Collection[int]]
    ) -> None:
        """`end_tokens(is_chat)` end a response."""
        self.networks = [policy] if reference is None else [policy, reference]
        self.end_tokens = end_tokens
        self.budget: Budget | None = None
        """Found on first use. It only ever shrinks."""
        self.tokens_per_sync: int | None = None
        self._copies_weights = True

    def fitting_budget(self) -> Budget:
        return budget.find(self.networks).within(*filter(None, [self.budget]))

    def sample(self, requests: Sequence[Request], decoding: Decoding, *, measure_kl: bool = False) -> list[Generation]:
        """Under LongRoPE, rows on either side of its switch never share a batch, and one that crosses is read again."""
        responses = [Generation(request) for request in requests]
        switches = sorted({switch for network in self.networks if (switch := rope_switch(network.base))})
        for limit in (*switches, math.inf):
            parts = {row: rest for row in responses if (rest := row.rest(limit))}
            for row, part in zip(parts, self._sample([*parts.values()], decoding, measure_kl), strict=True):
                row.extend(part)
        return responses

    def _sample(self, requests: Sequence[Request], decoding: Decoding, measure_kl: bool) -> list[Generation]:
        if not (responses := [Generation(request) for request in requests]):
            return []
        self.budget = first_budget = self.budget or self.fitting_budget()
        while unfinished := [response for response in responses if not response.finished]:
            batch = _Batch(self, self.budget, unfinished, decoding, measure_kl)
            try:
                with ExitStack() as stack:
                    for network in self.networks:
                        stack.enter_context(network.evaluating())
                    is_long = max(row.request.max_new_tokens for row in unfinished) >= _MANY_TOKENS
                    batch.run(stack.enter_context(prepared(self.networks, self._copies_weights, is_long)))
                break
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                    raise
                if batch.most_rows > 1:
                    self.budget = Budget(batch.most_tokens // 2, batch.most_rows // 2)
                elif self._copies_weights:  # Then it was those that took the memory.
                    self._copies_weights, self.budget = False, first_budget
                else:
                    raise
            del batch
            clear_device_cache(garbage_collection=True)
            notify(f"Sampling ran out of memory. Going on with batches of {self.budget.tokens:,} tokens.")
            responses = [response if response.finished else Generation(response.request) for response in responses]
        return responses


class _Batch:
    def __init__(
        self, engine: Engine, budget: Budget, rows: list[Generation], decoding: Decoding, measure_kl: bool
    ) -> None:
        self.engine, self.budget, self.decoding, self.measure_kl = engine, budget, decoding, measure_kl
        self.decoders: dict[int, Decoder] = {}
        """By index in a `Source`. A model that no row needs has none."""
        self.live: list[Generation] = []
        self.most_rows = self.most_tokens = 0
        self.end_tokens = {is_chat: engine.end_tokens(is_chat) for is_chat in {row.request.is_chat for row in rows}}
        # Longest first: if memory is going to run out, it does so before any work is lost.
        ordered = sorted(rows, key=lambda row: (row.request.prompt, -row.request.max_new_tokens))
        self.waiting = deque(sorted(cache.trees_of(ordered), key=cache.width_of, reverse=True))

    def run(self, lora: LoraRows | None) -> None:
        for model, network in enumerate(self.engine.networks):
            if any(self.needs(row, model) for group in self.waiting for row in group):
                self.decoders[model] = open_decoder(network)
        device = self.engine.networks[0].device
        most = self.engine.tokens_per_sync or (1 if device.type == "cpu" else _TOKENS_PER_SYNC)
        while self.waiting or self.live:
            newest = {
                m: torch.tensor([row.token_ids[-1] for row in rows], device=device) for m, rows in self.rows.items()
            }
            logits = self.admit(self.step(newest, lora))
            stretch = Stretch(self.rows, most, self.decoding, device)
            for _ in range(stretch.length - 1):
                logits = self.step(stretch.draw(logits, self.measure_kl), lora)
            stretch.draw(logits, self.measure_kl)
            stretch.deliver(self.end_tokens)
            self.live = [row for row in self.live if not row.finished]
            for decoder in self.decoders.values():
                decoder.release_finished()

    @property
    def rows(self) -> dict[int, list[Generation]]:
        return {model: rows for model, decoder in self.decoders.items() if (rows := decoder.rows)}

    def step(self, tokens: dict[int, Tensor], lora: LoraRows | None) -> dict[int, Tensor]:
        """From each model's rows' newest tokens to the logits of their next."""
        policy, reference = (self.decoders[model] if model in tokens else None for model in (0, 1))
        if not (lora and isinstance(policy, RoutedDecoder) and isinstance(reference, RoutedDecoder)):
            return {model: self.decoders[model].step(own) for model, own in tokens.items()}
        with lora.reference_from(count := len(tokens[0])):
            logits = policy.step(torch.cat([tokens[0], tokens[1]]), beside=reference.blocks)
        return {0: logits[:count], 1: logits[count:]}

    def admit(self, logits: dict[int, Tensor]) -> dict[int, Tensor]:
        """Add the logits of the first tokens of the rows that there is room for."""
        parts = {model: [logits[model]] if model in logits else [] for model in self.decoders}
        for block in self.take_blocks():
            for model, decoder in self.decoders.items():
                if rows := [row for row in block if self.needs(row, model)]:
                    parts[model].append(decoder.admit(rows))
        return {model: torch.cat(some) if some[1:] else some[0] for model, some in parts.items() if some}

    def needs(self, row: Generation, model: int) -> bool:
        return self.measure_kl or row.request.source[model] != 0

    def take_blocks(self) -> list[list[Generation]]:
        """Move as many waiting rows to the live ones as there is room for, in blocks of like length."""
        held = sum(decoder.tokens_held for decoder in self.decoders.values())
        refills = all(decoder.refills for decoder in self.decoders.values())
        has_room = held <= 0.75 * self.budget.tokens and len(self.live) <= 0.75 * self.budget.rows
        # Refilling after every finished row would leave many tiny blocks, each a call to attention.
        if self.live and not (refills and has_room):
            return []
        blocks: list[list[Generation]] = []
        widest = 0
        while self.waiting:
            group = self.waiting[0]
            joins = bool(blocks) and (not refills or widest <= _LENGTH_SPREAD * cache.width_of(group))
            widest = widest if joins else cache.width_of(group)
            longest = max(row.request.width for row in (*group, *(blocks[-1] if joins else ())))
            costs = self.costs(group[: self.budget.rows - len(self.live)], widest - cache.width_of(group), longest)
            fitting = sum(held + cost <= self.budget.tokens for cost in itertools.accumulate(costs))
            if fitting < len(group) and self.live:
                break  # A prompt's rows wait for each other, so that it is read once.
            taken = group[: max(fitting, 1)]
            del group[: len(taken)]
            if not group:
                self.waiting.popleft()
            if not joins:
                blocks.append([])
            blocks[-1] += taken
            self.live += taken
            held += sum(costs[: len(taken)])
        self.most_rows, self.most_tokens = max(self.most_rows, len(self.live)), max(self.most_tokens, held)
        return blocks

    def costs(self, group: Sequence[Generation], padding: int, longest: int) -> list[int]:
        """What each of a prompt's rows adds to the caches: to a padded tree, or as a row of the `longest`."""
        costs = [0] * len(group)
        for model, decoder in self.decoders.items():
            for count, (index, row) in enumerate((n, row) for n, row in enumerate(group) if self.needs(row, model)):
                in_tree = row.request.max_new_tokens - 1 if count else row.request.width + padding
                costs[index] += in_tree if decoder.shares_prompts else longest
        return costs


class Stretch:
    """A row that ends on the way is decoded on to the stretch's end, and those tokens are thrown away."""

    def __init__(
        self, rows: Mapping[int, Sequence[Generation]], most: int, decoding: Decoding, device: torch.device
    ) -> None:
        """`rows` are those of each model that has any, by its index in a `Source`, in the order of its logits."""
        self._rows = list(dict.fromkeys(row for own in rows.values() for row in own))
        self.length = min(most, *(row.request.max_new_tokens - len(row.token_ids) for row in self._rows))
        self._decoding, self._device = decoding, device
        numbers, first = {row: number for number, row in enumerate(self._rows)}, next(iter(rows))
        self._indices = {m: torch.tensor([numbers[row] for row in own], device=device) for m, own in rows.items()}
        is_plain = len(rows[first]) == len(numbers) and all(row.request.source == (1 - first, first) for row in numbers)
        weights = {} if is_plain else {m: [[float(row.request.source[m])] for row in own] for m, own in rows.items()}
        self._weights = {model: torch.tensor(values, device=device) for model, values in weights.items()}
        uniforms = np.stack([row.uniforms[len(row.token_ids) :][: self.length] for row in self._rows], 1)
        self._uniforms = iter(torch.tensor(uniforms, dtype=torch.float32, device=device))
        self._drawn: list[Tensor] = []

    def draw(self, logits: Mapping[int, Tensor], measure_kl: bool) -> dict[int, Tensor]:
        """One token for every row. Returns each model's rows' tokens."""
        logits = {model: values.to(self._device, torch.float32) for model, values in logits.items()}
        mixed = next(iter(logits.values()))
        if self._weights:
            mixed = mixed.new_zeros(len(self._rows), mixed.shape[1])
            for model, values in logits.items():
                mixed.index_add_(0, self._indices[model], self._weights[model] * values)
        tokens, log_probs = draw(mixed, next(self._uniforms), self._decoding)
        kl = [exact_kl(logits[0], logits[1][self._indices[1].argsort()])] if measure_kl else []
        self._drawn.append(torch.stack([tokens.float(), log_probs, *kl], 1))  # Exact for 16 million tokens.
        return {model: tokens[indices] for model, indices in self._indices.items()}

    def deliver(self, end_tokens: Mapping[bool, Collection[int]]) -> None:
        for row, drawn in zip(self._rows, torch.stack(self._drawn, 1).tolist(), strict=True):
            for token, log_prob, *kl in drawn:
                if math.isnan(log_prob):
                    raise Diverged
                row.token_ids.append(int(token))
                row.log_probs.append(log_prob)
                row.kl += kl
                row.ended = row.token_ids[-1] in end_tokens[row.request.is_chat]
                if row.ended:
                    break
