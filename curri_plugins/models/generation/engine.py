"""The sampling loop: admit rows, compute each model's logits, mix them, draw tokens and release finished rows.

A row is one completion in progress. Models are numbered as in a `Source`: 0 is the policy and 1 the reference model.
"""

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

# The largest ratio between the widest and the narrowest tree of a block.
_MAX_WIDTH_RATIO = 1.5
# Tokens drawn on an accelerator before they are copied to the host. On a CPU, reading every token costs nothing.
_TOKENS_PER_SYNC = 8
# Tokens per completion from which a slow preparation of the weights pays off.
_LONG_COMPLETION = 16


class Engine:
    """Samples from a policy, a reference model, or a mix of their logits that may differ for each row.

    `end_tokens(is_chat)` returns the tokens that end a completion.
    """

    def __init__(
        self, policy: Network, reference: Network | None, end_tokens: Callable[[bool], Collection[int]]
    ) -> None:
        self.networks = [policy] if reference is None else [policy, reference]
        self.end_tokens = end_tokens
        # Set on first use, and never raised afterwards.
        self.budget: Budget | None = None
        # Whether the budget goes by the free memory. If not, only the user's limits and running out of memory set it.
        self.is_limited_by_memory = True
        self.tokens_per_sync: int | None = None
        self._copies_weights = True

    def fitting_budget(self) -> Budget:
        """Return the budget that fits in memory now, but no more than the current one."""
        available = budget.available_budget(self.networks, self.is_limited_by_memory)
        return available.within(self.budget) if self.budget else available

    def sample(self, requests: Sequence[Request], decoding: Decoding, *, measure_kl: bool = False) -> list[Generation]:
        """Return a completion for each request.

        Under LongRoPE, rows on different sides of the length at which it switches frequencies never share a batch. A
        row that grows past that length is prefilled again.
        """
        responses = [Generation(request) for request in requests]
        switches = sorted({switch for network in self.networks if (switch := rope_switch(network.base))})
        for limit in (*switches, math.inf):
            parts = {row: rest for row in responses if (rest := row.rest(limit))}
            for row, part in zip(parts, self._sample([*parts.values()], decoding, measure_kl), strict=True):
                row.extend(part)
        return responses

    def _sample(self, requests: Sequence[Request], decoding: Decoding, measure_kl: bool) -> list[Generation]:
        """Sample all requests. After running out of memory, restart the unfinished ones with a smaller budget."""
        responses = [Generation(request) for request in requests]
        if not responses:
            return []
        if self.budget is None:
            self.budget = self.fitting_budget()
        first_budget = self.budget
        while unfinished := [response for response in responses if not response.finished]:
            batch = _Batch(self, self.budget, unfinished, decoding, measure_kl)
            try:
                with ExitStack() as stack:
                    for network in self.networks:
                        stack.enter_context(network.evaluating())
                    is_long = max(row.request.max_new_tokens for row in unfinished) >= _LONG_COMPLETION
                    lora = stack.enter_context(prepared(self.networks, self._copies_weights, is_long))
                    batch.run(lora)
                break
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                    raise
                if batch.peak_rows > 1:
                    self.budget = Budget(batch.peak_tokens // 2, batch.peak_rows // 2)
                elif self._copies_weights:  # Even one row does not fit, so the weight copies took the memory.
                    self._copies_weights = False
                    self.budget = first_budget
                else:
                    raise
            del batch
            clear_device_cache(garbage_collection=True)
            notify(f"Sampling ran out of memory. Continuing with batches of {self.budget.tokens:,} tokens.")
            responses = [response if response.finished else Generation(response.request) for response in responses]
        return responses


class _Batch:
    """One attempt to finish all rows within a budget. Waiting rows are admitted as live ones finish."""

    def __init__(
        self, engine: Engine, budget: Budget, rows: list[Generation], decoding: Decoding, measure_kl: bool
    ) -> None:
        self.engine = engine
        self.budget = budget
        self.decoding = decoding
        self.measure_kl = measure_kl
        # The decoder of each model that at least one row needs.
        self.decoders: dict[int, Decoder] = {}
        self.live: list[Generation] = []
        self.peak_rows = self.peak_tokens = 0
        self.end_tokens = {is_chat: engine.end_tokens(is_chat) for is_chat in {row.request.is_chat for row in rows}}
        # Longest first: if memory is going to run out, it does so before any work is lost.
        ordered = sorted(rows, key=lambda row: (row.request.prompt, -row.request.max_new_tokens))
        self.waiting = deque(sorted(cache.trees_of(ordered), key=cache.width_of, reverse=True))

    def run(self, lora: LoraRows | None) -> None:
        for model, network in enumerate(self.engine.networks):
            if any(self.needs(row, model) for group in self.waiting for row in group):
                self.decoders[model] = open_decoder(network)
        device = self.engine.networks[0].device
        max_length = self.engine.tokens_per_sync or (1 if device.type == "cpu" else _TOKENS_PER_SYNC)
        while self.waiting or self.live:
            newest = {
                model: torch.tensor([row.token_ids[-1] for row in rows], device=device)
                for model, rows in self.rows.items()
            }
            logits = self.admit(self.step(newest, lora))
            stretch = _Stretch(self.rows, max_length, self.decoding, device)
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
        """Feed each model the newest tokens of its rows, and return the logits of the next tokens."""
        policy, reference = (self.decoders[model] if model in tokens else None for model in (0, 1))
        if not (lora and isinstance(policy, RoutedDecoder) and isinstance(reference, RoutedDecoder)):
            return {model: self.decoders[model].step(own) for model, own in tokens.items()}
        count = len(tokens[0])
        with lora.reference_from(count):
            logits = policy.step(torch.cat([tokens[0], tokens[1]]), beside=reference.blocks)
        return {0: logits[:count], 1: logits[count:]}

    def admit(self, logits: dict[int, Tensor]) -> dict[int, Tensor]:
        """Admit the waiting rows that fit, and append the logits of their first tokens to `logits`."""
        parts = {model: [logits[model]] if model in logits else [] for model in self.decoders}
        for block in self.take_blocks():
            for model, decoder in self.decoders.items():
                if rows := [row for row in block if self.needs(row, model)]:
                    parts[model].append(decoder.admit(rows))
        return {model: torch.cat(own) if len(own) > 1 else own[0] for model, own in parts.items() if own}

    def needs(self, row: Generation, model: int) -> bool:
        return self.measure_kl or row.request.source[model] != 0

    def take_blocks(self) -> list[list[Generation]]:
        """Make as many waiting rows live as the budget allows, and return them in blocks of similar length."""
        held = sum(decoder.tokens_held for decoder in self.decoders.values())
        refills = all(decoder.refills for decoder in self.decoders.values())
        has_room = held <= 0.75 * self.budget.tokens and len(self.live) <= 0.75 * self.budget.rows
        # Refilling after every finished row would leave many tiny blocks, and each costs an attention call.
        if self.live and not (refills and has_room):
            return []
        blocks: list[list[Generation]] = []
        widest = 0
        while self.waiting:
            group = self.waiting[0]
            width = cache.width_of(group)
            joins_last_block = bool(blocks) and (not refills or widest <= _MAX_WIDTH_RATIO * width)
            if not joins_last_block:
                widest = width
            neighbours = blocks[-1] if joins_last_block else []
            longest = max(row.request.width for row in (*group, *neighbours))
            costs = self.costs(group[: self.budget.rows - len(self.live)], widest - width, longest)
            fitting = sum(held + cost <= self.budget.tokens for cost in itertools.accumulate(costs))
            if fitting < len(group) and self.live:
                break  # Wait until all rows of this prompt fit, so that it is prefilled only once.
            taken = group[: max(fitting, 1)]
            del group[: len(taken)]
            if not group:
                self.waiting.popleft()
            if not joins_last_block:
                blocks.append([])
            blocks[-1] += taken
            self.live += taken
            held += sum(costs[: len(taken)])
        self.peak_rows = max(self.peak_rows, len(self.live))
        self.peak_tokens = max(self.peak_tokens, held)
        return blocks

    def costs(self, group: Sequence[Generation], padding: int, longest: int) -> list[int]:
        """Return the number of tokens that each row of one prompt adds to the caches.

        In a decoder that shares prompts, the first row pays for the prompt and for the tree's `padding`. In any other
        decoder, every row is padded to `longest`.
        """
        costs = [0] * len(group)
        for model, decoder in self.decoders.items():
            needed = [(index, row) for index, row in enumerate(group) if self.needs(row, model)]
            for count, (index, row) in enumerate(needed):
                in_tree = row.request.max_new_tokens - 1 if count else row.request.width + padding
                costs[index] += in_tree if decoder.shares_prompts else longest
        return costs


class _Stretch:
    """Several decoding steps whose tokens stay on the device until `deliver` copies them to the host.

    A row that ends during the stretch is still decoded until the stretch ends, and its extra tokens are discarded.
    """

    def __init__(
        self, rows: Mapping[int, Sequence[Generation]], max_length: int, decoding: Decoding, device: torch.device
    ) -> None:
        """Start a stretch. `rows` maps each model that has live rows to them, in the order of its logits."""
        self._rows = list(dict.fromkeys(row for own in rows.values() for row in own))
        self.length = min(max_length, *(row.request.max_new_tokens - len(row.token_ids) for row in self._rows))
        self._decoding = decoding
        self._device = device
        numbers = {row: number for number, row in enumerate(self._rows)}
        first = next(iter(rows))
        self._indices = {m: torch.tensor([numbers[row] for row in own], device=device) for m, own in rows.items()}
        first_alone = (1 - first, first)  # The `Source` that gives the first model all the weight.
        is_unmixed = len(rows[first]) == len(numbers) and all(row.request.source == first_alone for row in numbers)
        self._weights: dict[int, Tensor] = {}
        if not is_unmixed:
            for model, own in rows.items():
                self._weights[model] = torch.tensor([[float(row.request.source[model])] for row in own], device=device)
        uniforms = np.stack([row.uniforms[len(row.token_ids) :][: self.length] for row in self._rows], 1)
        self._uniforms = iter(torch.tensor(uniforms, dtype=torch.float32, device=device))
        self._drawn: list[Tensor] = []

    def draw(self, logits: Mapping[int, Tensor], measure_kl: bool) -> dict[int, Tensor]:
        """Draw one token for every row, and return the tokens of each model's rows."""
        logits = {model: values.to(self._device, torch.float32) for model, values in logits.items()}
        mixed = next(iter(logits.values()))
        if self._weights:
            mixed = mixed.new_zeros(len(self._rows), mixed.shape[1])
            for model, values in logits.items():
                mixed.index_add_(0, self._indices[model], self._weights[model] * values)
        tokens, log_probs = draw(mixed, next(self._uniforms), self._decoding)
        kl = [exact_kl(logits[0], logits[1][self._indices[1].argsort()])] if measure_kl else []
        # Token ids are exact in float32 for vocabularies of up to 16 million tokens.
        self._drawn.append(torch.stack([tokens.float(), log_probs, *kl], 1))
        return {model: tokens[indices] for model, indices in self._indices.items()}

    def deliver(self, end_tokens: Mapping[bool, Collection[int]]) -> None:
        """Append the drawn tokens to their rows, up to and including each row's first end token."""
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
