"""Writes, reads and chooses checkpoints. Our folder in one has `state.json`, and large files linked beside it."""

import json
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from curri_plugins import migrations
from curri_plugins.base import files, identity, ranks, redaction
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.training.log import RunLock

FOLDER = "curri"
# Our entry in the trainer's state. It says that this checkpoint has a folder of ours, and identifies its contents.
_MARK = "curri_plugins"
_TRAINER_STATE = "trainer_state.json"
_TRAINERS_FILES = ("*.safetensors", "*.bin", "*.pt")


def is_being_written(checkpoint: Path) -> bool:
    """Return whether the trainer has written weights there since it last wrote its state, which ends a save."""
    state_file = checkpoint / _TRAINER_STATE
    ended = state_file.stat().st_mtime_ns if state_file.exists() else 0
    trainers_files = (path for path in checkpoint.glob("*") if not path.name.startswith((FOLDER, "rng_state")))
    return any(path.stat().st_mtime_ns > ended for path in trainers_files)


def is_save_after_sigterm(checkpoint: Path) -> bool:
    """Return whether `enable_jit_checkpoint` has begun to write this checkpoint, and has not finished."""
    return (checkpoint / "checkpoint-is-incomplete.txt").exists()


def save(checkpoint: Path, state: files.Record, large: Mapping[str, Path | bytes | bytearray], progress: Any) -> None:
    """Write our folder in a checkpoint, after the trainer saves its weights and before it saves `progress`."""
    for name, source in large.items():
        if isinstance(source, Path):
            files.link(source, checkpoint / FOLDER / name)
        else:
            files.write_bytes(checkpoint / FOLDER / name, source)
    paths = [path for pattern in _TRAINERS_FILES for path in checkpoint.glob(pattern)]
    paths = [path for path in paths if path.name != "training_args.bin"]
    paths += [checkpoint / FOLDER / name for name in large]
    sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in paths}
    mark = {
        "version": files.FORMAT_VERSION,
        "step": progress.global_step,
        "id": digest(state),
        "local_processes": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    }
    files.write_json(checkpoint / FOLDER / "state.json", {"id": mark["id"], "sizes": sizes, **state})
    progress.stateful_callbacks[_MARK] = mark


def load(checkpoint: Path | None) -> files.Record | None:
    """Return our state in the current format, or None if the checkpoint was made without our callbacks."""
    mark = _mark(trainer_state(checkpoint)) if checkpoint else None
    if checkpoint is None or mark is None:
        return None
    files.check_version(mark["version"], checkpoint)
    state = _read_state(checkpoint)
    if state["id"] != mark["id"]:
        raise CurriError(f"{checkpoint / FOLDER} belongs to another run than the rest of that checkpoint.")
    return migrations.checkpoint_state(state)


def trainer_state(checkpoint: Path) -> files.Record:
    return json.loads((checkpoint / _TRAINER_STATE).read_bytes())


def check_same_settings(stored: files.Record, current: files.Record) -> None:
    if differences := list(_differences(redaction.redacted(stored), json.loads(json.dumps(current)), "")):
        raise CurriError(
            f"The checkpoint was made with other data or settings: {'; '.join(differences)}. Resume with the same "
            "ones, or load the checkpoint as the model of a new run."
        )


def named_in(args: Any) -> Any:
    """Return the configuration's `resume_from_checkpoint` as `train()` takes it. A command line gives it as text."""
    requested = args.resume_from_checkpoint
    return {"true": True, "false": None}.get(str(requested).lower(), requested)


def choose(requested: Any, args: Any) -> Path | None:
    """Return the checkpoint to resume from. For `True`, that is the newest that is complete on every node."""
    if requested is not True:
        if damage := _on_any_node(_unfinished, Path(requested)) or _on_any_node(_damaged, Path(requested)):
            raise CurriError(f"{damage} Resume from an earlier checkpoint; resume_from_checkpoint=True finds one.")
        return Path(requested)
    names = [re.fullmatch(r"checkpoint-(\d+)", path.name) for path in Path(args.output_dir).glob("checkpoint-*")]
    steps = sorted({step for some in ranks.gather([int(name[1]) for name in names if name]) for step in some})
    damage = unfinished = None
    for step in reversed(steps):
        path = Path(args.output_dir, f"checkpoint-{step}")
        unfinished = _on_any_node(_unfinished, path)
        damage = unfinished or _on_any_node(_damaged, path)
        if not damage:
            return path
        ranks.warn(f"{damage} Looking for an earlier checkpoint.")
    had_earlier = len(steps) != 1 or (args.save_strategy == "steps" and 1 <= args.save_steps < steps[0])
    if unfinished and not had_earlier:
        ranks.warn("The run was stopped while it wrote its first checkpoint, so it starts from the beginning.")
        return None
    raise CurriError(
        f"{args.output_dir} holds no complete checkpoint. {damage or ''} Start a new run, without "
        "resume_from_checkpoint."
    )


