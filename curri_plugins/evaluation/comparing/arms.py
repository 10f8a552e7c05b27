"""Builds the arms of a comparison, and the training, validation and test splits that they share."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from datasets import Dataset
from pydantic import Field

from curri_plugins.base.checks import check
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import IMAGE_COLUMNS
from curri_plugins.evaluation.questions import PAIRING, HeldOut, as_question
from curri_plugins.recipes import builder, config, defaults, inputs
from curri_plugins.recipes.settings import DATA, GROUPS, HEALTH, ONLINE, TRAINING, wants_groups

Settings = dict[str, Any]
Arms = Sequence[Any] | Mapping[str, Mapping[str, Any]]

_PRESETS = ("config", "stock", "stock_best_worst", "stock_all_pairs", "groups", "target_kl")

# The settings that no arm may change, since they decide the initial model, the held-out prompts and which runs count.
_SHARED_SETTINGS = (
    "model_name_or_path",
    "model_revision",
    "dataset_name",
    "dataset_config",
    "dataset_train_split",
    "datasets",
    "columns",
    "reader",
    "chat",
    "encoding",
    "quoting",
    "count_from",
    "chat_template_kwargs",
    "test_size",
    "max_kl",
    "seed",
    "data_seed",
    "no_health",
)

# A value of `resample_every`, in epochs, that is so large that a run samples only once.
_ONE_ROUND = 10**6

# The trainer settings that every run of a comparison gets, whatever its arm says.
_RUN_OVERRIDES = {
    "save_total_limit": 1,
    "save_only_model": False,
    "eval_strategy": "no",
    "load_best_model_at_end": False,
    "metric_for_best_model": None,
    "eval_on_start": False,
    "push_to_hub": False,
    "report_to": "none",
    "disable_tqdm": True,
}

# The default share of prompts in the test split. The validation split has the same size.
_TEST_SIZE = 0.2

# The upper bound on the number of prompts in each held-out split.
_MAX_PROMPTS = 2000

# The lower bound on the number of prompts in each held-out split.
_MIN_PROMPTS = 2


@dataclass(frozen=True)
class Arm:
    """One of the configurations that are compared."""

    name: str
    settings: Settings
    """A complete configuration for `curri train`."""
    is_stock: bool = False
    """Whether the arm trains with none of our methods."""

    @property
    def is_steered(self) -> bool:
        """Whether a KL target sets the arm's learning rate."""
        return "target_kl" in self.settings

    def trials(self, wanted: int) -> int:
        """Return the number of trials to run. An arm with a KL target tries only its own settings."""
        return min(wanted, 1) if self.is_steered else wanted

    def with_default_epochs(self, rows: Any) -> Self:
        """Return the arm with the number of epochs that `curri train` would choose for `rows`."""
        if not self.is_steered or "num_train_epochs" in self.settings or "max_steps" in self.settings:
            return self
        epochs = defaults.epochs_with_target(self.recipe().options, rows)
        return replace(self, settings=self.settings | {"num_train_epochs": epochs}) if epochs else self

    def recipe(self, **changes: Any) -> config.Recipe:
        """Parse the arm's settings, with `changes` applied, as `curri train` would."""
        saving = {} if self.settings.get("save_strategy", "steps") == "steps" else {"save_strategy": "no"}
        settings = self.settings | _RUN_OVERRIDES | saving | changes
        options = argparse.Namespace(argv=[], others=[])
        config.take_ours(options, settings)
        parser, launcher = config.parser_for(defaults.trl_defaults(options) | settings)
        asks_for_launch = launcher and launcher != config.parser_for({})[1]
        if asks_for_launch or settings.get("deepspeed") or settings.get("fsdp"):
            raise CurriError("Each run of a comparison has one device. Remove the settings for a launcher or sharding.")
        try:
            return config.Recipe.parse(parser, options)
        except ValueError as error:
            raise CurriError(f"The arm {self.name!r}: {error}") from error


@dataclass(frozen=True)
class Splits:
    """The split of the data by prompt, which is the same for every arm."""

    validation: HeldOut
    test: HeldOut
    openings: frozenset[int]
    """The keys of the validation and test prompts, which no arm trains on."""
    training_prompts: int

    def training_rows(self, arm: Arm) -> Dataset:
        rows = _read_dataset(arm)
        rows = inputs.select(rows, (key not in self.openings for key in _keys(rows)))
        if not len(rows):
            raise CurriError(f"The arm {arm.name!r} has no rows left to train on. Loosen its filters.")
        return rows


def build_arms(base: Settings, specs: Arms) -> list[Arm]:
    """Return the arms that `specs` describe. An arm whose name is taken gets a numbered suffix."""
    arms: dict[str, Arm] = {}
    if isinstance(specs, str | Mapping):
        specs = [specs]
    for spec in specs:
        for arm in _arms_of(base, spec):
            if not re.fullmatch(r"\w[\w.+-]{0,59}", arm.name) or arm.name == "winner":
                raise CurriError(f"{arm.name!r} cannot name an arm. Use letters, digits and _, and not 'winner'.")
            if changed := [name for name in _SHARED_SETTINGS if arm.settings.get(name) != base.get(name)]:
                raise CurriError(
                    f"The arm {arm.name!r} changes {changed[0]}, which all must share. Set it in the config."
                )
            candidates = (arm.name, *(f"{arm.name}_{number}" for number in range(2, len(arms) + 2)))
            name = next(name for name in candidates if name not in arms)
            arms[name] = Arm(name, arm.settings, arm.is_stock)
    if len(arms) < 2:
        raise CurriError("A comparison needs two arms or more, as in --arms stock config.")
    return list(arms.values())


