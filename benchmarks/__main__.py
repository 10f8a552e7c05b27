"""Run the benchmarks and print every ratio. Each measurement has a process of its own, and the sides alternate."""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.shrinking import shrink
from benchmarks.worker import measure

# A benchmark's sides, each a function and its arguments.
BENCHMARKS: dict[str, dict[str, tuple[Any, ...]]] = {
    "planning": {"100k": ("planning:schedule", 100_000), "1m": ("planning:schedule", 1_000_000)},
    "selection": {"100k": ("selection:grpo", 100_000), "1m": ("selection:grpo", 1_000_000)},
    "audit": {"100k": ("auditing:run", 100_000), "1m": ("auditing:run", 1_000_000)},
    "scoring": {side: ("sampling:score", side) for side in ("ours", "generate")},
    "batching": {side: ("sampling:score", side) for side in ("ours", "generate_batch")},
    "vllm": {side: ("sampling:against_vllm", side) for side in ("ours", "vllm")},
    "lora": {side: ("sampling:under_lora", side) for side in ("mix_p", "on_policy")},
    "pairs": {side: ("training:pairs", side) for side in ("ours", "tuned", "defaults")},
    "epochs": {side: ("training:pairs", side, 3) for side in ("ours", "tuned")},
    "no_checkpoints": {side: ("training:pairs", side, 1, False) for side in ("ours", "tuned")},
    "groups": {side: ("training:groups", side) for side in ("ours", "tuned")},
    "start": {side: ("starting:first_step", side, 10_000) for side in ("ours", "trl")},
    "watched_start": {"ours": ("starting:first_step", "watched", 10_000)},
    "stream": {"ours": ("starting:stream",)},
    "online": {side: ("sampling:online", side) for side in ("mix_p", "on_policy", "trl")},
    "grpo_step": {"ours": ("grpo:step", "ours"), "tied": ("grpo:step", "ours", 0.5), "trl": ("grpo:step", "trl")},
    "grpo_update": {
        "ours": ("grpo:update", "ours"),
        "tied": ("grpo:update", "ours", 0.5),
        "trl": ("grpo:update", "trl"),
    },
    "grpo_128": {side: ("grpo:generation", side, 128, 128) for side in ("ours", "trl")},
    "grpo_1024": {side: ("grpo:generation", side, 1024, 16) for side in ("ours", "trl")},
    "grpo_batching": {
        "128": ("grpo:generation", "batching", 128, 128),
        "1024": ("grpo:generation", "batching", 1024, 16),
    },
    "kl": {"check": ("sampling:kl_check",)},
}
BY_DEFAULT = ["pairs", "online"]

Run = dict[str, dict[str, Any]]
"""One repeat's measurements, by `benchmark/side`."""


def _speed(run: Run, side: str, seconds: str = "seconds") -> float:
    return run[side]["work"] / run[side][seconds]


def _against(title: str, target: str, ours: str, theirs: str) -> list[tuple[str, str, Any]]:
    return [
        (title, target, lambda r: _speed(r, ours) / _speed(r, theirs)),
        ("  our peak memory over theirs", "≤ 1", lambda r: r[ours]["peak_gb"] / r[theirs]["peak_gb"]),
        ("  their tokens over ours", "", lambda r: r[theirs]["tokens"] / r[ours]["tokens"]),
    ]


