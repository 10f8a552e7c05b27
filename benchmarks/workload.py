"""The model, the rows and the stopwatch that all benchmarks share."""

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

ON_GPU = torch.cuda.is_available()
MAX_LENGTH = 1024
BATCH = 4
STEPS = 20
_PAIRS_PER_PROMPT = 2

_ONE_BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}


@dataclass(frozen=True)
class Workload:
    data: Path
    model_name: str
    scale: int
    random_1b: bool
    bf16: bool = False
    """Of the weights. On a GPU, training is under autocast anyway, as TRL's is by default."""

    @property
    def batch(self) -> int:
        return BATCH * self.scale

    def model(self) -> Any:
        torch.manual_seed(0)
        device, dtype = "cuda" if ON_GPU else "cpu", torch.bfloat16 if self.bf16 else torch.float32
        if self.random_1b:
            config = AutoConfig.from_pretrained(self.model_name, **_ONE_BILLION)
            with torch.device(device):
                return AutoModelForCausalLM.from_config(config, dtype=dtype)
        return AutoModelForCausalLM.from_pretrained(self.model_name, dtype=dtype).to(device)

    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.model_name, padding_side="left")

    def rows(self) -> list[dict[str, Any]]:
        """Those that TRL would keep, as chats, each with the lengths of its prompt and its two sequences."""
        tokenizer, rows = self.tokenizer(), []
        with self.data.open(encoding="utf-8") as file:
            for record in map(json.loads, file):
                row: dict[str, Any] = {"prompt": [{"role": "user", "content": record["prompt"]}]}
                row |= {side: [{"role": "assistant", "content": record[side]}] for side in ("chosen", "rejected")}
                chats = (row["prompt"], row["prompt"] + row["chosen"], row["prompt"] + row["rejected"])
                encoded = [tokenizer.apply_chat_template(c, add_generation_prompt=c is chats[0]) for c in chats]
                row["lengths"] = [min(len(ids["input_ids"]), MAX_LENGTH) for ids in encoded]
                if row["lengths"][0] < MAX_LENGTH:
                    rows.append(row)
        return rows

    def trainer_settings(self, folder: str) -> dict[str, Any]:
        return {
            "output_dir": folder,
            "per_device_train_batch_size": self.batch,
            "max_length": MAX_LENGTH,
            "bf16": ON_GPU,
            "dataloader_pin_memory": ON_GPU,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }


Batch = Sequence[dict[str, Any]]


def batches_of(rows: Sequence[dict[str, Any]], size: int = BATCH) -> list[Batch]:
    return [rows[start : start + size] for start in range(0, len(rows) - size + 1, size)]


def typical(batches: Sequence[Batch], count: int, *measures: Callable[[Batch], float]) -> list[dict[str, Any]]:
    """The rows of `count` batches whose means are nearest to those of all, so that a few stand for the file."""
    values = [[measure(batch) for measure in measures] for batch in batches]
    means, rng = [fmean(column) for column in zip(*values, strict=True)], random.Random(0)

    def distance(picked: list[int]) -> float:
        return max(abs(fmean(values[p][n] for p in picked) / mean - 1) for n, mean in enumerate(means))

    best = min((rng.sample(range(len(batches)), count) for _ in range(2000)), key=distance)
    return [row for place in best for row in batches[place]]


def typical_prompts(workload: Workload, batches: int) -> list[list[dict[str, str]]]:
    measures = (lambda batch: sum(r["lengths"][0] for r in batch), lambda batch: max(r["lengths"][0] for r in batch))
    return [row["prompt"] for row in typical(batches_of(workload.rows()), batches, *measures)]


def write_like(workload: Workload, path: Path, count: int) -> None:
    """Many distinct pairs, with the lengths and the words of the workload's."""
    rng, records = random.Random(0), [json.loads(line) for line in workload.data.read_text().splitlines()]
    words = [word for record in records for side in ("prompt", "chosen", "rejected") for word in record[side].split()]
    rng.shuffle(words)
    text = " ".join(words)

    def like(model: str) -> str:
        start = rng.randrange(len(text) - len(model))
        return text[start : start + len(model)]

    with path.open("w") as file:
        for number in range(count):
            if number % _PAIRS_PER_PROMPT == 0:
                record = rng.choice(records)
                prompt = f"{number} {like(record['prompt'])}"
            row = {"prompt": prompt, "chosen": like(record["chosen"]), "rejected": like(record["rejected"])}
            print(json.dumps(row | {"score_chosen": rng.randint(5, 9), "score_rejected": rng.randint(1, 5)}), file=file)


def now() -> float:
    """The clock, once the GPU has finished its work."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = now()
    result = work()
    return now() - start, result


def warm_up(model: Any) -> None:
    """The first passes in a process are slower, while threads start and the weights are read in."""
    with torch.no_grad():
        for _ in range(2):
            model(input_ids=torch.ones(2, 32, dtype=torch.long, device=model.device))
