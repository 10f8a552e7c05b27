"""The arms of a comparison, and the one split by prompt that they all share."""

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

PRESETS = ("config", "stock", "stock_best_worst", "stock_all_pairs", "groups", "target_kl")
_SHARED = (
    *("model_name_or_path", "model_revision", "dataset_name", "dataset_config", "dataset_train_split", "datasets"),
    *(
        "columns",
        "reader",
        "chat",
        "encoding",
        "quoting",
        "chat_template_kwargs",
        "test_size",
        "max_kl",
        "seed",
        "data_seed",
    ),
    "no_health",
)
"""What decides the starting model, the held-out prompts and which runs count."""
_ONE_ROUND = 10**6  # Epochs.
_OF_EACH_RUN = {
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


@dataclass(frozen=True)
class Arm:
    name: str
    settings: Settings
    """A whole configuration of `curri train`."""
    is_stock: bool = False
    """Whether it runs with none of our methods."""

    @property
    def is_steered(self) -> bool:
        """A KL target sets its learning rate."""
        return "target_kl" in self.settings

    def trials(self, wanted: int) -> int:
        """A steered arm runs only with its own settings."""
        return min(wanted, 1) if self.is_steered else wanted

    def fitted_to(self, rows: Any) -> Self:
        """With the epochs that `curri train` would choose for them."""
        lacks_length = self.is_steered and not self.settings.keys() & {"num_train_epochs", "max_steps"}
        epochs = lacks_length and defaults.epochs_with_target(self.recipe().options, rows)
        return replace(self, settings=self.settings | {"num_train_epochs": epochs}) if epochs else self

    def recipe(self, **changes: Any) -> config.Recipe:
        saving = {} if self.settings.get("save_strategy", "steps") == "steps" else {"save_strategy": "no"}
        settings, options = self.settings | _OF_EACH_RUN | saving | changes, argparse.Namespace(argv=[], others=[])
        config.take_ours(options, settings)
        parser, launcher = config.parser_for(defaults.trl_defaults(options) | settings)
        asks_for_launch = launcher and launcher != config.parser_for({})[1]
        if asks_for_launch or settings.get("deepspeed") or settings.get("fsdp"):
            raise CurriError("Each run of a comparison has one device. Remove the settings for a launcher or sharding.")
        try:
            return config.Recipe.parse(parser, options)
        except ValueError as error:
            raise CurriError(f"The arm {self.name!r}: {error}") from error


def build_arms(base: Settings, wanted: Arms) -> list[Arm]:
    arms: dict[str, Arm] = {}
    for spec in [wanted] if isinstance(wanted, str | Mapping) else wanted:
        for arm in _arms_of(base, spec):
            if not re.fullmatch(r"\w[\w.+-]{0,59}", arm.name) or arm.name == "winner":
                raise CurriError(f"{arm.name!r} cannot name an arm. Use letters, digits and _, and not 'winner'.")
            if other := [name for name in _SHARED if arm.settings.get(name) != base.get(name)]:
                raise CurriError(
                    f"The arm {arm.name!r} changes {other[0]}, which all must share. Set it in the config."
                )
            names = (arm.name, *(f"{arm.name}_{number}" for number in range(2, len(arms) + 2)))
            name = next(name for name in names if name not in arms)
            arms[name] = Arm(name, arm.settings, arm.is_stock)
    if len(arms) < 2:
        raise CurriError("A comparison needs two arms or more, as in --arms stock config.")
    return list(arms.values())


def _arms_of(base: Settings, spec: Any) -> list[Arm]:
    """A file or a dict holds changes to the configuration. A setting of None takes the configuration's out."""
    if isinstance(spec, str) and "," in spec and not Path(spec).is_file():
        return [arm for part in spec.split(",") for arm in _arms_of(base, part.strip())]
    if spec in PRESETS:
        return [_preset(base, spec)]
    if isinstance(spec, str | os.PathLike) and Path(spec).is_file():
        spec = {Path(spec).stem: config.load_config(spec)}
    if not isinstance(spec, Mapping):
        raise CurriError(f"The arm {spec!r} is no preset and no file. {suggest(spec, PRESETS)}")
    if not all(isinstance(changes, Mapping | None) for changes in spec.values()):
        raise CurriError("Give each arm a name and its changes, as in {soft: {labels: soft}}.")
    return [Arm(str(name), _changed(base, config.load_config(changes or {}))) for name, changes in spec.items()]


def _changed(base: Settings, changes: Settings) -> Settings:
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
        own = {setting: base[setting] for setting in (*GROUPS, "labels", "reward_scale") if setting in base}
        return Arm(name, _changed(plain, {"pairs": None}) | online | own | {"groups": True})
    plain |= {"no_packing": True, "groups": False}
    if online:
        if name != "stock":
            raise CurriError(f"The arm {name!r} pairs stored responses, but the config samples its own. Use 'stock'.")
        # TRL's trainer cannot sample. Its users judge pairs from the starting model once, and train on those.
        return Arm(name, plain | online | {"sampler": "on_policy", "labels": "hard", "resample_every": _ONE_ROUND})
    uses_lists = base.get("pairs") == "list" or base.get("listwise") or wants_groups(argparse.Namespace(**base))
    pairs = {"stock_best_worst": "best_worst", "stock_all_pairs": "all"}.get(name, "balanced" if uses_lists else None)
    return Arm(name, plain | ({"pairs": pairs} if pairs else {}), is_stock=True)


_TEST_SIZE = 0.2
_MAX_PROMPTS = 2000
_MIN_PROMPTS = 2


@dataclass(frozen=True)
class Splits:
    validation: HeldOut
    test: HeldOut
    openings: frozenset[int]
    """Of the prompts that no arm trains on."""
    training_prompts: int

    def training_rows(self, arm: Arm) -> Dataset:
        rows = read(arm)
        rows = inputs.select(rows, (key not in self.openings for key in _keys(rows)))
        if not len(rows):
            raise CurriError(f"The arm {arm.name!r} has no rows left to train on. Loosen its filters.")
        return rows


def read(arm: Arm) -> Dataset:
    recipe = arm.recipe()
    dataset = builder.read_split(recipe, recipe.script.dataset_train_split)
    if not isinstance(dataset, Dataset) or IMAGE_COLUMNS & set(dataset.column_names):
        raise CurriError("A comparison needs text that can be split by prompt: no streaming, and no images.")
    return inputs.with_prompts(dataset)


def split(base: Arm) -> Splits:
    """The test prompts are the first that `curri train --test_size` holds out. As many again are for validation.

    No filter applies to them: an arm must not choose its own test.
    """
    settings = {
        name: value for name, value in base.settings.items() if name not in (*GROUPS, "listwise", "pairs", "filters")
    }
    is_online = bool(settings.get("judge"))
    dataset = read(Arm(base.name, settings | ({} if is_online else {"pairs": PAIRING})))
    args, share = base.recipe().args, settings.get("test_size") or _TEST_SIZE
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
    return Splits(validation, test, frozenset(key for rows in parts for key in _keys(rows)), len(order) - 2 * size)


def _keys(rows: Dataset) -> list[int]:
    return [inputs.opening_key(inputs.opening(prompt)) for prompt in rows["prompt"]]


def content(rows: Dataset) -> str:
    return digest([digest(batch) for batch in rows.with_format(None).iter(4096)])


def _held_out(rows: Dataset, has_pairs: bool) -> HeldOut:
    """Conversations that begin alike count as one prompt, since they are not independent."""
    members: dict[int, list[int]] = {}
    for number, key in enumerate(_keys(rows)):
        members.setdefault(key, []).append(number)
    kept = list(members.values())
    owners = [owner for owner, numbers in enumerate(kept) for _ in numbers]
    questions = [as_question(rows[numbers[0]]) for numbers in kept]
    return HeldOut(questions, rows.select([number for numbers in kept for number in numbers]), owners, has_pairs)
