"""Converts what formats 1 to 3 stored to the current format, as it is read. No other module knows them."""

import base64
import json
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from curri_plugins.base import files
from curri_plugins.base.intervals import widened


def checkpoint_state(state: files.Record) -> files.Record:
    """Return the contents of a checkpoint's `state.json` as today's format has them."""
    if state["version"] < 3:
        state = _to_format_3(state)
    return _to_format_4(state) if state["version"] < 4 else state


def _to_format_4(state: files.Record) -> files.Record:
    """Before format 4, a KL target measured windows of steps in the precision of training, and no single steps."""
    return state | {
        "learning_rate": None,
        "best_weights": None,
        "seen_prompts": None,
        "rewards": state["rewards"] and _reward_record(state["rewards"]),
        "probe": state["probe"] and state["probe"] | {"floor": None},
        "steering": state["steering"] and _steering(state["steering"]["progress"], state["steering"]["responses"]),
    }


def predates_reader(state: files.Record, notes: str) -> bool:
    """Whether today's reader may give other rows than the checkpoint's run had, with no argument to undo that.

    The reader's `notes` name the corrections since formats 1 and 2 that an argument does undo.
    """
    return state["version"] < 4 and not (state["first_format"] < 3 and notes)


def _steering(progress: files.Record, responses: list[Any]) -> files.Record:
    where = {"step": progress["step"], "kl": progress["kl"]}
    gained = progress["gained"] * progress["kl"] ** 0.15 / 0.85  # It was the growth of KL to the power 0.85.
    return {
        "unmeasured_rate": progress["rate"],
        "step_size": {"unit_rate": progress["rate"], "measurements": int(progress["is_found"])},
        "distance": where | {"gained": gained, "spent": progress["spent"]},
        "totals": {"steps": progress["step"], "learning_rate": progress["total"]},
        "samples": where | {"completions": responses, "response_tokens": fmean(len(ids) for _, ids in responses)},
        "kl_on_samples": progress["kl"],
        "rewards_differ": True,
        "step": None,
        "trained": [],
    }


def _to_format_3(state: files.Record) -> files.Record:
    """Before format 3, a run had no id, and `reward_scale` was 1 unless it was given."""
    settings = state["settings"] or {}
    owners = [(settings.get("groups") or {}).get("loss"), *map(settings.get, ("labels", "online", "offline"))]
    scale = next((owner.get("reward_scale", 1.0) for owner in owners if owner), None)
    lacking: files.Record = {"first_format": 1, "run": None, "dates": {}, "test_size": 0, "began_from_adapter": False}
    lacking |= dict.fromkeys(("health", "sampling_budget", "rewards", "steering")) | {"replay": [], "latest_groups": []}
    return (lacking | state) | {
        "reward_scale": {"setting": scale, "prompts": 1, "variances": 1.0, "is_fixed": True},
        "probe": state.get("health"),
        "selection": {"selected": None},
        "updates": state["updates"] and {"warned": [], "measured": None} | state["updates"],
        "log": {"judged": {}, "sums": {}, "pending_metrics": state["log"]["news"]} | state["log"],
        "fingerprint": state.get("survey"),
    }


def _reward_record(state: files.Record) -> files.Record:
    """Format 3 counted only ties, and knew only whether there had been a signal."""
    ties, tied_rewards = state["ties"]
    history = {"span": _finite_span(state["span"]), "prompts_with_signal": int(state["has_signal"])}
    if ties and history["span"]:
        history |= {"streak": {"all_tied": ties}, "streak_rewards": tied_rewards}
    return {"history": history, "warned": state["warned"], "missed_visits": False}


def learnability_state(state: files.Record) -> files.Record:
    """Format 3 kept the selector's counters in a list. Its estimates carry over, and it counted no failures."""
    import numpy as np  # `curri --help` imports this module, and must not wait for NumPy.
    from safetensors.numpy import load, save

    if "numbers" not in state:
        return state
    number_of_pass, position, _, _, span = state["numbers"]
    arrays = load(base64.b64decode(state["arrays"]))
    if arrays:  # Until its next visit, a prompt goes by its estimate alone, as a mastered one does.
        arrays |= {"failures": np.full(len(arrays["sum"]), -1, np.int32), "bin_unmastered": arrays["bin_sum"].copy()}
    return {
        "arrays": base64.b64encode(save(arrays)).decode(),
        "pass": number_of_pass,
        "position": position,
        "retries": 0.0,
        "recoveries": 0.0,
        "best_rewards": {"": span[1]} if _finite_span(span) else {},
        "tie_counts": {},
    }


def _finite_span(span: list[Any] | None) -> list[float]:
    """Format 3 let infinite rewards into the range of a run's rewards."""
    return span if span and all(value is not None and math.isfinite(value) for value in span) else []


def journal(path: Path, log_state: files.Record) -> list[files.Record]:
    """The records of one of a checkpoint's logs. Format 1 has those that it knows in its state."""
    return files.read_lines(path) if path.exists() else log_state.get(path.stem) or []


def reference_keys(keys: Any, log_probs: Any) -> Any:
    """One for each of the reference's cached values. Format 1 has one key for both sides of a pair."""
    return keys if log_probs.ndim == 1 else keys[:, None] ^ keys.dtype.type([0, 1])


def is_keyed_by_all_weights(round_file: Path) -> bool:
    """Format 1 goes by a hash of them all, rather than a quick checksum."""
    with round_file.open("rb") as file:
        return file.readline().startswith(b'{"version": 1,')


def logged_prompts(folder: Path) -> list[Any]:
    """Format 1 has no index of the prompts that a run trained on. It shows those of its examples and first round."""
    logs = [path for name in ("examples.jsonl", "rounds/round-0001.jsonl") if (path := folder / name).exists()]
    return [record["prompt"] or "" for path in logs for record in files.read_lines(path)]


def indexed_prompt(question: str) -> str:
    """What format 2 hashed in that index, without folding case and spacing."""
    return question.strip()


def evaluation(path: Path) -> files.Record:
    """Before format 3, an interval is the bootstrap's alone."""
    found = files.read_json(path)
    if json.loads(path.read_bytes())["version"] < 3:
        for rates in (each for each in found.values() if isinstance(each, dict) and {"rate", "count"} <= each.keys()):
            low, high = rates["interval"]
            count = rates["count"] if low < high else min(found["prompts"], rates["count"])
            rates["interval"] = widened(rates["interval"], rates["rate"], count)
    return found
