"""Our own plugins, registered as anyone else's are. Factories are named, not imported, so this needs no torch."""

from curri_plugins.plugins.hookspecs import hookimpl
from curri_plugins.plugins.registry import Registry


@hookimpl
def curri_register(registry: Registry) -> None:
    registry.add_prompt_scorer("perplexity_spread", "curri_plugins.scorers.perplexity:PerplexitySpread")
    registry.add_prompt_scorer("length", "curri_plugins.scorers.stored:Length")
    registry.add_prompt_scorer("column", "curri_plugins.scorers.stored:Column")

    registry.add_pair_scorer("score_gap", "curri_plugins.scorers.stored:ScoreGap")
    registry.add_pair_scorer("column", "curri_plugins.scorers.stored:Column")

    for name in ("sum_pd", "sum_pc", "pd_first", "pc_first", "reverse", "random"):
        registry.add_ordering(name, f"curri_plugins.orderings:{name}")

    registry.add_reference_policy("kl_adaptive", "curri_plugins.references:KLAdaptive")
    registry.add_reference_policy("per_stage", "curri_plugins.references:PerStage")
    registry.add_reference_policy("interval", "curri_plugins.references:Interval")
    registry.add_reference_policy("fixed", "curri_plugins.references:Fixed")

    registry.add_pair_sampler("mix_p", "curri_plugins.samplers:MixP")
    for name in ("on_policy", "reference", "hybrid"):
        registry.add_pair_sampler(name, f"curri_plugins.samplers:{name}")

    registry.add_judge("reward_model", "curri_plugins.judges.reward_model:RewardModel")

    registry.add_reader("pairs", "curri_plugins.data.readers.pairs:Pairs")
    registry.add_reader("scored_responses", "curri_plugins.data.readers.scored:ScoredResponses")
    registry.add_reader("oasst_messages", "curri_plugins.data.readers.oasst:Messages")
    registry.add_reader("oasst_trees", "curri_plugins.data.readers.oasst:Trees")
