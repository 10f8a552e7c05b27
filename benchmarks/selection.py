"""What the selector `learnability` costs in a GRPO run of the study's two-layer model, whose steps are very short."""

import random
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.study import puzzles
from benchmarks.workload import Workload
from curri_plugins import CurriculumCallback
from curri_plugins.training.features.curriculum import Selection
from curri_plugins.training.run import Run

_WARM_UP, _STEPS = 5, 100


def grpo(workload: Workload, rows: int) -> dict[str, Any]:
    dataset = Dataset.from_list(puzzles.lists(rows, random.Random(0)))
    dataset = dataset.add_column("prompt_complexity", [*map(len, dataset["answer"])])
    spent, marks = list[float](), list[float]()

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began, result = time.perf_counter(), method(*args)
            spent.append((time.perf_counter() - began) * bool(marks))
            return result

        return call

    def mark_time(step: int) -> None:
        if step in (_WARM_UP, _WARM_UP + _STEPS):
            marks.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        puzzles.prepare_sorter(Path(folder, "model"))
        with (
            mock.patch.object(Selection, "select", timed(Selection.select)),
            mock.patch.object(Run, "after_optimizer_step", timed(Run.after_optimizer_step)),
        ):
            _trainer(folder, dataset, _WARM_UP + _STEPS, mark_time, CurriculumCallback()).train()
        added = _bytes_held(folder, dataset, CurriculumCallback()) - _bytes_held(folder, dataset)
    return {"seconds": marks[1] - marks[0], "work": _STEPS, "selecting": sum(spent), "bytes_a_prompt": added / rows}


def _bytes_held(folder: str, dataset: Dataset, *callbacks: Any) -> int:
    """By Python and NumPy, after a step."""
    held = list[int]()
    trainer = _trainer(folder, dataset, 1, lambda step: held.append(tracemalloc.get_traced_memory()[0]), *callbacks)
    tracemalloc.start()
    trainer.train()
    tracemalloc.stop()
    return held[0]


def _trainer(folder: str, dataset: Dataset, steps: int, after_step: Callable[[int], Any], *callbacks: Any) -> Any:
    class After(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            after_step(state.global_step)

    sizes = {"per_device_train_batch_size": 64, "num_generations": 4, "max_completion_length": 11, "max_steps": steps}
    args = GRPOConfig(f"{folder}/out", bf16=False, gradient_checkpointing=False, save_strategy="no", **sizes)
    return GRPOTrainer(f"{folder}/model", puzzles.is_right, args, dataset, callbacks=[*callbacks, After()])
