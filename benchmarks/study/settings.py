"""The three tasks' sizes. The defaults suit two CPU cores."""

import json
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from curri_plugins.errors import CurriError, check_choice, check_count, check_number, suggest


@dataclass(frozen=True, kw_only=True)
class Settings:
    final_splits: ClassVar[list[str]] = ["test"]

    learning_rates: tuple[float, ...]
    tuning_seeds: int = 1
    seeds: int = 5
    beta: float = 0.1
    batch_size: int = 8
    accumulation_steps: int = 1
    """Into how many parts a batch is divided."""
    lora_rank: int = 8
    """0 trains every weight."""
    packing: bool = True
    dtype: str = "float32"
    prompt_tokens: int
    response_tokens: int
    complexity_samples: int = 10
    kl_batches: int = 2

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                check_count(field.name, value, least=int(field.name != "lora_rank"))
            elif field.type is float:
                check_number(field.name, value, above=True)
            elif field.type is bool and not isinstance(value, bool):
                raise CurriError(f"{field.name}={value!r} must be true or false.")
        check_choice("dtype", self.dtype, ("float32", "bfloat16"))
        if not isinstance(self.learning_rates, tuple | list) or not self.learning_rates:
            raise CurriError("learning_rates must be a list, as in learning_rates=[1e-4,3e-4].")
        for rate in self.learning_rates:
            check_number("learning_rates", rate, above=True)
        if self.batch_size % self.accumulation_steps:
            raise CurriError(f"accumulation_steps={self.accumulation_steps} must divide batch_size={self.batch_size}.")


@dataclass(frozen=True, kw_only=True)
class Judged(Settings):
    """Every arm has 2 · `rounds` responses to each of `prompts` judged: all at the start, or two a round."""

    prompts: int
    held_out_prompts: int
    """For validation, and as many for the test."""
    rounds: int = 3
    epochs: int = 2
    """Of a round."""
    temperature: float = 0.7
    """Of the responses that are trained on. Evaluation is of the policy itself, at temperature 1."""
    snapshots: int
    """How often a run is measured, for its curve of reward against KL."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs % 2 or self.prompts % (2 * self.batch_size):
            raise CurriError(
                "Some arms take half the epochs, and some half the prompts. To keep steps and judge calls equal, make "
                f"epochs={self.epochs} even, and prompts={self.prompts} a multiple of {2 * self.batch_size}."
            )


@dataclass(frozen=True, kw_only=True)
class Solvable(Judged):
    # It costs little here, and lets new arms be compared on ten seeds without a look at the test.
    final_splits: ClassVar[list[str]] = ["validation", "test"]

    learning_rates: tuple[float, ...] = (3e-4, 6e-4, 1.2e-3, 2.4e-3)
    tuning_seeds: int = 4
    seeds: int = 10
    batch_size: int = 16
    lora_rank: int = 0
    packing: bool = False
    prompt_tokens: int = 3
    response_tokens: int = 3
    prompts: int = 192
    held_out_prompts: int = 64
    snapshots: int = 6
    reward_spread: float = 0.4
    """The standard deviation of the reward, over all responses."""


@dataclass(frozen=True, kw_only=True)
class Generation(Judged):
    model: str = "distilbert/distilgpt2"
    data: str | None = None
    """Prompts, as for `online_dataset`. By default, openings of reviews."""
    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    fluency_model: str = "openai-community/gpt2"
    learning_rates: tuple[float, ...] = (3e-4, 6e-4, 1.2e-3, 2.4e-3)
    prompt_tokens: int = 4
    response_tokens: int = 8
    batch_size: int = 6
    prompts: int = 36
    held_out_prompts: int = 64
    samples: int = 2
    """For each held-out prompt."""
    snapshots: int = 3


@dataclass(frozen=True, kw_only=True)
class Preferences(Settings):
    model: str = "EleutherAI/pythia-14m"
    data: str | None = None
    """Ranked responses, as for `load_preferences`."""
    judge: str | None = None
    """With one, the test also gives a win rate."""
    learning_rates: tuple[float, ...] = (1e-4, 3e-4, 1e-3)
    prompt_tokens: int = 32
    response_tokens: int = 64
    trim_vocabulary: bool = True
    """To the tokens of the data."""
    accumulation_steps: int = 4
    complexity_tokens: int = 16
    epochs: int = 1
    """Over the `top` pairs. It sets the steps of every arm."""
    validation_share: float = 0.15
    test_share: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is None:
            raise CurriError("The task preferences needs ranked responses. Give --rankings, or other --tasks.")
        if self.judge and self.trim_vocabulary:
            raise CurriError("A model that answers for a judge needs all its words. Set trim_vocabulary=false.")


TASKS: dict[str, type[Settings]] = {"solvable": Solvable, "generation": Generation, "preferences": Preferences}


def configure(task: str, changes: dict[str, Any], assignments: list[str]) -> Settings:
    """An assignment is `name=value`, with the value in JSON or else a word."""
    for name, _, text in (assignment.partition("=") for assignment in assignments):
        try:
            changes[name] = json.loads(text)
        except ValueError:
            changes[name] = text
    known = [field.name for field in fields(TASKS[task])]
    if unknown := [name for name in changes if name not in known]:
        raise CurriError(f"The task {task} has no setting {unknown[0]!r}; see --tasks. {suggest(unknown[0], known)}")
    return TASKS[task](**changes)
