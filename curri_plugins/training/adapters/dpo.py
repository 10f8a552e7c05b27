"""`DPOTrainer`, its subclasses and its copies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from curri_plugins.sampling.scale import RewardScale
from curri_plugins.training import compat, evaluation
from curri_plugins.training.adapters.base import Adapter, Measures, Method
from curri_plugins.training.adapters.transforms import apply_transform
from curri_plugins.training.batches.source import Supplied
from curri_plugins.training.batches.stored import group_rows, served_as_groups
from curri_plugins.training.config import RunConfig
from curri_plugins.training.objective.objective import Objective
from curri_plugins.training.objective.reference_cache import ReferenceCache


class DPOAdapter(Adapter):
    features = frozenset({"curriculum", "reference", "health", "loss"})

    _objective: Objective | None = None
    """Made on first use, since at `on_init_end` the trainer is only half built."""
    _has_begun = False

    @property
    def objective(self) -> Objective:
        assert self._objective is not None
        return self._objective

    @property
    def reference_cache(self) -> ReferenceCache | None:
        return self.objective.cache if self.objective.packs else None

    def forget_model(self) -> None:
        super().forget_model()
        if self._objective:
            self._objective.packing.forget_models()

    def configure(self, config: RunConfig) -> None:
        trainer = self.trainer
        if self._objective is None:
            self._objective = objective = Objective(trainer, self.reference_version)
            if not (compat.overrides(trainer, compat.LOSS_METHOD) or compat.LOSS_METHOD in vars(trainer)):
                compat.wrap(trainer, compat.LOSS_METHOD, objective.dpo_loss)
            compat.wrap(trainer, "training_step", objective.training_step)
            compat.wrap(trainer, "compute_loss", objective.compute_loss)
        self.objective.groups, self.objective.packs = config.groups, config.packs

    def begin(self, config: RunConfig, scale: RewardScale) -> None:
        self.objective.scale, self._has_begun = scale, True
        evaluation.check_can_evaluate(self.trainer, config)

    def close(self) -> None:
        if self._objective:
            self._objective.close()

    def train_loader(self, stock: Method, config: RunConfig) -> Any:
        """The trainer counts its steps by this loader, so pairs are pooled into groups here."""
        if config.groups is None or config.online:
            self.grouped = None
            return stock()
        trainer = self.trainer
        rows = apply_transform(trainer.train_dataset, trainer.args.seed)
        self.grouped = grouped = group_rows(trainer, rows, config)
        with served_as_groups(trainer, "train_dataset", trainer.train_dataset, grouped, config):
            return stock()

    def eval_loader(self, stock: Method, asked: Any, config: RunConfig) -> tuple[Any, dict[str, float]]:
        trainer, objective = self.trainer, self.objective
        if not self._has_begun and config.groups and not config.online and trainer.train_dataset is not None:
            objective.scale = RewardScale(config.reward_scale)  # The one that training will have.
            objective.scale.observe(group_rows(trainer, trainer.train_dataset, config).groups.scores())
        return evaluation.open_loader(trainer, stock, asked, config, objective.scale)

    @contextmanager
    def row_results(self) -> Iterator[list[Measures]]:
        outer = self.objective.results
        self.objective.results = found = list[Measures]()
        try:
            yield found
        finally:
            self.objective.results = outer
        if outer is not None:
            outer += found

    @contextmanager
    def measuring(self, supplied: Supplied) -> Iterator[list[Measures]]:
        """Both come from the step's own passes, but for the values of TRL's other losses."""
        is_sigmoid = [kind for kind in self.trainer.loss_types if kind != "sft"] == ["sigmoid"]
        losses = None if is_sigmoid else self._losses_alone(supplied)
        with self.row_results() as found:
            yield found
        if losses:
            found[:] = [(loss, margin) for loss, (_, margin) in zip(losses, found, strict=True)]
