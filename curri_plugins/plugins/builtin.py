"""Registers the built-in plugins, through the same hook as third-party plugins.

The factories are given as import paths, so that listing the plugins does not import torch.
"""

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

    registry.add_judge("exact_match", "curri_plugins.judges.answers.exact:ExactMatchJudge")
    registry.add_judge("numeric", "curri_plugins.judges.answers.numeric:NumericJudge")
    registry.add_judge("multiple_choice", "curri_plugins.judges.answers.choice:MultipleChoiceJudge")
    registry.add_judge("math", "curri_plugins.judges.answers.symbolic:MathJudge")
    registry.add_judge("reward_model", "curri_plugins.judges.reward_model:RewardModel")
    registry.add_judge("reward_server", "curri_plugins.judges.reward_server:RewardServer")
    registry.add_judge("llm_score", "curri_plugins.judges.llm:LLMScore")
    registry.add_judge("llm_compare", "curri_plugins.judges.llm:LLMCompare")
    registry.add_judge("weighted", "curri_plugins.judges.resolve:Weighted")

    registry.add_loss("all_pairs", "curri_plugins.losses:AllPairs")
    registry.add_loss("regression", "curri_plugins.losses:Regression")
    registry.add_loss("infonca", "curri_plugins.losses:InfoNCA")
    registry.add_loss("lipo", "curri_plugins.losses:LiPO")

    registry.add_filter("duplicate", "curri_plugins.data.duplicates:Duplicate")
    registry.add_filter("near_duplicate", "curri_plugins.data.duplicates:NearDuplicate")
    registry.add_filter("leaked", "curri_plugins.data.duplicates:Leaked")
    registry.add_filter("empty", "curri_plugins.data.filters:Empty")
    registry.add_filter("foreign_turn", "curri_plugins.data.filters:ForeignTurn")
    registry.add_filter("tie", "curri_plugins.data.filters:Tie")
    registry.add_filter("identical", "curri_plugins.data.filters:Identical")
    registry.add_filter("against_scores", "curri_plugins.data.filters:AgainstScores")
    registry.add_filter("contradiction", "curri_plugins.data.filters:Contradiction")
    registry.add_filter("cycle", "curri_plugins.data.filters:Cycle")
    registry.add_filter("stock_response", "curri_plugins.data.filters:StockResponse")
    registry.add_filter("truncated", "curri_plugins.data.filters:Truncated")
    registry.add_filter("identical_when_truncated", "curri_plugins.data.filters:IdenticalWhenTruncated")
    registry.add_filter("dropped_by_template", "curri_plugins.data.filters:DroppedByTemplate")
    registry.add_filter("length_gap", "curri_plugins.data.filters:LengthGap")
    registry.add_filter("score_gap", "curri_plugins.data.filters:ScoreGap")
    registry.add_filter("rip", "curri_plugins.data.filters:RIP")

    registry.add_reader("pairs", "curri_plugins.data.readers.pairs:Pairs")
    registry.add_reader("openai", "curri_plugins.data.readers.pairs:OpenAI")
    registry.add_reader("safe_rlhf", "curri_plugins.data.readers.pairs:SafeRLHF")
    registry.add_reader("winner", "curri_plugins.data.readers.winner:Winner")
    registry.add_reader("scored_responses", "curri_plugins.data.readers.scored:ScoredResponses")
    registry.add_reader("response_rows", "curri_plugins.data.readers.scored:ResponseRows")
    registry.add_reader("oasst_messages", "curri_plugins.data.readers.oasst:Messages")
    registry.add_reader("oasst_trees", "curri_plugins.data.readers.oasst:Trees")