def check_trainers_choice(requested: Any, args: Any) -> None:
    """Make sure that the trainer resumes from what `choose` would, when its argument can no longer be changed.

    For `True` the trainer takes the newest checkpoint, so newer ones that are incomplete are renamed.
    """
    if not requested:
        if named_in(args):
            raise CurriError(
                "resume_from_checkpoint is set in the config, but this trainer would ignore it and start a new run. "
                "Call trainer.train(resume_from_checkpoint=...), or remove it from the config."
            )
        return
    chosen = choose(requested, args)
    if chosen is None:
        raise CurriError(
            f"{args.output_dir} holds no complete checkpoint. Start a new run, without resume_from_checkpoint."
        )
    if requested is True:
        ranks.on_main(lambda: RunLock(chosen.with_name(files.RUN_FOLDER)).release())  # A live run may be writing one.
        ranks.on_each(lambda: _rename_newer(chosen) if args.should_save else None)


def _rename_newer(chosen: Path) -> None:
    for path in chosen.parent.glob("checkpoint-*"):
        if (identity.checkpoint_step(path) or 0) > (identity.checkpoint_step(chosen) or 0):
            with suppress(FileNotFoundError):  # Another node on the same disk was first.
                path.rename(path.with_name(f"_incomplete-{path.name}-{uuid.uuid4().hex[:8]}"))


class _Damaged(CurriError):
    pass


def _on_any_node(examine: Callable[[Path], str | None], checkpoint: Path) -> str | None:
    return next(filter(None, ranks.on_each(lambda: examine(checkpoint))), None)


def _unfinished(checkpoint: Path) -> str | None:
    """Describe how a kill or a full disk has cut the save short, or return None if it finished."""
    try:
        progress = trainer_state(checkpoint)
    except (OSError, ValueError):
        return f"{checkpoint} is cut short or absent: it has no whole {_TRAINER_STATE}."
    if is_save_after_sigterm(checkpoint):
        return f"{checkpoint} is cut short: the save after SIGTERM did not finish."
    # Each process saves its random state without waiting for the others.
    random_states = list(checkpoint.glob("rng_state*.pth"))
    processes = (_mark(progress) or {}).get("local_processes", 0)
    if not all(map(zipfile.is_zipfile, random_states)) or 0 < len(random_states) < processes:
        return f"{checkpoint} is cut short: a process did not finish saving its random state."
    return None


def _damaged(checkpoint: Path) -> str | None:
    """Name a file that is no longer as it was saved, or return None."""
    if mark := _mark(trainer_state(checkpoint)):
        files.check_version(mark["version"], checkpoint)
        try:
            _read_state(checkpoint)
        except _Damaged as damage:
            return str(damage)
    return None


def _mark(progress: Mapping[str, Any]) -> files.Record | None:
    """Return our entry if it is of this step. A run without our callbacks passes an old one on to its checkpoints."""
    mark = (progress.get("stateful_callbacks") or {}).get(_MARK)
    return mark if mark and mark["step"] == progress["global_step"] else None


def _read_state(checkpoint: Path) -> files.Record:
    path = checkpoint / FOLDER / "state.json"
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise _Damaged(f"{checkpoint} is cut short: {FOLDER}/state.json is missing or incomplete.") from None
    files.check_version(state.get("version"), path)
    for name, size in state["sizes"].items():
        # Deleting the optimizer's state to save space is the user's right; our own files must be there.
        found = (checkpoint / name).stat().st_size if (checkpoint / name).exists() else None
        if found != size and (found is not None or name.startswith(FOLDER)):
            raise _Damaged(f"{checkpoint} is cut short: {name} has {found or 0:,} of its {size:,} bytes.")
    return state


def _differences(stored: Any, current: Any, path: str) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in sorted((stored.keys() | current.keys()) - {"reward_scale"}):  # That has a state of its own.
            yield from _differences(stored.get(key), current.get(key), f"{path}.{key}".lstrip("."))
    elif stored != current:
        yield f"{path} was {stored!r} and is {current!r}"
