"""Tracks which run a file belongs to. Files are never assumed to belong together because they share a folder.

A run's id is stored in `_curri/run.json`, and in each of its checkpoints, saved models, held-out rows and evaluations.
A run that began before format version 3 has no id.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import xxhash

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError

# The folder in an `output_dir` that holds earlier runs, each in a numbered subfolder.
EARLIER_RUNS = "_earlier"
MODEL_RECORD = "curri_model.json"
_RUN_RECORD = "run.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.*",)
_ALL_WEIGHTS = (*_WEIGHTS, *_ADAPTER_WEIGHTS)
# The other files that are saved with a model.
_BESIDE_WEIGHTS = (
    *("config.json", "adapter_config.json", "generation_config.json", "*.index.json", MODEL_RECORD),
    *("curri_*.safetensors", "tokenizer*.json", "*.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.*", "additional_chat_templates"),
    *("*processor_config.json", "training_args.bin", "trainer_state.json"),
    *("all_results.json", "train_results.json", "eval_results.json"),
)
# Matches a README that a trainer generated.
_MODEL_CARD = re.compile(rb"---.*\n- (trl|generated_from_trainer)\r?\n", re.DOTALL)
_FIRST_ROUND = Path("rounds", "round-0001.partial.jsonl")


def checkpoint_step(model: Path) -> int | None:
    """Return the step of a `checkpoint-N` folder, or None for any other folder."""
    found = re.fullmatch(r"checkpoint-(\d+)", model.resolve().name)
    return int(found[1]) if found else None


def output_dir_of(model: Path) -> Path:
    return model if checkpoint_step(model) is None else model.resolve().parent


def run_id(folder: Path) -> str | None:
    """Return the id of the run whose `_curri` folder is `folder`."""
    path = folder / _RUN_RECORD
    return files.read_json(path)["id"] if path.exists() else None


def write_run_id(folder: Path, run: str | None) -> None:
    files.write_json(folder / _RUN_RECORD, {"id": run})


def record_model(model: Path, run: str | None, **more: object) -> None:
    """Record the run and the hashes of the weights in a model's folder, after the trainer has saved it."""
    files.write_json(model / MODEL_RECORD, {"run": run, "weights": _hash_weights(model), **more})


def model_record(model: Path) -> files.Record | None:
    """Return what `record_model` wrote, or None if there is no record or the weights have since changed."""
    record = files.read_json(model / MODEL_RECORD) if (model / MODEL_RECORD).is_file() else None
    return record if record and record["weights"] == _hash_weights(model) else None


def run_folder(model: Path) -> Path | None:
    """Return the `_curri` folder of the run that saved `model`, or None if it cannot be found.

    `model` is an `output_dir` or a checkpoint.
    """
    output_dir = output_dir_of(model)
    folder = output_dir / files.RUN_FOLDER
    if (model / "training_args.bin").exists() and _glob_all(model, _WEIGHTS) and _glob_all(model, _ADAPTER_WEIGHTS):
        raise CurriError(f"{model} holds both an adapter and a whole model, from two runs. Move one of them away.")
    if not (folder / "plan.json").exists():
        return None
    if (record := model_record(model)) is not None:
        folders = [folder, *output_dir.glob(f"{EARLIER_RUNS}/*/{files.RUN_FOLDER}")]
        return next((each for each in folders if run_id(each) == record["run"]), None)
    # With our callbacks, the trainer writes a model record wherever it saves its arguments, so arguments without a
    # record come from another trainer. A script's own `save_pretrained` writes neither.
    is_foreign = run_id(folder) is not None and (model / "training_args.bin").exists()
    return None if is_foreign else folder


def weights_of(model: str | None) -> dict[str, str] | None:
    """Return the hash of each weight file, or None unless `model` is a folder with weights."""
    if not model:
        return None
    return _hash_weights(Path(model)) or None


def locate_model(model: str, weights: dict[str, str] | None) -> str | None:
    """Return the current path of the model that was at `model` and had these hashes from `weights_of`.

    A later run may have moved it with `set_aside`. Return None if it no longer exists.
    """
    if weights is None:
        return model
    output_dir = output_dir_of(Path(model))
    if not output_dir.exists():
        return model
    name = "" if output_dir == Path(model) else Path(model).name
    folders = [model, *(str(earlier / name) for earlier in output_dir.glob(f"{EARLIER_RUNS}/*"))]
    return next((folder for folder in folders if weights_of(folder) == weights), None)


def check_is_not_overwritten(output_dir: Path, model: str | None, is_fresh: bool) -> None:
    """Raise an error if a run in `output_dir` would replace `model`, which the run reads."""
    if model and Path(model).is_dir():
        folder = Path(model).resolve()
        target = output_dir.resolve()
        if folder == target or (is_fresh and folder.parent == target and checkpoint_step(folder) is not None):
            raise CurriError(
                f"output_dir holds {model}, a model that the run reads and would replace. Choose another output_dir."
            )


def set_aside(output_dir: Path, resumed_from: Path | None) -> Path | None:
    """Move the files of another run out of `output_dir` into a new folder, and return that folder.

    The checkpoints of the run that `resumed_from` belongs to stay, as does any file with a name that no trainer uses.
    Return None if there is nothing to move.
    """
    folder = output_dir / files.RUN_FOLDER
    checkpoints = [path for path in output_dir.glob("checkpoint-*") if checkpoint_step(path) is not None]
    if resumed_from:
        checkpoints = [path for path in checkpoints if claimed_run(path) != claimed_run(resumed_from)]
    model = _glob_all(output_dir, _ALL_WEIGHTS)
    if model:
        model += _glob_all(output_dir, _BESIDE_WEIGHTS)
    if (output_dir / "ref" / "adapter_config.json").exists():
        model.append(output_dir / "ref")
    logs = [path for path in folder.iterdir() if not path.name.startswith(".")]
    paths = [*checkpoints, *model, *logs]
    if not paths:
        return None
    card = output_dir / "README.md"
    if card.is_file() and _MODEL_CARD.match(card.read_bytes()):
        paths.append(card)
    numbered = (output_dir / EARLIER_RUNS / str(number) for number in itertools.count(1))
    target = next(path for path in numbered if not path.exists())
    for path in paths:
        moved = target / path.relative_to(output_dir)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    # The unfinished first round is keyed by its weights, prompts and judge, so an identical run can continue it.
    if (judged := target / files.RUN_FOLDER / _FIRST_ROUND).exists():
        files.link(judged, folder / _FIRST_ROUND)
    return target


def claimed_run(model: Path) -> str | None:
    """Return the id of the run that saved `model`, without checking its weights."""
    return files.read_json(model / MODEL_RECORD)["run"] if (model / MODEL_RECORD).is_file() else None


def _glob_all(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _hash_weights(model: Path) -> dict[str, str]:
    return {path.name: _hash_file(path.resolve(), path.stat().st_ctime_ns) for path in _glob_all(model, _ALL_WEIGHTS)}


@functools.lru_cache(256)
def _hash_file(path: Path, changed_at: int) -> str:
    """Hash a file. `changed_at` is only part of the cache key, so that a changed file is hashed again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
