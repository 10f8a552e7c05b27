"""Callbacks for TRL's trainers. Start with `AutoCallback`, which chooses among the others.

The names in `__all__`, here and in `curri_plugins.testing` and `curri_plugins.theory`, are the whole public surface.
Those that need torch are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from curri_plugins.base.errors import CurriError, CurriWarning
from curri_plugins.plugins.hookspecs import hookimpl
from curri_plugins.plugins.protocols import (
    Candidate,
    Choice,
    Example,
    Filter,
    GenerationContext,
    GenerationRequest,
    Generator,
    Judge,
    Loss,
    Ordering,
    Pair,
    PairPicker,
    PairSampler,
    Ranking,
    Reader,
    ReadingContext,
    ReferenceContext,
    ReferencePolicy,
    RowResult,
    Sample,
    SamplingContext,
    Scorer,
    ScoringContext,
    SelectionContext,
    Selector,
    Source,
    Traversal,
)
from curri_plugins.plugins.registry import Registry

if TYPE_CHECKING:
    from curri_plugins.curriculum.scoring import score_pairs, score_prompts
    from curri_plugins.data.auditing.audit import audit
    from curri_plugins.data.preferences import load_preferences
    from curri_plugins.data.prompts import online_dataset
    from curri_plugins.evaluation.comparing.compare import compare
    from curri_plugins.evaluation.evaluate import evaluate
    from curri_plugins.judges.answers.choice import MultipleChoiceJudge
    from curri_plugins.judges.answers.exact import ExactMatchJudge
    from curri_plugins.judges.answers.numeric import NumericJudge
    from curri_plugins.judges.answers.symbolic import MathJudge
    from curri_plugins.training.attach import attach
    from curri_plugins.training.features.auto import AutoCallback
    from curri_plugins.training.features.curriculum import CurriculumCallback
    from curri_plugins.training.features.groups import GroupCallback, SoftLabelCallback
    from curri_plugins.training.features.health import HealthCallback
    from curri_plugins.training.features.packing import PackingCallback
    from curri_plugins.training.features.reference import ReferenceUpdateCallback
    from curri_plugins.training.features.sampling import OfflineSamplingCallback, OnlineSamplingCallback
    from curri_plugins.training.features.target_kl import TargetKLCallback

__all__ = [
    "AutoCallback",
    "Candidate",
    "Choice",
    "CurriError",
    "CurriWarning",
    "CurriculumCallback",
    "ExactMatchJudge",
    "Example",
    "Filter",
    "GenerationContext",
    "GenerationRequest",
    "Generator",
    "GroupCallback",
    "HealthCallback",
    "Judge",
    "Loss",
    "MathJudge",
    "MultipleChoiceJudge",
    "NumericJudge",
    "OfflineSamplingCallback",
    "OnlineSamplingCallback",
    "Ordering",
    "PackingCallback",
    "Pair",
    "PairPicker",
    "PairSampler",
    "Ranking",
    "Reader",
    "ReadingContext",
    "ReferenceContext",
    "ReferencePolicy",
    "ReferenceUpdateCallback",
    "Registry",
    "RowResult",
    "Sample",
    "SamplingContext",
    "Scorer",
    "ScoringContext",
    "SelectionContext",
    "Selector",
    "SoftLabelCallback",
    "Source",
    "TargetKLCallback",
    "Traversal",
    "attach",
    "audit",
    "compare",
    "evaluate",
    "hookimpl",
    "load_preferences",
    "online_dataset",
    "score_pairs",
    "score_prompts",
]

_IMPORTED_ON_USE = {
    "AutoCallback": "training.features.auto",
    "CurriculumCallback": "training.features.curriculum",
    "ExactMatchJudge": "judges.answers.exact",
    "GroupCallback": "training.features.groups",
    "HealthCallback": "training.features.health",
    "MathJudge": "judges.answers.symbolic",
    "MultipleChoiceJudge": "judges.answers.choice",
    "NumericJudge": "judges.answers.numeric",
    "OfflineSamplingCallback": "training.features.sampling",
    "OnlineSamplingCallback": "training.features.sampling",
    "PackingCallback": "training.features.packing",
    "ReferenceUpdateCallback": "training.features.reference",
    "SoftLabelCallback": "training.features.groups",
    "TargetKLCallback": "training.features.target_kl",
    "attach": "training.attach",
    "audit": "data.auditing.audit",
    "compare": "evaluation.comparing.compare",
    "evaluate": "evaluation.evaluate",
    "load_preferences": "data.preferences",
    "online_dataset": "data.prompts",
    "score_pairs": "curriculum.scoring",
    "score_prompts": "curriculum.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
