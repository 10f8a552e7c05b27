"""Samples and scores responses to held-out prompts, in online DPO and in GRPO and RLOO, without changing the run."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from datasets import Dataset

from curri_plugins.base import ranks
from curri_plugins.base.reward_change import Measurement, PromptResult
from curri_plugins.base.seeds import derive_seed
from curri_plugins.base.text import plain_text
from curri_plugins.curriculum.signal import finite
from curri_plugins.judges.resolve import JudgeLog
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights import sharding
from curri_plugins.plugins.resolve import distinct_names
from curri_plugins.sampling.groups import Group
from curri_plugins.training import compat
from curri_plugins.training.compat import Method
from curri_plugins.training.component import RunContext
from curri_plugins.training.features.grpo import model_copy, total_rewards

if TYPE_CHECKING:
    from curri_plugins.training.dpo_adapter import DPOAdapter


class HeldOutSampler(Protocol):
    """Samples from the policy as it is now, with the same random seeds in every call."""

    samples: int
    """The number of responses that are sampled for each prompt."""
    greedy_obstacle: str | None
    """What keeps the sampler from decoding greedily, if anything."""

    def sample(self, rows: Sequence[int], is_greedy: bool = False) -> Measurement:
        """Return the results for these rows of the dataset. All processes must call this, and get the same."""


class OnlineSampler:
    """The sampler of online DPO. It gives the same responses as an evaluation by the trainer."""

    greedy_obstacle: str | None = None

    def __init__(self, run: RunContext, dataset: Dataset) -> None:
        self._run = run
        self._adapter = cast("DPOAdapter", run.adapter)
        self._dataset = dataset
        self.samples = run.config.evaluation_samples

    def sample(self, rows: Sequence[int], is_greedy: bool = False) -> Measurement:
        run = self._run
        groups = self._adapter.sample_policy(self._dataset, run.config, JudgeLog(run.state), set(rows), is_greedy)
        return as_measurement(groups)


class _Response(NamedTuple):
    """A completion of GRPO or RLOO. A missing reward is NaN."""

    prompt: str
    text: str
    total: float
    by_function: list[float]


class TrainerSampler:
    """The sampler of GRPO and RLOO. It runs the trainer's own generation and reward functions, as an evaluation does.

    So tools, environments, vLLM and a `rollout_func` all work. Its batches are no larger than those of training.
    """

    def __init__(self, run: RunContext, dataset: Dataset) -> None:
        self._run = run
        self._trainer = trainer = run.trainer
        self._dataset = trainer._remove_unused_columns(dataset, description="Evaluation")
        fills_batches = run.args.generation_batch_size % trainer.num_generations_eval == 0
        self.samples: int = trainer.num_generations_eval if fills_batches else trainer.num_generations
        self.greedy_obstacle: str | None = None
        if getattr(trainer, "rollout_func", None):
            self.greedy_obstacle = "rollout_func"
        elif not compat.runs_trls_code(trainer, "_generate_single_turn"):
            self.greedy_obstacle = f"the _generate_single_turn of {type(trainer).__name__}"

    def sample(self, rows: Sequence[int], is_greedy: bool = False) -> Measurement:
        count = 1 if is_greedy else self.samples
        repeated = np.repeat(rows, count)
        size = self._run.args.generation_batch_size
        # Each process needs as many rows as the others, and a reward function may expect whole groups.
        multiple = math.lcm(self.samples, ranks.count())
        responses: list[_Response] = []
        with self._evaluating(count):
            for start in range(0, len(repeated), size):
                batch = repeated[start : start + size]
                filled = np.resize(batch, math.ceil(len(batch) / multiple) * multiple)
                own = filled.reshape(ranks.count(), -1)[ranks.index()].tolist()
                seed = derive_seed(self._run.args.seed, "held-out reward", start, model_copy(self._run.args))
                with global_generators_seeded(seed), self._decoding(seed, is_greedy):
                    responses += self._generate_and_score(own)[: len(batch)]
        starts = range(0, len(responses), count)
        return {row: self._result(responses[start : start + count]) for row, start in zip(rows, starts, strict=False)}

    def _generate_and_score(self, rows: Sequence[int]) -> list[_Response]:
        """Run the trainer's method on this process's rows, and return the responses of all processes."""
        trainer = self._trainer
        responses: list[_Response] = []

        def calculate(stock: Method, inputs: Any, prompts: Any, completions: Any, *args: Any, **kwargs: Any) -> Any:
            returned = stock(inputs, prompts, completions, *args, **kwargs)
            by_function = returned.detach().float().cpu()
            totals = total_rewards(trainer, by_function).masked_fill(by_function.isnan().all(1), torch.nan)
            own = [(_shown(prompt), _shown(text)) for prompt, text in zip(prompts, completions, strict=True)]
            texts = itertools.chain.from_iterable(ranks.gather(own))
            for (prompt, text), total, rewards in zip(texts, totals.tolist(), by_function.tolist(), strict=True):
                responses.append(_Response(prompt, text, total, rewards))
            return returned

        trainer.model.eval()  # For each batch, since continuous batching leaves the model in training mode.
        with ExitStack() as stack:
            stack.enter_context(compat.wrapped(trainer, "_calculate_rewards", calculate))
            # Early releases have a fixed list of environments, and need exactly one for each row.
            if environments := getattr(trainer, "environments", None):
                stack.enter_context(compat.replaced(trainer, environments=environments[: len(rows)]))
            trainer._generate_and_score_completions(trainer.data_collator([self._dataset[row] for row in rows]))
        return responses

    def _result(self, responses: Sequence[_Response]) -> PromptResult:
        scored = [(response.total, response.text) for response in responses if math.isfinite(response.total)]
        names = distinct_names(self._trainer.reward_func_names)
        columns = zip(*(response.by_function for response in responses), strict=True)
        return PromptResult.of(responses[0].prompt, scored, dict(zip(names, map(finite, columns), strict=False)))

    @contextmanager
    def _evaluating(self, num_generations: int) -> Iterator[None]:
        """Set the trainer up for sampling, and afterwards undo all that training or its logs could notice."""
        run, trainer = self._run, self._trainer
        if run.best_step is not None and trainer.use_vllm:
            trainer._last_loaded_step = -1  # The weights were replaced, and TRL sends them to vLLM once per step.
        with ExitStack() as stack:
            stack.callback(sharding.parameters, run.model)  # Reshard what the last forward pass left gathered.
            stack.callback(trainer.model.train, trainer.model.training)
            for function in filter(_has_state, trainer.reward_funcs):
                stack.callback(function.load_state_dict, copy.deepcopy(function.state_dict()))
            stack.enter_context(torch.no_grad())
            stack.enter_context(compat.metrics_set_aside(trainer))
            # Without a KL term, the trainer skips the reference's forward pass.
            stack.enter_context(compat.replaced(trainer, num_generations_eval=num_generations, beta=0.0))
            batch_size = run.args.per_device_train_batch_size
            stack.enter_context(compat.replaced(run.args, per_device_eval_batch_size=batch_size, report_to=[]))
            yield

    def _decoding(self, seed: int, is_greedy: bool) -> AbstractContextManager[None]:
        """Return a context in which the trainer's sampler follows `seed`, or takes the most likely token."""
        trainer = self._trainer
        greedy = {"top_k": 1} if is_greedy else {}
        if not trainer.use_vllm:
            return compat.replaced(trainer.generation_config, **greedy)
        options = {
            name: value for name, value in trainer.vllm_generation.generation_kwargs.items() if name not in greedy
        }
        if trainer.vllm_mode == "server":  # Without a seed, the server would use up the random numbers of training.
            options["seed"] = seed % 2**31
        return compat.replaced(trainer.vllm_generation, generation_kwargs=options, **greedy)


def as_measurement(groups: Sequence[Group]) -> Measurement:
    """Convert the judged groups of online DPO."""
    return {
        group.row: PromptResult.of(
            plain_text(group.prompt),
            list(zip(group.rewards, (response.text for response in group.scored), strict=True)),
            group.rewards_by_judge or {},
        )
        for group in groups
    }


def _shown(text: Any) -> str:
    """Return a prompt or a completion as plain text. A tool's output may hold a credential, which is removed."""
    return compat.redact_secrets(plain_text(text))


def _has_state(function: Any) -> bool:
    is_model = isinstance(function, torch.nn.Module)
    return not is_model and hasattr(function, "state_dict") and hasattr(function, "load_state_dict")
