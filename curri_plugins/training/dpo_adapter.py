"""Connects `DPOTrainer`, its subclasses and its copies to our loss, and evaluates on groups or on fresh samples."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from statistics import fmean, pstdev
from typing import Any

from datasets import Dataset

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.judges.resolve import JudgeLog
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.models import Models
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import resolve
from curri_plugins.sampling.groups import Group, JudgedGroups, summarise
from curri_plugins.sampling.length_limit import measure_length_limit
from curri_plugins.sampling.rounds import Round
from curri_plugins.sampling.scale import RewardScale
from curri_plugins.training import checks, compat
from curri_plugins.training.adapter import Adapter, Capability, LossAndMargin, SampledEvaluation
from curri_plugins.training.compat import Method
from curri_plugins.training.component import RunContext, Step
from curri_plugins.training.config import RunConfig
from curri_plugins.training.dataset import apply_transform, is_prompts_only
from curri_plugins.training.features.groups import group_rows, served_as_groups
from curri_plugins.training.features.packing import ReferenceCache
from curri_plugins.training.features.source import Examples, Feed
from curri_plugins.training.loss.forward import PAIRS_ONLY
from curri_plugins.training.loss.objective import Objective


class DPOAdapter(Adapter):
    capabilities = frozenset(Capability)
    _has_begun = False
    _length_limit: int | None = None

    @functools.cached_property
    def objective(self) -> Objective:
        """Our loss. It wraps the trainer's methods on first use, since at `on_init_end` the trainer is half built."""
        objective = Objective(self.trainer, self.reference_version)
        compat.wrap(self.trainer, "training_step", objective.training_step)
        compat.wrap(self.trainer, "compute_loss", objective.compute_loss)
        compat.wrap(self.trainer, "evaluation_loop", _with_sample_metrics)
        return objective

    @property
    def reference_cache(self) -> ReferenceCache | None:
        return self.objective.cache if self.objective.packs else None

    def forget_model(self) -> None:
        super().forget_model()
        self.objective.packing.forget_models()

    def configure(self, config: RunConfig) -> None:
        self.objective.groups = config.groups
        self.objective.packs = config.packing is not None

    def begin(self, run: RunContext) -> None:
        self.objective.scale = run.scale
        self._has_begun = True
        self.sampled_evaluation = None
        self._check_can_evaluate(run.config)
        stored_sampling = (run.stored.get("settings") or {}).get("online")
        self._length_limit = stored_sampling["max_new_tokens"] if stored_sampling else None
        self._settle_length_limit(run.config, run.data.rows)

    @property
    def has_plain_dpo_loss(self) -> bool:
        trainer = self.trainer
        is_sigmoid = trainer.loss_types == ["sigmoid"] and trainer.loss_weights == [1]
        is_variant = any(getattr(trainer.args, name, value) != value for name, value in PAIRS_ONLY.items())
        return is_sigmoid and not (is_variant or compat.uses_liger_loss(trainer.args) or self.objective.is_extended)

    def dpop_penalty(self) -> AbstractContextManager[None]:
        return compat.replaced(self.objective, has_dpop_penalty=True)

    def after_evaluation(self) -> None:
        if self.reference_cache:
            self.reference_cache.share("eval")

    def close(self) -> None:
        self.objective.close()

    def train_loader(self, stock: Method, config: RunConfig) -> Any:
        """Pool pairs into groups. It has to happen here, because the trainer counts its steps by this loader."""
        if config.groups is None or config.online:
            self.grouped = None
            return stock()
        trainer = self.trainer
        self.grouped = group_rows(trainer, apply_transform(trainer.train_dataset, trainer.args.seed), config)
        with served_as_groups(trainer, "train_dataset", trainer.train_dataset, self.grouped, config):
            return stock()

    def eval_loader(self, stock: Method, eval_dataset: Any, config: RunConfig) -> Any:
        """Return a loader of pairs, of groups, or of responses that are sampled and judged now."""
        trainer = self.trainer
        if not self._has_begun and config.groups and not config.online and trainer.train_dataset is not None:
            self.objective.scale = RewardScale(config.reward_scale)  # The scale that training will have.
            self.objective.scale.observe(group_rows(trainer, trainer.train_dataset, config).groups.scores())
        name = eval_dataset if isinstance(eval_dataset, str) else None
        if name is not None:
            dataset = trainer.eval_dataset[name]
        else:
            dataset = trainer.eval_dataset if eval_dataset is None else eval_dataset
        self._check_has_no_compute_metrics(config)
        if config.online and is_prompts_only(dataset):
            loader = stock(eval_dataset)
            self._settle_length_limit(config, dataset)
            self._serve_samples(Feed(loader, config.groups), dataset, config)
            return loader
        if config.groups is None or dataset is None:
            return stock(eval_dataset)
        grouped = group_rows(trainer, dataset, config)
        with served_as_groups(trainer, "eval_dataset", dataset, grouped, config, name):
            loader = stock(name)
        if grouped.head is None:
            feed = Feed(loader, config.groups)
            feed.serve(feed.examples(grouped.groups, trainer.args.seed, "evaluation"))
        return loader

    def sample_policy(
        self,
        dataset: Dataset,
        config: RunConfig,
        judge_log: JudgeLog,
        rows: Collection[int] | None = None,
        is_greedy: bool = False,
    ) -> list[Group]:
        """Sample and judge responses to evaluation prompts, without changing the run. All processes must call this.

        Args:
            dataset: The evaluation prompts.
            config: The settings of a run with online sampling.
            judge_log: Receives what the judge logs.
            rows: The rows of `dataset` to sample for. By default, all of them.
            is_greedy: Whether to generate only the greedy response to each prompt.
        """
        args = self.trainer.args
        assert config.online is not None
        sampler = resolve("pair_sampler", "on_policy", candidates=config.evaluation_samples)
        online = dataclasses.replace(config.online, sampler=sampler, generator=resolve("generator", "local"))
        models = self._policy_for(dataset)
        usable = online.find_prompts(dataset, models, args.max_length)
        prompts = [prompt for prompt in usable if rows is None or prompt.number in rows]
        keeps_groups = is_greedy or config.groups is not None
        # Round 0 every time: the same random numbers make one evaluation comparable with the next.
        round = Round(models, args.seed, 0, args.beta, self.objective.scale, judge_log, keeps_groups=keeps_groups)
        rollout = online.open_greedy(round, prompts) if is_greedy else online.open(round, prompts)
        judge_state = calls.export_state(online.judge)
        judged = online.pair_up(round, prompts, [group for chunk in rollout(prompts) for group in chunk])
        if judge_state is not None:  # Training must go on as it would have without this evaluation.
            online.judge.instance.load_state_dict(judge_state)
        return judged

    def collect_row_results(self) -> AbstractContextManager[list[LossAndMargin]]:
        return self.objective.collect_row_results()

    def measure_rows(self, step: Step) -> Callable[[], list[LossAndMargin]]:
        """Collect each row's loss and margin from the step's passes. TRL's non-sigmoid losses need a pass per row."""
        losses = None if compat.has_sigmoid_loss(self.trainer.loss_types) else self._row_losses(step)
        results = step.passes.enter_context(self.collect_row_results())
        if not losses:
            return lambda: results
        return lambda: [(loss, margin) for loss, (_, margin) in zip(losses, results, strict=True)]

    def _settle_length_limit(self, config: RunConfig, prompts: Dataset) -> None:
        """Put the measured `max_new_tokens` into `config`, if it asks for that. A run measures only once."""
        if config.online is None:
            return
        args = self.trainer.args
        if not config.measures_length:
            checks.check_leaves_room_for_prompt(config.online.max_new_tokens, args.max_length)
            return
        if self._length_limit is None:
            models = self._policy_for(prompts)
            self._length_limit = measure_length_limit(models, prompts, config.online, args.max_length, args.seed)
        config.sampling = dataclasses.replace(config.online, max_new_tokens=self._length_limit)

    def _policy_for(self, dataset: Dataset) -> Models:
        trainer = self.trainer
        return self.models(ChatTokenizer(trainer.processing_class, compat.unwrap(trainer.model)).follow(dataset))

    def _check_can_evaluate(self, config: RunConfig) -> None:
        """Raise, before training starts, any error that the first evaluation would raise."""
        given = self.trainer.eval_dataset
        if given is None or config.groups is None:
            return
        self._check_has_no_compute_metrics(config)
        for dataset in given.values() if isinstance(given, dict) else [given]:
            if not (config.online and is_prompts_only(dataset)):
                group_rows(self.trainer, dataset, config)

    def _check_has_no_compute_metrics(self, config: RunConfig) -> None:
        if config.groups and self.trainer.compute_metrics is not None:
            raise CurriError(
                "compute_metrics expects the logits of pairs, but GroupCallback evaluates groups. Remove it; "
                "trainer.predict still gives the logits of the stored pairs."
            )

    def _serve_samples(self, feed: Feed, dataset: Dataset, config: RunConfig) -> None:
        """Make `feed` serve fresh on-policy responses to the prompts in `dataset`, with their mean reward."""
        assert config.online is not None
        judge_log = JudgeLog(self.trainer.state)
        judged = self.sample_policy(dataset, config, judge_log)
        self.sampled_evaluation = SampledEvaluation(dataset, self.trainer.state.global_step, judged)
        scored = [group for group in judged if group.is_scored]
        if not scored:
            raise CurriError(f"The {config.online.judge} scored no evaluation pair: it returned only None or NaN.")
        if unscored := len(judged) - len(scored):
            ranks.warn(
                f"{unscored:,} unscored evaluation pairs were left out, because the judge returned None or NaN. Other "
                "pairs replace them."
            )
        by_prompt = [fmean(group.rewards) for group in scored]
        metrics = judge_log.take_metrics() | {
            "curri/reward": summarise(judged)["reward"],
            "curri/reward_standard_error": pstdev(by_prompt) / math.sqrt(max(len(by_prompt) - 1, 1)),
        }
        filled = JudgedGroups([scored[index % len(scored)] for index in range(len(dataset))])
        examples = feed.examples(filled, self.trainer.args.seed, "evaluation")
        feed.serve(dataclasses.replace(examples, metrics=metrics))


def _with_sample_metrics(stock: Method, loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap `evaluation_loop`, to add the metrics that a loader of fresh samples carries."""
    output = stock(loader, *args, **kwargs)
    if isinstance(loader.dataset, Examples):
        prefix = kwargs.get("metric_key_prefix", "eval")
        output.metrics.update({f"{prefix}_{name}": value for name, value in loader.dataset.metrics.items()})
    return output
