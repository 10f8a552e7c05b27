"""Whole runs with every callback, for the tests and the benchmark that stop, resume or distribute them."""

from curri_plugins import (
    CurriculumCallback,
    GroupCallback,
    OfflineSamplingCallback,
    OnlineSamplingCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    attach,
    load_preferences,
    online_dataset,
)
from tests import tiny

SPREAD = {"name": "perplexity_spread", "samples": 3, "max_new_tokens": 4}
KL = {"name": "kl_adaptive", "threshold": 0.003, "every": 2, "batches": 2, "max_new_tokens": 4}


class ByLoss:
    """A selector that draws rows by their latest loss. It keeps each result as a list of numbers."""

    def __init__(self):
        self.results = []

    def __call__(self, context):
        losses = {row: round(loss or 0, 2) for row, loss, *_ in self.results}
        weights = [losses.get(row, 2) + 0.01 for row in context.traversal.rows]
        return context.rng.choice(context.traversal.rows, context.size, p=[w / sum(weights) for w in weights])

    def report(self, results):
        self.results += [[each.row, each.loss, each.margin, *each.rewards] for each in results]

    def state_dict(self):
        return {"results": self.results}

    def load_state_dict(self, state):
        self.results = state["results"]


def build(
    folder,
    *,
    online=False,
    lora=False,
    plain=False,
    attached=False,
    rows=21,
    plugins=None,
    listwise=False,
    given=None,
    groups=None,
    **args,
):
    """Two epochs, with a global batch of 4 unless `args` say otherwise. `plugins` are by kind; `groups` are options.

    A `plain` run has TRL's own forward pass and loss.
    """
    plugins = {"prompt_scorer": SPREAD, "reference_policy": KL, "judge": tiny.likes_a} | (plugins or {})
    reference = None if lora else tiny.model()
    scoring = {kind: plugins[kind] for kind in ("prompt_scorer", "pair_scorer", "ordering") if kind in plugins}
    scoring |= (
        {"selector": plugins["selector"]} if "selector" in plugins else {"pacing": "proportional", "smoothing": 0.5}
    )
    callbacks = [
        CurriculumCallback(**scoring, grid=(2, 2)),
        ReferenceUpdateCallback(plugins["reference_policy"]),
        *([] if plain else [PackingCallback()]),
    ]
    if listwise:
        callbacks.append(GroupCallback("lipo", size=256))
    if has_groups := groups is not None or "loss" in plugins:
        callbacks.append(GroupCallback(plugins.get("loss", "all_pairs"), **{"size": 3} | (groups or {})))
    if picker := plugins.get("pair_picker"):
        callbacks.append(OfflineSamplingCallback(picker))
    if online:
        sampler, labels = plugins.get("pair_sampler", "mix_p"), "sampled" if plain else "soft"
        resample_every = "epoch" if online is True else online
        callbacks.append(
            OnlineSamplingCallback(
                sampler,
                plugins["judge"],
                labels,
                None,
                resample_every,
                max_new_tokens=5,
                generator=plugins.get("generator", "local"),
            )
        )
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-2 if lora else 3e-3} | args
    if (picker or listwise or (has_groups and not online)) and "data" not in settings:
        settings["data"] = load_preferences(tiny.rankings(rows), "list")
    data = settings.pop("data", None) or (online_dataset(tiny.prompts(rows)) if online else tiny.pairs(rows))
    peft = tiny.lora() if lora else None
    settings |= {"data": data, "peft": peft, "ref_model": reference, "given": given}
    return (
        attach(tiny.trainer(folder, **settings), *callbacks)
        if attached
        else tiny.trainer(folder, *callbacks, **settings)
    )


def history(trainer):
    """The logs of training, without those of its end."""
    return [log for log in trainer.state.log_history if "loss" in log]


def comparable(trainer):
    """TRL does not restore its count of tokens."""
    return [{name: value for name, value in log.items() if name != "num_tokens"} for log in history(trainer)]
