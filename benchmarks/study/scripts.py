"""What a user would run on a task: a script with TRL alone, or `curri train` with no settings."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import DPOConfig, DPOTrainer

from benchmarks.study import distance, protocol, puzzles, running, verifiable
from curri_plugins import HealthCallback, load_preferences
from curri_plugins.base import files
from curri_plugins.cli.main import main as curri
from curri_plugins.evaluation.comparing import arms
from curri_plugins.evaluation.comparing.arms import Arm
from curri_plugins.evaluation.comparing.search import Parameters
from curri_plugins.plugins import calls
from curri_plugins.recipes.settings import SWITCHES

_ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}


@dataclass(frozen=True)
class Stored:
    """The script is DPO on stored pairs."""

    task: protocol.Task
    pairs: str
    """The pairing that is the better baseline."""
    new_tokens: int

    @property
    def search(self) -> protocol.Settings:
        return self.task.search

    @property
    def first_trial(self) -> Parameters:
        return {"learning_rate": self.task.config["learning_rate"], "beta": self.task.config["beta"], "length": 1}

    def prepare(self, folder: Path, public_data: Path) -> None:
        """Its split is that of the task's other arms."""
        held_out = arms.split_by_prompt(Arm("config", running.prepare(self.task, folder, public_data)))
        parts = {"validation": held_out.validation.questions, "test": held_out.test.questions}
        prompts = {name: [each.row["prompt"] for each in questions] for name, questions in parts.items()}
        files.write_json(folder / "held_out.json", prompts)
        taken = {*prompts["validation"], *prompts["test"]}
        rows = files.read_lines(folder / "data.jsonl")
        files.write_lines(folder / "training.jsonl", [row for row in rows if row["prompt"] not in taken])

    def script(self, folder: Path, parameters: Parameters | None, seed: int, output: str) -> files.Record:
        """With no `parameters`, it has TRL's defaults, and each prompt's best response against its worst."""
        began, settings, config = time.perf_counter(), self._limits, self.task.config
        if parameters:
            settings |= {name: parameters[name] for name in ("learning_rate", "beta")}
            settings |= {"max_steps": round(parameters["length"] * config["max_steps"])}
            settings |= {"per_device_train_batch_size": config["per_device_train_batch_size"]}
        rows = load_preferences(folder / "training.jsonl", self.pairs if parameters else "best_worst")
        args = DPOConfig(output, seed=seed, save_strategy="no", **_ON_A_CPU, **settings)
        health = [HealthCallback(every=10**9)] if seed else []
        trainer = DPOTrainer(str(folder / "model"), args=args, train_dataset=rows, callbacks=health)
        trainer.train()
        seconds = time.perf_counter() - began - sum(each.monitor.seconds for each in health)
        return self._measure(folder, trainer.model, seed) | {"seconds": seconds, "warned": _warned(output)}

    def command(self, folder: Path, seed: int, output: str, **flags: Any) -> files.Record:
        found = _curri_train(folder, seed, output, self._limits | flags)
        return self._measure(folder, _load(output), seed) | found

    def at_start(self, folder: Path, seed: int = 1) -> list[float]:
        return self._measure(folder, _load(folder / "model"), seed)["values"]

    @property
    def _limits(self) -> protocol.Settings:
        """They define the task."""
        return {name: value for name, value in self.task.config.items() if name == "max_length"}

    def _measure(self, folder: Path, model: Any, seed: int) -> files.Record:
        start, prompts = folder / "model", files.read_json(folder / "held_out.json")["test" if seed else "validation"]
        tokenizer = AutoTokenizer.from_pretrained(start)
        set_seed(0)
        return {
            "values": self.task.metric(str(start))(model.eval(), tokenizer, prompts),
            "kl": distance.kl(model, _load(start), tokenizer, prompts, self.new_tokens),
            "responses": sum(len(row["responses"]) for row in files.read_lines(folder / "training.jsonl")),
        }


@dataclass(frozen=True)
class Online:
    """The script is GRPO, and `curri train` gets the reward as its judge."""

    task: verifiable.Task

    @property
    def search(self) -> protocol.Settings:
        return {"learning_rate": (5e-5, 5e-3), "beta": (1,), "length": (0.5, 1)}  # GRPO keeps TRL's β of 0.

    @property
    def first_trial(self) -> Parameters:
        return {"learning_rate": 5e-4, "beta": 1, "length": 1}

    def prepare(self, folder: Path, public_data: Path) -> None:
        self.task.prepare(folder / "model")
        files.write_lines(folder / "training.jsonl", self.task.rows()["train"])

    def script(self, folder: Path, parameters: Parameters | None, seed: int, output: str) -> files.Record:
        """With no `parameters`, it has TRL's learning rate."""
        given = parameters or {"learning_rate": 1e-6, "length": 1}
        job = verifiable.Job("grpo", given["learning_rate"], 0.0, seed, given["length"])
        return verifiable.train(self.task, folder, job, output) | {"warned": []}

    def command(self, folder: Path, seed: int, output: str, **flags: Any) -> files.Record:
        found = _curri_train(folder, seed, output, {"judge": f"{puzzles.__name__}:is_right"} | flags)
        return verifiable.measure(self.task, folder, _load(output), "test" if seed else "validation") | found

    def at_start(self, folder: Path, seed: int = 1) -> list[float]:
        split = "test" if seed else "validation"
        return verifiable.measure(self.task, folder, _load(folder / "model"), split)["values"]


def _curri_train(folder: Path, seed: int, output: str, settings: protocol.Settings) -> files.Record:
    """Run the command. Return its seconds from reading the file to saving the model, its warnings and judge calls."""
    given = {"model_name_or_path": folder / "model", "dataset_name": folder / "training.jsonl", "output_dir": output}
    flags = [_as_flag(name, value) for name, value in (given | {"seed": seed} | _ON_A_CPU | settings).items()]
    began = time.perf_counter()
    with mock.patch.object(calls, "judge", wraps=calls.judge) as judge:
        if curri(["train", *flags]):
            raise RuntimeError(f"curri train failed: {' '.join(flags)}")
    found = {"seconds": time.perf_counter() - began, "warned": _warned(output)}
    return found | {"responses": sum(len(call.args[2]) for call in judge.call_args_list)} if judge.called else found


def _as_flag(name: str, value: Any) -> str:
    if name in SWITCHES:
        return f"--{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


def _load(folder: Path | str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder)


def _warned(output: str) -> Sequence[str]:
    path = Path(output, files.RUN_FOLDER, "events.jsonl")
    return [event["check"] for event in (files.read_lines(path) if path.exists() else ()) if "check" in event]
