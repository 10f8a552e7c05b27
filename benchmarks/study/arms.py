"""What is compared. An arm is a way to pair the data, and the arguments of each callback that it uses."""

from dataclasses import asdict, dataclass, replace
from typing import Any

Options = dict[str, Any] | None


@dataclass(frozen=True)
class Arm:
    name: str
    control: str | None
    """The arm that lacks only what this one tests."""
    pairs: str = "top"
    curriculum: Options = None
    reference: Options = None
    online: Options = None
    offline: Options = None
    soft_labels: Options = None
    listwise: Options = None
    half_steps: bool = False
    constant_rate: bool = False
    """Otherwise it falls linearly to 0, as the trainer has it by default."""

    @property
    def method(self) -> dict[str, Any]:
        """All that decides its results."""
        unset = {"name": self.name, "control": self.control, "half_steps": False, "constant_rate": False}
        if self.online is not None:
            unset["pairs"] = self.pairs
        return {key: value for key, value in asdict(self).items() if value not in (None, unset.get(key))}

    def vary(self, name: str, **changes: Any) -> "Arm":
        return replace(self, name=name, control=self.name, **changes)

    def halved(self) -> "Arm":
        return replace(self, name=f"{self.name}/half", control=DPO.name, half_steps=True)


def _kl(threshold: float = 0.05) -> dict[str, Any]:
    return {"policy": "kl_adaptive", "threshold": threshold}


DPO = Arm("dpo", None, pairs="best_worst")
POOLED = DPO.vary("pooled", pairs="top")
SUM_PD = POOLED.vary("sum_pd", curriculum={})
CURRI_DPO = SUM_PD.vary("sum_pd+kl", reference=_kl())
SOFT = POOLED.vary("pooled+soft", soft_labels={})
PICKED = SOFT.vary("pick_uniform", pairs="list", soft_labels=None, offline={"picker": "uniform"})
ON_POLICY = DPO.vary("on_policy", online={"sampler": "on_policy"})
MIX_P = ON_POLICY.vary("mix_p", online={"sampler": "mix_p"})
ON_POLICY_HARD = ON_POLICY.vary("on_policy+hard", online={"sampler": "on_policy", "labels": "hard"})
MIX_P_HARD = ON_POLICY_HARD.vary("mix_p+hard", online={"sampler": "mix_p", "labels": "hard"})
MOVING = MIX_P.vary("mix_p+kl", reference=_kl())
EVERYTHING = MOVING.vary("everything", curriculum={})
BEST_WORST = ON_POLICY.vary("best_worst", online={"sampler": "best_worst", "candidates": 4})
DPO_SOFT = DPO.vary("dpo+soft", soft_labels={})
CONSTANT = POOLED.vary("pooled+constant", constant_rate=True)
# A fresh pair for every place takes twice the judge's calls for a step, so these have half the steps.
EACH_STEP = DPO.vary("on_policy/step", online={"sampler": "on_policy", "resample_every": "step"}, half_steps=True)

FAMILIES = {
    "Baselines": [DPO, POOLED, DPO.vary("lipo", pairs="list", listwise={})],
    "Curriculum": [
        POOLED.vary("pd_only", curriculum={"grid": [1, 3]}),
        POOLED.vary("pc_only", curriculum={"grid": [3, 1]}),
        SUM_PD,
        *(
            POOLED.vary(ordering, curriculum={"ordering": ordering})
            for ordering in ("sum_pc", "pd_first", "pc_first", "reverse", "random")
        ),
        *(SUM_PD.vary(f"grid_{bins}", curriculum={"grid": [bins, bins]}) for bins in (2, 4, 5)),
        SUM_PD.vary("equal_pacing", curriculum={"pacing": "equal"}),
        SUM_PD.vary("no_smoothing", curriculum={"smoothing": 0}),
    ],
    "Reference": [
        SUM_PD.vary("sum_pd+per_stage", reference={"policy": "per_stage"}),
        SUM_PD.vary("sum_pd+kl_0.01", reference=_kl(0.01)),
        CURRI_DPO,
        SUM_PD.vary("sum_pd+kl_0.25", reference=_kl(0.25)),
    ],
    "Stored scores": [
        SOFT,
        PICKED,
        *(PICKED.vary(f"pick_{picker}", offline={"picker": picker}) for picker in ("best_worst", "mix_r", "mix_p")),
    ],
    "Online": [
        ON_POLICY,
        *(ON_POLICY.vary(sampler, online={"sampler": sampler}) for sampler in ("reference", "hybrid")),
        BEST_WORST,
        MIX_P,
        ON_POLICY_HARD,
        MIX_P_HARD,
        MOVING,
        MOVING.vary("mix_p+kl+initial", online={"sampler": "mix_p", "anchor": "initial"}),
        EVERYTHING,
    ],
    "Remedies": [
        SUM_PD.vary("log_spread", curriculum={"prompt_scorer": "log_spread"}),
        SUM_PD.vary("replay", curriculum={"pair_scorer": "replay"}),
        CONSTANT,
        CONSTANT.vary("sum_pd+constant", curriculum={}),
        SOFT.vary("sum_pd+soft", curriculum={}),
        DPO_SOFT,
        DPO_SOFT.vary("dpo+soft+pd_only", curriculum={"grid": [1, 3]}),
        BEST_WORST.vary("mixed_best_worst", online={"sampler": "mixed_best_worst", "candidates": 4}),
    ],
    "Half the steps": [
        *(arm.halved() for arm in (DPO, CURRI_DPO, MIX_P, EVERYTHING, DPO_SOFT, BEST_WORST)),
        EACH_STEP,
        EACH_STEP.vary("mix_p/step", online={"sampler": "mix_p", "resample_every": "step"}),
    ],
}

ARMS = {arm.name: arm for family in FAMILIES.values() for arm in family}

HEADLINE = [
    "pooled",
    "sum_pd",
    "sum_pd+kl",
    "on_policy",
    "mix_p",
    "everything",
    "dpo+soft",
    "pooled+soft",
    "best_worst",
]
"""Plotted, and compared with stock DPO as well as with their controls."""

BY_TASK = {
    "solvable": list(ARMS),
    "generation": ["dpo", *HEADLINE, "dpo/half", "sum_pd+kl/half", "dpo+soft/half", "best_worst/half"],
    "preferences": ["dpo", "pooled", "lipo", "sum_pd", "sum_pd+kl", "dpo+soft", "pooled+soft"],
}
