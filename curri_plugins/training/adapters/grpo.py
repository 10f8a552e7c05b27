"""`GRPOTrainer` and `RLOOTrainer`, which make their batches alike."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from datasets import Dataset
from transformers.utils import get_json_schema
from trl.trainer.utils import RepeatSampler

from curri_plugins.base.errors import CurriError
from curri_plugins.sampling.scale import RewardScale
from curri_plugins.training import compat
from curri_plugins.training.adapters import environments
from curri_plugins.training.adapters.base import Adapter
from curri_plugins.training.adapters.transforms import apply_transform
from curri_plugins.training.batches.generations import GenerationSource
from curri_plugins.training.batches.trainer_rewards import RewardSource
from curri_plugins.training.config import RunConfig
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup
from curri_plugins.training.state.timeline import GenerationTimeline


class GRPOAdapter(Adapter):
    features = frozenset({"curriculum", "reference", "health"})
    samples = True
    timeline = GenerationTimeline

    def __init__(self, trainer: Any, family: str) -> None:
        super().__init__(trainer, family)
        self._watched = ExitStack()

    def begin(self, config: RunConfig, scale: RewardScale) -> None:
        self._watched.enter_context(environments.refusing_observations(self.trainer, config))

    def close(self) -> None:
        self._watched.close()

    def with_prompts(self, dataset: Dataset, config: RunConfig) -> Dataset:
        """The tools and the template's arguments are the trainer's. Columns of those names are for reward functions."""
        dataset = apply_transform(dataset, self.trainer.args.seed)
        environments.check_has_prompts(self.trainer, dataset, config)
        tools = [get_json_schema(tool) for tool in getattr(self.trainer, "tools", None) or ()]
        own = {"tools": tools and json.dumps(tools), "chat_template_kwargs": self.trainer.chat_template_kwargs}
        for name, value in own.items():
            dataset = dataset.remove_columns(name) if name in dataset.column_names else dataset
            dataset = dataset.add_column(name, [value] * len(dataset)) if value else dataset
        return dataset

    def own_source(
        self, config: RunConfig, setup: Setup, selection: Selection, curriculum: Curriculum | None
    ) -> RewardSource:
        """TRL's own shuffle does not resume exactly after the first epoch, so a run that must takes ours."""
        sampler: Any = _sampler(setup.loader) if config.reads_data else None
        if type(sampler) is RepeatSampler and sampler.shuffle:
            return GenerationSource(self.trainer, setup, selection, curriculum)
        return RewardSource(self.trainer, setup, selection)

    @contextmanager
    def showing_batches(self, batches: list[Any], show: Callable[[list[Any]], None]) -> Iterator[None]:
        """The completions are all known only at the step's last batch, whose backward pass may update the weights."""
        stock, prepared = self.trainer._prepare_inputs, []

        def prepare_inputs(batch: Any) -> Any:
            prepared.append(stock(batch))
            if len(prepared) == len(batches):
                show(prepared)
            return prepared[-1]

        with compat.replaced(self.trainer, _prepare_inputs=prepare_inputs):
            yield

    def check_can_order(self, loader: Any) -> None:
        if type(sampler := _sampler(loader)) is not RepeatSampler:
            raise CurriError(
                f"The trainer chooses its prompts with a {type(sampler).__name__} of its own, and our choice would "
                "take its place. Remove CurriculumCallback, or that sampler."
            )
        if not sampler.shuffle:
            raise CurriError(
                "shuffle_dataset=False asks for the dataset's order, and ours would replace it. Remove it."
            )


def _sampler(loader: Any) -> Any:
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # Beneath a process's share.
    return getattr(batches, "sampler", batches)
