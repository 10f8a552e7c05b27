"""Which run a file belongs to. A folder's files are never trusted to belong together.

A run's id is in `_curri/run.json`, and in each checkpoint, saved model, held-out row and evaluation of it. A run that
began before format 3 has none.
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

EARLIER = "_earlier"
"""In an `output_dir`. Each earlier run is a numbered folder in it."""
MODEL_RECORD = "curri_model.json"
_RUN_RECORD = "run.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.*",)
_ALL_WEIGHTS = (*_WEIGHTS, *_ADAPTER_WEIGHTS)
_BESIDE_WEIGHTS = (
    *("config.json", "adapter_config.json", "generation_config.json", "*.index.json", MODEL_RECORD),
    *("curri_*.safetensors", "tokenizer*.json", "*.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.*", "additional_chat_templates"),
    *("*processor_config.json", "training_args.bin", "trainer_state.json"),
    *("all_results.json", "train_results.json", "eval_results.json"),
)
_MODEL_CARD = re.compile(rb"---.*\n- (trl|generated_from_trainer)\r?\n", re.DOTALL)
_FIRST_ROUND = Path("rounds", "round-0001.partial.jsonl")


def checkpoint_step(model: Path) -> int | None:
    found = re.fullmatch(r"checkpoint-(\d+)", model.resolve().name)
    return int(found[1]) if found else None


def output_dir_of(model: Path) -> Path:
    return model if checkpoint_step(model) is None else model.resolve().parent


def run_id(folder: Path) -> str | None:
    """Of the run whose `_curri` is `folder`."""
    return files.read_json(folder / _RUN_RECORD)["id"] if (folder / _RUN_RECORD).exists() else None


def write_run_id(folder: Path, run: str | None) -> None:
    files.write_json(folder / _RUN_RECORD, {"id": run})


def record_model(model: Path, run: str | None, **more: object) -> None:
    """After the trainer has saved it."""
    files.write_json(model / MODEL_RECORD, {"run": run, "weights": _hash_weights(model), **more})


def model_record(model: Path) -> files.Record | None:
    """What its run recorded of it. None if it has no record, or other weights have been saved over it."""
    record = files.read_json(model / MODEL_RECORD) if (model / MODEL_RECORD).is_file() else None
    return record if record and record["weights"] == _hash_weights(model) else None


def run_folder(model: Path) -> Path | None:
    """The `_curri` of the run that made the model in an `output_dir` or a checkpoint; None if that is not at hand."""
    output_dir = output_dir_of(model)
    folder = output_dir / files.RUN_FOLDER
    if (model / "training_args.bin").exists() and _found(model, _WEIGHTS) and _found(model, _ADAPTER_WEIGHTS):
        raise CurriError(f"{model} holds both an adapter and a whole model, from two runs. Move one of them away.")
    if not (folder / "plan.json").exists():
        return None
    if (record := model_record(model)) is not None:
        folders = [folder, *output_dir.glob(f"{EARLIER}/*/{files.RUN_FOLDER}")]
        return next((each for each in folders if run_id(each) == record["run"]), None)
    # Our trainer leaves a record wherever it saves its arguments. A script's own `save_pretrained` leaves neither.
    is_foreign = run_id(folder) is not None and (model / "training_args.bin").exists()
    return None if is_foreign else folder


def weights_of(model: str | None) -> dict[str, str] | None:
    """Their hashes, if `model` is a folder."""
    return _hash_weights(Path(model)) or None if model else None


def follow(model: str, weights: dict[str, str] | None) -> str | None:
    """Where the model is that had these `weights_of`: still there, set aside by a later run, or gone."""
    if weights is None or not (output_dir := output_dir_of(Path(model))).exists():
        return model
    name = "" if output_dir == Path(model) else Path(model).name
    folders = [model, *(str(earlier / name) for earlier in output_dir.glob(f"{EARLIER}/*"))]
    return next((folder for folder in folders if weights_of(folder) == weights), None)


def check_is_not_overwritten(output_dir: Path, model: str | None, is_fresh: bool) -> None:
    """`model` names one that the run reads."""
    if model and Path(model).is_dir():
        folder, target = Path(model).resolve(), output_dir.resolve()
        if folder == target or (is_fresh and folder.parent == target and checkpoint_step(folder) is not None):
            raise CurriError(
                f"output_dir holds {model}, a model that the run reads and would replace. Choose another output_dir."
            )


def set_aside(output_dir: Path, resumed_from: Path | None) -> Path | None:
    """Move what another run has left in `output_dir` to a folder of its own, and return that.

    The checkpoints of the run that `resumed_from` belongs to stay, as does any file by a name that no trainer uses.
    """
    folder = output_dir / files.RUN_FOLDER
    checkpoints = [path for path in output_dir.glob("checkpoint-*") if checkpoint_step(path) is not None]
    if resumed_from:
        checkpoints = [path for path in checkpoints if claimed_run(path) != claimed_run(resumed_from)]
    model = _found(output_dir, _ALL_WEIGHTS)
    model += _found(output_dir, _BESIDE_WEIGHTS) if model else []
    model += [output_dir / "ref"] if (output_dir / "ref" / "adapter_config.json").exists() else []
    logs = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if not (paths := [*checkpoints, *model, *logs]):
        return None
    card = output_dir / "README.md"
    paths += [card] if card.is_file() and _MODEL_CARD.match(card.read_bytes()) else []
    target = next(path for n in itertools.count(1) if not (path := output_dir / EARLIER / str(n)).exists())
    for path in paths:
        (moved := target / path.relative_to(output_dir)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    # It is keyed by its weights, prompts and judge, so the very same run can go on from it.
    if (judged := target / files.RUN_FOLDER / _FIRST_ROUND).exists():
        files.link(judged, folder / _FIRST_ROUND)
    return target


def claimed_run(model: Path) -> str | None:
    """Return the id of the run that saved `model`, without checking its weights."""
    return files.read_json(model / MODEL_RECORD)["run"] if (model / MODEL_RECORD).is_file() else None


def _found(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _hash_weights(model: Path) -> dict[str, str]:
    return {path.name: _hash_file(path.resolve(), path.stat().st_ctime_ns) for path in _found(model, _ALL_WEIGHTS)}


@functools.lru_cache(256)
def _hash_file(path: Path, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