def split_by_prompt(base: Arm) -> Splits:
    """Split the data by prompt into training, validation and test.

    The test prompts are the first ones that `curri train --test_size` would hold out, and the same number of prompts is
    used for validation. Filters do not apply to either, because an arm must not choose its own test data.
    """
    settings = {
        name: value for name, value in base.settings.items() if name not in (*GROUPS, "listwise", "pairs", "filters")
    }
    is_online = bool(settings.get("judge"))
    if not is_online:
        settings["pairs"] = PAIRING
    dataset = _read_dataset(Arm(base.name, settings))
    args = base.recipe().args
    share = settings.get("test_size") or _TEST_SIZE
    check("test_size", share, Annotated[float, Field(gt=0, le=0.4)])
    seed = args.seed if args.data_seed is None else args.data_seed
    order = inputs.shuffled(openings := inputs.openings(dataset), seed)
    size = min(max(_MIN_PROMPTS, round(share * len(order))), _MAX_PROMPTS)
    if len(order) <= 2 * size:
        raise CurriError(f"{len(order)} prompts are too few to split into training, validation and test. Add more.")
    parts = [
        inputs.select(dataset, map(set(order[start : start + size]).__contains__, openings)) for start in (0, size)
    ]
    test, validation = (_held_out(rows, not is_online) for rows in parts)
    held_out_keys = frozenset(key for rows in parts for key in _keys(rows))
    return Splits(validation, test, held_out_keys, training_prompts=len(order) - 2 * size)


def digest_rows(rows: Dataset) -> str:
    return digest([digest(batch) for batch in rows.with_format(None).iter(4096)])


def _arms_of(base: Settings, spec: Any) -> list[Arm]:
    """Return the arms of one preset, comma-separated list, YAML file or dict.

    A file or a dict holds changes to `base`. A value of None removes that setting.
    """
    if isinstance(spec, str) and "," in spec and not Path(spec).is_file():
        return [arm for part in spec.split(",") for arm in _arms_of(base, part.strip())]
    if spec in _PRESETS:
        return [_preset(base, spec)]
    if isinstance(spec, str | os.PathLike) and Path(spec).is_file():
        spec = {Path(spec).stem: config.load_config(spec)}
    if not isinstance(spec, Mapping):
        raise CurriError(f"The arm {spec!r} is neither a preset nor a file. {suggest(spec, _PRESETS)}")
    if not all(isinstance(changes, Mapping | None) for changes in spec.values()):
        raise CurriError("Give each arm a name and its changes, as in {soft: {labels: soft}}.")
    return [Arm(str(name), _with_changes(base, config.load_config(changes or {}))) for name, changes in spec.items()]


def _with_changes(base: Settings, changes: Settings) -> Settings:
    return {name: value for name, value in (base | changes).items() if value is not None or name not in changes}


def _preset(base: Settings, name: str) -> Arm:
    if name == "config":
        return Arm(name, base)
    if name == "target_kl":
        return Arm(name, {"target_kl": "auto"} | base)
    kept = (*DATA, *HEALTH, "no_health", "test_size")
    plain = {setting: value for setting, value in base.items() if setting in kept or setting not in TRAINING}
    online = {setting: base[setting] for setting in (*ONLINE, "resample_every") if setting in base and "judge" in base}
    if name == "groups":
        group_settings = {setting: base[setting] for setting in (*GROUPS, "labels", "reward_scale") if setting in base}
        return Arm(name, _with_changes(plain, {"pairs": None}) | online | group_settings | {"groups": True})
    plain |= {"no_packing": True, "groups": False}
    if online:
        if name != "stock":
            raise CurriError(f"The arm {name!r} needs offline responses, but the config samples online. Use 'stock'.")
        # DPOTrainer cannot sample, so its users judge pairs from the initial model once and train on those.
        return Arm(name, plain | online | {"sampler": "on_policy", "labels": "hard", "resample_every": _ONE_ROUND})
    if name == "stock_best_worst":
        plain["pairs"] = "best_worst"
    elif name == "stock_all_pairs":
        plain["pairs"] = "all"
    elif base.get("pairs") == "list" or base.get("listwise") or wants_groups(argparse.Namespace(**base)):
        plain["pairs"] = "balanced"
    return Arm(name, plain, is_stock=True)


def _read_dataset(arm: Arm) -> Dataset:
    recipe = arm.recipe()
    dataset = builder.read_split(recipe, recipe.script.dataset_train_split)
    if not isinstance(dataset, Dataset) or IMAGE_COLUMNS & set(dataset.column_names):
        raise CurriError("A comparison needs text that can be split by prompt: no streaming, and no images.")
    return inputs.with_prompts(dataset)


def _keys(rows: Dataset) -> list[int]:
    """Return a key for each row's prompt. Conversations that begin alike share a key."""
    return [inputs.opening_key(inputs.opening(prompt)) for prompt in rows["prompt"]]


def _held_out(rows: Dataset, has_pairs: bool) -> HeldOut:
    """Group `rows` into questions. Conversations that begin alike are not independent, so they count as one prompt."""
    members: dict[int, list[int]] = {}
    for number, key in enumerate(_keys(rows)):
        members.setdefault(key, []).append(number)
    groups = list(members.values())
    question_of_row = [question for question, numbers in enumerate(groups) for _ in numbers]
    questions = [as_question(rows[numbers[0]]) for numbers in groups]
    grouped_rows = rows.select([number for numbers in groups for number in numbers])
    return HeldOut(questions, grouped_rows, question_of_row, has_pairs)
