"""The runs that each format's fixture holds a checkpoint of. `python -m tests.stored_runs FIXTURE` records them.

They use plain SGD at a constant learning rate, so that resuming needs none of the trainer's pickles.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from curri_plugins import (
    CurriculumCallback,
    GroupCallback,
    OfflineSamplingCallback,
    OnlineSamplingCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    SoftLabelCallback,
    attach,
    load_preferences,
    online_dataset,
)
from curri_plugins.cli.main import main
from tests import tiny

MODEL = Path(__file__).parent / "fixtures" / "v1" / "model"
STOP = 2
UNWANTED = shutil.ignore_patterns("*.pt", "*.pth", "*.bin", "*.md", "*.jinja", "tokenizer*")
ARGS = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_steps": 6, "logging_steps": 1}
ARGS |= {"save_strategy": "steps", "save_steps": STOP, "per_device_train_batch_size": 2}


def _online(prompts=6, **options):
    return online_dataset(tiny.prompts(prompts)), OnlineSamplingCallback(
        judge=tiny.likes_a, max_new_tokens=4, **options
    )


def _lists(callback):
    return load_preferences(tiny.rankings(6), "list"), callback


SCRIPTS = {
    "pairs": lambda: (tiny.pairs(6),),
    "soft": lambda: (tiny.pairs(6), SoftLabelCallback(reward_scale=0.5)),
    "listwise": lambda: _lists(GroupCallback("lipo", size=256)),
    "picked": lambda: _lists(OfflineSamplingCallback()),
    "rounds": _online,
    "rounds_hard": lambda: _online(sampler="best_worst", labels="hard"),
    "steps": lambda: _online(resample_every="step"),
    "groups": lambda: _lists(GroupCallback(size=3)),
    "pooled": lambda: (load_preferences(tiny.rankings(6), "adjacent"), GroupCallback(labels="hard")),
    "replay": lambda: (*_online(prompts=2), GroupCallback(size=3)),
    "replay_steps": lambda: (*_online(prompts=2, resample_every="step"), GroupCallback(size=3)),
    "contrary": lambda: (tiny.pairs(6, score_rejected=[2.0] * 6), GroupCallback()),
}
COMMANDS = {
    "split": ["--dataset_name", "pairs.jsonl", "--test_size", "0.25", "--seed", "1", "--data_seed", "7"],
    "folder": ["--dataset_name", "folder"],
    "judged": ["--dataset_name", "pairs.jsonl", "--judge", "./judge", "--max_new_tokens", "4"],
    "history": ["--dataset_name", "history.jsonl"],
}
DEFAULT_COMMANDS = {
    "bare": ["--dataset_name", "ranked.jsonl", "--per_device_train_batch_size", "18"],
    "recommended": ["--dataset_name", "ranked.jsonl", "--per_device_train_batch_size", "18", "--recipe", "recommended"],
    "stored_groups": [
        "--dataset_name",
        "ranked.jsonl",
        "--per_device_train_batch_size",
        "18",
        "--labels",
        "soft",
        "--groups",
    ],
}
"""With no method and no length named, and enough prompts for some to be held out."""


def script(name, folder, data=None):
    own, *callbacks = SCRIPTS[name]()
    callbacks += [CurriculumCallback("length", grid=(2, 2)), ReferenceUpdateCallback("interval", every=2, alpha=0.5)]
    policy, lora = AutoModelForCausalLM.from_pretrained(MODEL), tiny.lora(r=2, target_modules=["v_proj"])
    policy.name_or_path = policy.config.name_or_path = "model"
    return attach(
        tiny.trainer(folder, *callbacks, PackingCallback(), data=data or own, policy=policy, peft=lora, **ARGS)
    )


def command(name):
    """Writes the model and the data into the working folder. The run goes to `out`."""
    shutil.copytree(MODEL, "model", dirs_exist_ok=True)
    tiny.tokenizer().save_pretrained("model")
    tiny.pairs(8).to_json("pairs.jsonl")
    if name == "judged":  # RewardTrainer's, with a chat template.
        judge = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1)
        judge.score.weight.data.fill_(0.1)
        judge.save_pretrained("judge")
        tiny.tokenizer().save_pretrained("judge")
        Path("judge/README.md").write_text("reward-trainer")
    tiny.pairs(8, score_chosen=[0.0, 1.0] * 4).to_json("folder/train.jsonl")
    tiny.pairs(8, history=[[["c", "d"]]] * 8).to_json("history.jsonl")
    lists = (
        {
            "question": f"t{n % 48} t{n // 48}",
            "context": "c",
            "responses": [" a", " b", " c"],
            "scores": [n % 2 + 1, 1, 0],
        }
        for n in range(104)
    )
    Path("ranked.jsonl").write_text("\n".join(map(json.dumps, lists)))
    is_default = name in DEFAULT_COMMANDS
    args = {setting: value for setting, value in ARGS.items() if not (is_default and setting == "max_steps")}
    flags = [word for setting, value in args.items() for word in (f"--{setting}", str(value))]
    flags += ["--use_peft", "--lora_r", "2", "--gradient_checkpointing", "false"]
    flags += ["--lora_target_modules", "v_proj", "v_proj"]  # TRL 1.0 takes one alone for a pattern.
    if not is_default:
        flags += ["--prompt_scorer", "length", "--reference_policy", "{name: interval, every: 3}"]
    return [
        "train",
        "--model_name_or_path",
        "model",
        "--output_dir",
        "out",
        *flags,
        *(COMMANDS | DEFAULT_COMMANDS)[name],
    ]


def losses(folder):
    return tiny.metrics(folder, "loss")


def record(fixture):
    for name in (*SCRIPTS, *COMMANDS, *DEFAULT_COMMANDS):
        if (target := fixture / "runs" / name).exists() or (name == "judged" and fixture.name != "v2"):
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            script(name, "out").train() if name in SCRIPTS else main(command(name))
            shutil.copytree(f"out/checkpoint-{STOP}", target / f"checkpoint-{STOP}", ignore=UNWANTED)
            shutil.copytree("out/_curri", target / "_curri", ignore=shutil.ignore_patterns(".*"))


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
