"""Converts what formats 1 to 3 stored to the current format, as it is read. No other module knows them."""

import base64
import json
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from curri_plugins.base import files
from curri_plugins.base.intervals import widen_to_wilson


def checkpoint_state(state: files.Record) -> files.Record:
    """Return the contents of a checkpoint's `state.json` as today's format has them."""
    if state["version"] < 3:
        state = _to_format_3(state)
    return _to_format_4(state) if state["version"] < 4 else state


def predates_current_reader(state: files.Record) -> bool:
    """Return whether this release may read other rows from a file than the checkpoint's run had."""
    return state["version"] < 4


def pooled_pairs_otherwise(state: files.Record, rows_per_epoch: int | None) -> bool:
    """Return whether the same pairs now make other groups. Formats 1 and 2 let scores overrule a pair's label."""
    settings = state["settings"]
    return state["first_format"] < 3 and bool(settings.get("groups")) and settings["rows_per_epoch"] != rows_per_epoch


def with_input_format(state: files.Record, current: files.Record) -> files.Record:
    """Return the stored settings, with the judge's current `input_format` if formats 1 and 2 had guessed one."""
    settings = state["settings"]
    stored_judge, judge = ((each.get("online") or {}).get("judge") for each in (settings, current))
    if state.get("first_format", 3) >= 3 or not (isinstance(stored_judge, dict) and isinstance(judge, dict)):
        return settings
    given = {name: value for name, value in judge.items() if name == "input_format"}
    return settings | {"online": settings["online"] | {"judge": given | stored_judge}}


def held_out_prompts(checkpoint: Path) -> list[Any]:
    """Return the prompts that a run held out. Before format 4, only the run's folder lists them."""
    path = checkpoint.parent / files.RUN_FOLDER / files.HELD_OUT
    return [row["prompt"] for row in files.read_lines(path)] if path.exists() else []


def _to_format_4(state: files.Record) -> files.Record:
    """Put each part of the state under the name of its component."""
    settings = state["settings"]
    has_plan = settings is not None
    was_listwise = has_plan and (settings.get("labels") or {}).get("name") == "listwise"
    if was_listwise:  # `ListwiseCallback` trained as `GroupCallback("lipo", size=256)` does.
        settings = settings | {"labels": None, "groups": {"loss": settings["labels"] | {"name": "lipo"}, "size": 256}}
    # Such runs scored their rows by other rules, so they keep their stored scores.
    checks_scores = state["first_format"] >= 3 and not was_listwise
    source_keys = ("replay", "latest_groups", "rounds", "unfinished_generations")
    source = {key: state[key] for key in source_keys if key in state}
    steering = state["steering"]
    return state | {
        "settings": settings,
        "command": {
            "test_size": state["test_size"],
            "split": None,
            "may_be_trained_on": False,
            "num_train_epochs": state.get("num_train_epochs"),
        },
        "rewards": _reward_record(state["rewards"]) if state["rewards"] else None,
        "curriculum": {"checks_scores": checks_scores} if has_plan and settings["curriculum"] else None,
        "source": source if has_plan and source else None,
        "reference_cache": {} if "curri/reference_log_probs.safetensors" in state["sizes"] else None,
        "probe": state["probe"] | {"floor": None} if state["probe"] else None,
        "target_kl": _target_kl(steering["progress"], steering["responses"]) if steering else None,
        "reference": state["updates"],
        "initial_reference": {"checksum": None, "began_from_adapter": state["began_from_adapter"]},
        "reward_scale": state["reward_scale"] if has_plan else None,
        "plugins": state["plugins"] if has_plan else None,
    }


def _target_kl(progress: files.Record, responses: list[Any]) -> files.Record:
    """Convert the state of format 3, whose KL target measured windows of steps and no single steps."""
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
    """Add what formats 1 and 2 lack. A run had no id, and `reward_scale` was 1 unless it was given."""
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
    """Convert the record of format 3, which counted only ties, and knew only whether there had been a signal."""
    ties, tied_rewards = state["ties"]
    history = {"span": _finite_span(state["span"]), "prompts_with_signal": int(state["has_signal"])}
    if ties and history["span"]:
        history |= {"streak": {"all_tied": ties}, "streak_rewards": tied_rewards}
    return {"history": history, "warned": state["warned"], "missed_visits": False}


def learnability_state(state: files.Record) -> files.Record:
    """Convert the selector's state from format 3. The estimates carry over, and no failures were counted."""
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
    """Drop a range of rewards that is infinite, which format 3 allowed."""
    return span if span and all(value is not None and math.isfinite(value) for value in span) else []


def journal(path: Path, log_state: files.Record) -> list[files.Record]:
    """Return the records of one of a checkpoint's logs. Format 1 keeps them in its state."""
    return files.read_lines(path) if path.exists() else log_state.get(path.stem) or []


def reference_keys(keys: Any, log_probs: Any) -> Any:
    """Return a key for each cached value of the reference. Format 1 has one key for both sides of a pair."""
    return keys if log_probs.ndim == 1 else keys[:, None] ^ keys.dtype.type([0, 1])


def is_keyed_by_all_weights(round_file: Path) -> bool:
    """Return whether a round's file is of format 1, whose key hashes all weights instead of a quick checksum."""
    with round_file.open("rb") as file:
        return file.readline().startswith(b'{"version": 1,')


def logged_prompts(folder: Path) -> list[Any]:
    """Return the prompts in a run's examples and first round. Format 1 has no index of the prompts it trained on."""
    logs = [path for name in ("examples.jsonl", "rounds/round-0001.jsonl") if (path := folder / name).exists()]
    return [record["prompt"] or "" for path in logs for record in files.read_lines(path)]


def indexed_prompt(question: str) -> str:
    """Return what format 2 hashed in its index of prompts, which kept case and spacing."""
    return question.strip()


def evaluation(path: Path) -> files.Record:
    """Read a stored evaluation. Before format 3, an interval came from the bootstrap alone, and could be too narrow."""
    found = files.read_json(path)
    if json.loads(path.read_bytes())["version"] < 3:
        for rates in (each for each in found.values() if isinstance(each, dict) and {"rate", "count"} <= each.keys()):
            low, high = rates["interval"]
            count = rates["count"] if low < high else min(found["prompts"], rates["count"])
            rates["interval"] = widen_to_wilson(rates["interval"], rates["rate"], count)
    return found