FIGURES = [
    *_against("pairs: against TRL at its best", "≥ 1.8", "pairs/ours", "pairs/tuned"),
    *_against("pairs: against TRL's defaults", "", "pairs/ours", "pairs/defaults"),
    *_against("pairs, three epochs: at its best", "", "epochs/ours", "epochs/tuned"),
    *_against("pairs, no checkpointing: at its best", "", "no_checkpoints/ours", "no_checkpoints/tuned"),
    *_against("groups: against TRL at its best", "≥ 3", "groups/ours", "groups/tuned"),
    *_against("on_policy: against OnlineDPOTrainer", "≥ 2.5", "online/on_policy", "online/trl"),
    *_against("mix_p: against OnlineDPOTrainer", "≥ 2", "online/mix_p", "online/trl"),
    *_against("GRPO: a step, no ties", "≥ 1.8", "grpo_step/ours", "grpo_step/trl"),
    *_against("GRPO: a step, half tied", "≥ 2.5", "grpo_step/tied", "grpo_step/trl"),
    *_against("GRPO: the update, no ties", "≥ 1.8", "grpo_update/ours", "grpo_update/trl"),
    *_against("GRPO: the update, half tied", "≥ 3.5", "grpo_update/tied", "grpo_update/trl"),
    *_against("GRPO: 128 tokens, against generate", "≥ 1.6", "grpo_128/ours", "grpo_128/trl"),
    *_against("  against continuous batching", "≥ 1.6", "grpo_128/ours", "grpo_batching/128"),
    *_against("GRPO: 1,024 tokens, against generate", "≥ 1.6", "grpo_1024/ours", "grpo_1024/trl"),
    *_against("  against continuous batching", "≥ 1.6", "grpo_1024/ours", "grpo_batching/1024"),
    ("time to the first step, over TRL's", "≤ 1", lambda r: r["start/ours"]["seconds"] / r["start/trl"]["seconds"]),
    ("  with a KL target and health checks", "", lambda r: _speed(r, "start/trl") / _speed(r, "watched_start/ours")),
    ("a stream: GB added by 900,000 more rows", "0", lambda r: r["stream/ours"]["added_gb"]),
    (
        "scoring: against generate and a pass",
        "≥ 6",
        lambda r: _speed(r, "scoring/ours") / _speed(r, "scoring/generate"),
    ),
    (
        "  generate alone",
        "> 1",
        lambda r: _speed(r, "scoring/ours") / _speed(r, "scoring/generate", "generate_seconds"),
    ),
    ("  generate_batch", "> 1", lambda r: _speed(r, "batching/ours") / _speed(r, "batching/generate_batch")),
    ("sampling: against vLLM", "≥ 1.1", lambda r: _speed(r, "vllm/ours") / _speed(r, "vllm/vllm")),
    (
        "Mix-P under LoRA: time over on_policy's",
        "≤ 1.6",
        lambda r: _speed(r, "lora/on_policy") / _speed(r, "lora/mix_p"),
    ),
    # A check takes 4 steps' worth of prompts, and comes after 50 steps' worth of pairs.
    (
        "KL checks, % of packed training",
        "≤ 5",
        lambda r: 100 * (4 / _speed(r, "kl/check")) / (50 / _speed(r, "pairs/ours")),
    ),
    ("planning 1,000,000 pairs: seconds", "< 10", lambda r: r["planning/1m"]["seconds"]),
    ("  GB added", "< 1", lambda r: r["planning/1m"]["added_gb"]),
    ("  time over that of 100,000", "≤ 12", lambda r: r["planning/1m"]["seconds"] / r["planning/100k"]["seconds"]),
    *(
        figure
        for size, side in (("100,000", "selection/100k"), ("1,000,000", "selection/1m"))
        for figure in (
            (
                f"selection among {size}: % of a step",
                "< 1",
                lambda r, s=side: 100 * r[s]["selecting"] / r[s]["seconds"],
            ),
            ("  bytes a prompt", "< 100", lambda r, s=side: r[s]["bytes_a_prompt"]),
        )
    ),
    ("auditing 1,000,000 pairs: seconds", "< 300", lambda r: r["audit/1m"]["seconds"]),
    ("  peak GB", "< 2", lambda r: r["audit/1m"]["peak_gb"]),
    ("  time over that of 100,000", "≤ 12", lambda r: r["audit/1m"]["seconds"] / r["audit/100k"]["seconds"]),
]


def report(records: list[dict[str, Any]]) -> None:
    runs: dict[int, Run] = {}
    for record in records:
        runs.setdefault(record["repeat"], {})[record["name"]] = record
    print(f"\n{'':42}{'target':>8}{'median':>9}  spread")
    for title, target, figure in FIGURES:
        values = []
        for run in runs.values():
            with contextlib.suppress(KeyError):  # A side that was not asked for, or that failed.
                values.append(figure(run))
        if values:
            print(
                f"{title:42}{target:>8}{median(values):9.2f}  {min(values):.2f} to {max(values):.2f} in {len(values)}"
            )
    print(f"\n{'':28}{'seconds':>9}{'work':>10}{'peak GB':>9}")
    for name in dict.fromkeys(record["name"] for record in records):
        seconds, work, peak = (
            median(r[key] for r in records if r["name"] == name) for key in ("seconds", "work", "peak_gb")
        )
        print(f"{name:28}{seconds:9.1f}{work:10.0f}{peak:9.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        help="JSONL with the strings prompt, chosen and rejected; for groups, ranked responses",
    )
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BY_DEFAULT)
    parser.add_argument("--layers", type=int, help="a model with so many, and a vocabulary in proportion")
    parser.add_argument("--bf16", action="store_true", help="weights in bf16")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the size of a batch; try 2 on a GPU")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-1b", action="store_true", help="the model's architecture at 1B, with random weights")
    parser.add_argument(
        "--results", type=Path, default=Path("runs/benchmarks.jsonl"), help="what it holds is not rerun"
    )
    options = parser.parse_args()

    settings = {
        "data": options.data,
        "model_name": options.model,
        "scale": options.scale,
        "random_1b": options.random_1b,
        "bf16": options.bf16,
    }
    label = {**settings, "data": options.data.name, "layers": options.layers}
    if options.layers:
        folder = options.results.with_name(f"{options.data.stem}-{options.layers}-layers")
        settings |= {"model_name": str(folder), "data": shrink(options.model, options.data, options.layers, folder)}
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Huge pages for every side. Page faults would cost TRL more than us.
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    records = [r for r in map(json.loads, options.results.read_text().splitlines()) if r["settings"] == label]
    context, failures = multiprocessing.get_context("forkserver"), 0
    context.set_forkserver_preload(["trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer"])
    for repeat in range(options.repeats):
        for benchmark in options.only:
            for side, call in list(BENCHMARKS[benchmark].items())[:: -1 if repeat % 2 else 1]:
                record = {"name": f"{benchmark}/{side}", "repeat": repeat, "settings": label}
                if any(record.items() <= done.items() for done in records):
                    continue
                try:
                    with ProcessPoolExecutor(1, context) as pool:
                        records.append(record | pool.submit(measure, settings, *call).result())
                except Exception as error:  # One peer that does not run should not cost the other figures.
                    print(f"{record['name']} failed: {error!r}", file=sys.stderr)
                    failures += 1
                    continue
                with options.results.open("a") as file:
                    file.write(json.dumps(records[-1]) + "\n")
    report(records)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
