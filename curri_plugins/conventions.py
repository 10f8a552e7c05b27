"""What the stored formats differ in, beyond their files. A resumed run keeps the conventions that it began with."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Conventions:
    """How data becomes rows and labels. The defaults are today's."""

    reads_history: bool = True
    """History columns and messages that a cell holds as text are read, and a sheet's prompts are trimmed."""
    splits_by_data_seed: bool = True
    reads_context: bool = True
    """A column of plain-text context is part of the prompt, and a tool call's arguments are parsed."""
    joins_spellings: bool = True
    """Prompts that differ only in case or spacing are held out together."""
    label_wins: bool = True
    """Where a pair's scores contradict its label."""
    fits_reward_inputs: bool = True
    """A plain prompt reaches a reward model or its server in the form that the model was trained on."""
    continues_initialised_adapter: bool = True
    """An adapter such as PiSSA is trained further without changing the base weights a second time."""
    pairs: str = "auto"
    pairs_of_stored_recipe: str | None = None
    """It also holds where groups are asked for."""
    quoting: str = "auto"

    @classmethod
    def of_format(cls, version: int) -> Self:
        if version >= 3:
            return cls()
        return cls(
            reads_history=version > 1,
            splits_by_data_seed=version > 1,
            reads_context=False,
            joins_spellings=False,
            label_wins=False,
            fits_reward_inputs=False,
            continues_initialised_adapter=False,
            pairs="top",
            pairs_of_stored_recipe="top",
            quoting="csv",
        )
