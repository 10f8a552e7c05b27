"""Fresh pairs for every optimizer step, in place of the batches that the trainer has loaded."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from curri_plugins import files, ranks
from curri_plugins.errors import CurriError
from curri_plugins.online.pairs import SampledPair
from curri_plugins.online.picking import PairSettings, Prompt
from curri_plugins.trainer import feed, rounds
from curri_plugins.trainer.prompts import find_prompts
from curri_plugins.trainer.setup import Setup

_ATTEMPTS = 3


class Steps:
    """Keeps no state: a step's pairs follow from its number, its prompts and the weights."""

    def __init__(self, settings: PairSettings, setup: Setup) -> None:
        self._settings, self._setup = settings, setup
        self._dataset, self._collate = setup.loader.dataset, feed.KeepingLabels(setup.loader.collate_fn)
        self.prompts = find_prompts(setup.dataset, setup.models, settings, setup.args)
        self._path = setup.log.folder / "rounds" / "steps.jsonl"
        self._totals: Counter[str] = Counter()
        setup.log.write(self._drop_later_pairs)

    def batches(self, step: int, places: Sequence[int]) -> list[Any]:
        """This rank's batches for `step`, from 0. `places` are the whole step's, in `prompts`."""
        pairs = self._draw(step, [self.prompts[place] for place in places])
        rows = feed.PairRows(self._dataset, pairs, self._settings)
        whole = self._setup.loader.total_batch_size
        own = whole // ranks.count()
        starts = range(ranks.index() * own, len(pairs), whole)
        return [self._collate([rows[n] for n in range(start, min(start + own, len(pairs)))]) for start in starts]

    def close(self) -> None:
        if self._settings.sampler.name.startswith("mix_p") and self._totals["steps"] > 2 and not self._totals["mixed"]:
            ranks.warn("No pair came from two differing models. If the reference moves at every step, move it less.")
        if self._totals["unscored"]:
            ranks.warn(f"{self._totals['unscored']:,} unscored pairs were left out; others filled their places.")

    def _draw(self, step: int, prompts: list[Prompt]) -> list[SampledPair]:
        setup, repeats = self._setup, Counter[int]()
        pairs: list[SampledPair] = []
        # A step has few pairs, so a judge that sometimes fails will at some step fail on all of them.
        for _ in range(_ATTEMPTS):
            numbered = []
            for prompt in prompts:
                numbered.append(dataclasses.replace(prompt, repeat=repeats[prompt.number]))
                repeats[prompt.number] += 1
            drawing = self._settings.open(setup.round(step + 1), numbered)
            pairs += [pair for chunk in drawing(numbered) for pair in chunk]
            if scored := [pair for pair in pairs if pair.label is not None]:
                break
        else:
            raise CurriError(f"The judge scored no pair of step {step + 1}, in {_ATTEMPTS} attempts.")
        setup.log.write(files.append_lines, self._path, [{"step": step + 1, **pair.to_record()} for pair in pairs])
        summary = rounds.record(setup.log, step + 1, step, pairs)
        self._totals["mixed"] += sum(pair.mixed for pair in pairs)
        self._totals.update(steps=1, unscored=summary["unscored"], truncated_share=summary["truncated_share"])
        rounds.warn_if_cut_off(self._totals["truncated_share"] / self._totals["steps"], self._settings)
        return [
            scored[place % len(scored)] if pair.label is None else pair
            for place, pair in enumerate(pairs[-len(prompts) :])
        ]

    def _drop_later_pairs(self) -> None:
        step = self._setup.state.global_step
        kept = files.read_lines(self._path) if step and self._path.exists() else []
        files.write_lines(self._path, (record for record in kept if record["step"] <= step))
        for stale in self._path.parent.glob("round-*.jsonl"):  # Of an earlier run in the same folder.
            stale.unlink()
