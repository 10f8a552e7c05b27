"""Our own plugins, registered as anyone else's are. Factories are named, not imported, so this needs no torch."""

from curri_plugins.plugins.hookspecs import hookimpl
from curri_plugins.plugins.registry import Registry


@hookimpl
def curri_register(registry: Registry) -> None:
    registry.add_prompt_scorer("perplexity_spread", "curri_plugins.curriculum.model_scorers:PerplexitySpread")
    registry.add_prompt_scorer("consensus", "curri_plugins.curriculum.model_scorers:Consensus")
    registry.add_prompt_scorer("reward_spread", "curri_plugins.curriculum.model_scorers:RewardSpread")
    registry.add_prompt_scorer("length", "curri_plugins.curriculum.data_scorers:Length")
    registry.add_prompt_scorer("column", "curri_plugins.curriculum.data_scorers:Column")

    registry.add_pair_scorer("score_gap", "curri_plugins.curriculum.data_scorers:ScoreGap")
    registry.add_pair_scorer("score_spread", "curri_plugins.curriculum.data_scorers:ScoreSpread")
    registry.add_pair_scorer("judge", "curri_plugins.curriculum.model_scorers:JudgedGap")
    registry.add_pair_scorer("reference_margin", "curri_plugins.curriculum.margin:ReferenceMargin")
    registry.add_pair_scorer("held_out_margin", "curri_plugins.curriculum.margin:HeldOutMargin")
    registry.add_pair_scorer("column", "curri_plugins.curriculum.data_scorers:Column")

    for name in ("sum_pd", "sum_pc", "pd_first", "pc_first", "reverse", "random"):
        registry.add_ordering(name, f"curri_plugins.curriculum.grid:{name}")

    registry.add_selector("grid", "curri_plugins.curriculum.schedule:GridSelector")
    registry.add_selector("learnability", "curri_plugins.curriculum.learnability:Learnability")

    registry.add_reference_policy("kl_adaptive", "curri_plugins.references.policies:KLAdaptive")
    registry.add_reference_policy("per_stage", "curri_plugins.references.policies:PerStage")
    registry.add_reference_policy("interval", "curri_plugins.references.policies:Interval")
    registry.add_reference_policy("fixed", "curri_plugins.references.policies:Fixed")

    registry.add_pair_sampler("mix_p", "curri_plugins.sampling.samplers:MixP")
    registry.add_pair_sampler("mix_p_star", "curri_plugins.sampling.samplers:MixPStar")
    registry.add_pair_sampler("mix_p_resampled", "curri_plugins.sampling.samplers:MixPResampled")
    registry.add_pair_sampler("mix_r", "curri_plugins.sampling.samplers:MixR")
    registry.add_pair_sampler("best_worst", "curri_plugins.sampling.samplers:BestWorst")
    for name in ("mix_p_guided", "on_policy", "reference", "hybrid"):
        registry.add_pair_sampler(name, f"curri_plugins.sampling.samplers:{name}")

    registry.add_pair_picker("mix_p", "curri_plugins.sampling.samplers:MixPPicker")
    registry.add_pair_picker("mix_r", "curri_plugins.sampling.samplers:MixRPicker")
    for name in ("uniform", "best_worst"):
        registry.add_pair_picker(name, f"curri_plugins.sampling.samplers:{name}")

    registry.add_generator("local", "curri_plugins.sampling.generators:Local")
    registry.add_generator("server", "curri_plugins.sampling.generators:ServerGenerator")
    registry.add_generator("vllm", "curri_plugins.sampling.vllm:VLLM")

    registry.add_judge("reward_model", "curri_plugins.judges.reward_model:RewardModel")
    registry.add_judge("reward_server", "curri_plugins.judges.reward_server:RewardServer")
    registry.add_judge("llm_score", "curri_plugins.judges.llm:LLMScore")
    registry.add_judge("llm_compare", "curri_plugins.judges.llm:LLMCompare")
    registry.add_judge("weighted", "curri_plugins.judges.resolve:Weighted")

    registry.add_loss("all_pairs", "curri_plugins.losses:AllPairs")
    registry.add_loss("regression", "curri_plugins.losses:Regression")
    registry.add_loss("infonca", "curri_plugins.losses:InfoNCA")
    registry.add_loss("lipo", "curri_plugins.losses:LiPO")

    for name, factory in {
        "duplicate": "copies:Duplicate",
        "near_duplicate": "copies:NearDuplicate",
        "leaked": "copies:Leaked",
        "empty": "labels:Empty",
        "foreign_turn": "labels:ForeignTurn",
        "tie": "labels:Tie",
        "identical": "labels:Identical",
        "against_scores": "labels:AgainstScores",
        "contradiction": "labels:Contradiction",
        "cycle": "labels:Cycle",
        "stock_response": "labels:StockResponse",
        "truncated": "truncation:Truncated",
        "identical_when_truncated": "truncation:IdenticalWhenTruncated",
        "dropped_by_template": "truncation:DroppedByTemplate",
        "length_gap": "gaps:LengthGap",
        "score_gap": "gaps:ScoreGap",
        "rip": "gaps:RIP",
    }.items():
        registry.add_filter(name, f"curri_plugins.data.filters.{factory}")

    registry.add_reader("pairs", "curri_plugins.data.readers.pairs:Pairs")
    registry.add_reader("openai", "curri_plugins.data.readers.pairs:OpenAI")
    registry.add_reader("safe_rlhf", "curri_plugins.data.readers.pairs:SafeRLHF")
    registry.add_reader("winner", "curri_plugins.data.readers.winner:Winner")
    registry.add_reader("scored_responses", "curri_plugins.data.readers.scored:ScoredResponses")
    registry.add_reader("response_rows", "curri_plugins.data.readers.scored:ResponseRows")
    registry.add_reader("oasst_messages", "curri_plugins.data.readers.oasst:Messages")
    registry.add_reader("oasst_trees", "curri_plugins.data.readers.oasst:Trees")
