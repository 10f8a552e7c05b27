"""Stores hashes of the prompts that a run trained on, so that an evaluation can check that its own are held out."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from curri_plugins import migrations
from curri_plugins.base import files
from curri_plugins.base.text import Text, plain_text

Hashes = NDArray[np.uint64]

_FILE = "prompts.safetensors"


def question_key(prompt: Text) -> int:
    """Return a hash of a prompt that ignores case, spacing, the system message, and plain or chat format."""
    return _hash(" ".join(_question(prompt).casefold().split()))


def hashes(prompts: Iterable[Text]) -> Hashes:
    return np.fromiter(map(question_key, prompts), np.uint64)


def count(dataset: Any) -> int:
    """Return the number of distinct prompts in a dataset."""
    return len(np.unique(hashes(dataset["prompt"]))) if "prompt" in dataset.column_names else len(dataset)


def write(folder: Path, trained: Hashes, is_resumed: bool) -> None:
    """Write a run's index. A resumed run adds to it, since the model has also seen the earlier prompts."""
    if is_resumed and (folder / _FILE).exists():
        trained = np.concatenate([trained, load_file(folder / _FILE)["hashes"]])
    with files.replacing(folder / _FILE) as scratch:
        save_file({"hashes": np.unique(trained)}, scratch, metadata={"version": str(files.FORMAT_VERSION)})


def count_trained_on(folder: Path, prompts: Sequence[Text]) -> int:
    """Return how many of `prompts` the run whose `_curri` folder is `folder` trained on."""
    is_indexed = (folder / _FILE).exists()
    trained = load_file(folder / _FILE)["hashes"] if is_indexed else hashes(migrations.logged_prompts(folder))
    as_typed = np.array([_hash(migrations.indexed_prompt(_question(prompt))) for prompt in prompts], np.uint64)
    return int((np.isin(hashes(prompts), trained) | np.isin(as_typed, trained)).sum())


def _question(prompt: Text) -> str:
    return plain_text(prompt if isinstance(prompt, str) else [turn for turn in prompt if turn.get("role") != "system"])


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
