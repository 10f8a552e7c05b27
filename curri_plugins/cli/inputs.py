"""What the commands read: a configuration, and data."""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

import datasets

from curri_plugins.cli.flags import DATA, given, load_yaml
from curri_plugins.data.preferences import load_preferences
from curri_plugins.data.prompts import online_dataset
from curri_plugins.data.readers.pairs import is_in_trls_format
from curri_plugins.data.sources import looks_like_hub_name
from curri_plugins.errors import CurriError, check_number
from curri_plugins.seeds import digest, stream


def read_config(options: argparse.Namespace) -> dict[str, Any]:
    config = load_yaml(Path(options.config).read_bytes(), options.config) if "config" in options else {}
    if not isinstance(config, dict):
        raise CurriError(f"{options.config} must map flags to their values, one a line.")
    return config


def fill_in(options: argparse.Namespace, values: dict[str, Any]) -> None:
    """The command line comes first."""
    vars(options).update({name: value for name, value in values.items() if name not in options and value is not None})


def read_data(name: str, split: str | None, options: argparse.Namespace, **loading: Any) -> Any:
    """Pairs; or prompts, with a judge to sample for."""
    path = Path(name).expanduser()
    is_saved = any(path.glob("state.json")) or any(path.glob("dataset_dict.json"))
    is_hub_name = not path.exists() and looks_like_hub_name(name)
    if any(loading.values()) or is_hub_name or (path.is_dir() and not is_saved and not any(path.glob("*.[ct]sv*"))):
        return convert(_load_as_trl_does(name, split or "train", **loading), None, options, is_trls=True)
    return convert(name, split, options, is_trls=False)


def convert(source: Any, split: str | None, options: argparse.Namespace, is_trls: bool) -> Any:
    """What `trl dpo` could have loaded and trained on is left as it is."""
    ours = given(options, *DATA)
    if is_trls and not ours and "judge" not in options and is_in_trls_format(next(iter(source), {})):
        return source
    if "judge" not in options:
        return load_preferences(source, split=split, **reading(options))
    if unused := sorted(ours.keys() & {"pairs", "reader", "keep"}):
        raise CurriError(f"Online sampling uses only the prompts, so --{unused[0]} has no effect. Remove it.")
    return online_dataset(source, split=split, **ours)


def reading(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `load_preferences`. A column that another flag names is kept."""
    scorers = [spec for spec in given(options, "prompt_scorer", "pair_scorer").values() if isinstance(spec, dict)]
    named = [*(spec["column"] for spec in scorers if "column" in spec), *given(options, "label_column").values()]
    keep = getattr(options, "keep", [])
    return given(options, *DATA) | {"keep": [*([keep] if isinstance(keep, str) else keep), *named]}


def with_prompts(dataset: Any) -> Any:
    """The prompt column that TRL would make."""
    if not isinstance(dataset, datasets.Dataset):
        raise CurriError("--test_size cannot split a streaming data set. Remove one of the two.")
    return dataset if "prompt" in dataset.column_names else dataset.map(import_module("trl").extract_prompt)


def _load_as_trl_does(name: str, split: str, config: str | None = None, streaming: bool = False) -> Any:
    try:
        splits = datasets.load_dataset(name, name=config, streaming=streaming)
    except Exception as error:  # The hub's client has many kinds, and no common base.
        raise CurriError(f"{name!r} is no file, and could not be loaded as a data set: {error}") from error
    if split not in splits:
        raise CurriError(f"{name} has the splits {list(splits)}, but not {split!r}. Choose one of them.")
    return splits[split]


def hold_out(dataset: Any, share: float, seed: int) -> tuple[Any, Any]:
    """The rows to train on, and the others. Conversations that begin alike stay on one side."""
    check_number("test_size", share, 0, 1, above=True)
    dataset = with_prompts(dataset)
    openings = [digest(_opening(prompt)) for prompt in dataset["prompt"]]
    distinct = sorted(set(openings))
    held = set(stream(seed, "hold out").permutation(distinct)[: max(1, round(share * len(distinct)))].tolist())
    if len(held) == len(distinct):
        raise CurriError(f"--test_size {share} leaves none of the {len(distinct)} prompts to train on. Lower it.")
    sides = ([row for row, opening in enumerate(openings) if (opening in held) == side] for side in (False, True))
    training, test = (dataset.select(rows).flatten_indices() for rows in sides)
    return training, test


def _opening(prompt: Any) -> Any:
    if isinstance(prompt, str):
        return prompt.partition("\n\nAssistant:")[0]
    return next((message for message in prompt if message["role"] == "user"), prompt)
