"""Reads a dataset that has a `with_transform` function as the trainer does."""

from typing import Any

from datasets import Dataset, concatenate_datasets

from curri_plugins.base.text import IMAGE_COLUMNS
from curri_plugins.models.randomness import global_generators_seeded

# Rows for each call of the transform. It may load an image for each, so the number is small.
_ROWS_PER_READ = 64


def has_transform(dataset: Any) -> bool:
    return isinstance(dataset, Dataset) and dataset.format["type"] == "custom"


def apply_transform(dataset: Dataset, seed: int) -> Dataset:
    """Return `dataset` with the columns that its transform makes stored in it, if those include the prompt.

    Images and tensors are not stored. A random transform is drawn once, from `seed`.
    """
    if not has_transform(dataset):
        return dataset
    stored = dataset.with_format(None)
    with global_generators_seeded(seed):
        first = dataset[0]
        if not first.keys() & {"prompt", "messages"}:
            return dataset
        skipped = IMAGE_COLUMNS | {name for name in stored.column_names if name.endswith("_ids")}
        made: dict[str, list[Any]] = {name: [] for name in first if name not in skipped and _is_plain(first[name])}
        for start in range(0, len(dataset), _ROWS_PER_READ):
            batch = dataset[start : start + _ROWS_PER_READ]
            for name, values in made.items():
                values.extend(batch[name])
    # An empty column still tells the run that the prompts have images.
    for name in (first.keys() & IMAGE_COLUMNS).difference(stored.column_names):
        made[name] = [None] * len(dataset)
    transformed = Dataset.from_dict(made, on_mixed_types="use_json")
    others = [name for name in stored.column_names if name not in made]
    return concatenate_datasets([stored.select_columns(others), transformed], axis=1) if others else transformed


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
