"""Sampling alone, prompt scoring, the KL check and whole online runs."""

import tempfile
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig
from trl import DPOConfig, DPOTrainer

from benchmarks.workload import BATCH, ON_GPU, STEPS, Workload, timed, typical_prompts, warm_up
from curri_plugins import (
    OnlineSamplingCallback,
    PackingCallback,
    SamplingContext,
    Source,
    attach,
    online_dataset,
    score_prompts,
)
from curri_plugins.curriculum.model_scorers import PerplexitySpread
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.draw import Decoding, Request
from curri_plugins.models.generation.engine import Engine
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.plugins.resolve import resolve
from curri_plugins.references.drift import estimate_kl

SAMPLES, NEW_TOKENS = 10, 128
_UNTRUNCATED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": NEW_TOKENS}


def score(workload: Workload, side: str) -> dict[str, Any]:
    """The work is the number of tokens sampled."""
    model, tokenizer, prompts = workload.model(), workload.tokenizer(), typical_prompts(workload, 2 * workload.scale)
    warm_up(model)
    return {"ours": _ours, "generate": _generate, "generate_batch": _generate_batch}[side](model, tokenizer, prompts)


def _ours(model: Any, tokenizer: Any, prompts: list[Any]) -> dict[str, Any]:
    lengths = []

    class Counting(PerplexitySpread):
        def _spread(self, row: Any, samples: Any) -> float:
            lengths.extend(len(sample.token_ids) for sample in samples)
            return super()._spread(row, samples)

    dataset = Dataset.from_dict({"prompt": prompts})
    with tempfile.TemporaryDirectory() as cache:
        seconds, _ = timed(lambda: score_prompts(dataset, model, Counting(), tokenizer=tokenizer, cache_dir=cache))
    return {"seconds": seconds, "work": sum(lengths)}


@torch.no_grad()
def _generate(model: Any, tokenizer: Any, prompts: list[Any]) -> dict[str, Any]:
    """`generate` on a batch of prompts, then one pass over each prompt's samples for their log-probabilities."""
    generating, scoring, tokens = 0.0, 0.0, 0
    for start in range(0, len(prompts), BATCH):
        chats = prompts[start : start + BATCH]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        inputs = inputs.to(model.device)
        seconds, sequences = timed(
            lambda inputs=inputs: model.generate(**inputs, **_UNTRUNCATED, num_return_sequences=SAMPLES)
        )
        responses = sequences[:, inputs["input_ids"].shape[1] :]
        is_end = responses == tokenizer.eos_token_id
        real = is_end.cumsum(1) - is_end.long() == 0
        mask = torch.cat([inputs["attention_mask"].repeat_interleave(SAMPLES, 0), real.long()], dim=1)
        generating, tokens = generating + seconds, tokens + int(real.sum())
        for ids, seen in zip(sequences.split(SAMPLES), mask.split(SAMPLES), strict=True):
            scoring += timed(lambda ids=ids, seen=seen, n=responses.shape[1]: _log_probs(model, ids, seen, n))[0]
    return {"seconds": generating + scoring, "generate_seconds": generating, "work": tokens}


def _log_probs(model: Any, ids: torch.Tensor, mask: torch.Tensor, count: int) -> torch.Tensor:
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(
        input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=count + 1, use_cache=False
    ).logits
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, -count:, None])


def _generate_batch(model: Any, tokenizer: Any, prompts: list[Any]) -> dict[str, Any]:
    ids = [tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"] for prompt in prompts]
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = GenerationConfig(**_UNTRUNCATED, **ends, num_return_sequences=SAMPLES)
    # Left to itself, it sizes its cache to most of the machine's memory.
    cache = (
        None if model.device.type == "cuda" else ContinuousBatchingConfig(max_memory_percent=0.25, max_batch_tokens=512)
    )
    seconds, results = timed(lambda: model.generate_batch(ids, config, cache, progress_bar=False))
    if len(results) != SAMPLES * len(prompts):
        raise RuntimeError(f"generate_batch returned {len(results)} of {SAMPLES * len(prompts)} samples")
    return {"seconds": seconds, "work": sum(len(result.generated_tokens) for result in results.values())}


def against_vllm(workload: Workload, side: str) -> dict[str, Any]:
    """Tokens with their log-probabilities. The warm-up is a short call of the same kind, on other prompts."""
    chat_tokenizer = ChatTokenizer(workload.tokenizer())
    prompts = [tuple(chat_tokenizer.encode(prompt)) for prompt in typical_prompts(workload, 3 * workload.scale)]
    if side == "vllm":
        from vllm import LLM, SamplingParams

        llm = LLM(
            workload.model_name,
            dtype="bfloat16" if workload.bf16 else "float32",
            max_model_len=2048,
            enforce_eager=not ON_GPU,
        )

        def sample(some: list[Any], tokens: int) -> int:
            settings = SamplingParams(n=SAMPLES, max_tokens=tokens, logprobs=0)
            found = llm.generate([{"prompt_token_ids": list(ids)} for ids in some], settings, use_tqdm=False)
            return sum(len(output.token_ids) for each in found for output in each.outputs)
    else:
        engine = Engine(Network(workload.model()), None, chat_tokenizer.end_tokens)

        def sample(some: list[Any], tokens: int) -> int:
            requests = [Request(ids, seed, tokens, is_chat=True) for seed, ids in enumerate(some * SAMPLES)]
            return sum(len(response.token_ids) for response in engine.sample(requests, Decoding()))

    sample([ids[::-1][:32] for ids in prompts], 16)
    seconds, tokens = timed(lambda: sample(prompts, NEW_TOKENS))
    return {"seconds": seconds, "work": tokens}


def under_lora(workload: Workload, side: str) -> dict[str, Any]:
    """A pair for each prompt, from the sampler's sources. Each response runs to its limit, on both sides."""
    model = get_peft_model(workload.model(), LoraConfig(r=16, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=1e-3)
    chat_tokenizer, sampler = ChatTokenizer(workload.tokenizer()), resolve("pair_sampler", side).instance
    prompts = [tuple(chat_tokenizer.encode(prompt)) for prompt in typical_prompts(workload, 3 * workload.scale)]
    # The coins are spread evenly, so that a few prompts are mixed as often as many would be.
    coins = SimpleNamespace(random=iter((np.arange(len(prompts)) + 0.5) / len(prompts)).__next__)
    sources = [(ids, source) for ids in prompts for source in sampler(SamplingContext({}, 1, coins))]
    engine = Engine(Network(model), Network.reference_of(model), lambda is_chat: ())
    engine.sample([Request(prompts[0][:8], 0, 2, Source(0.5, 0.5))], Decoding())
    requests = [Request(ids, seed, NEW_TOKENS, source) for seed, (ids, source) in enumerate(sources)]
    return {"seconds": timed(lambda: engine.sample(requests, Decoding(0.7)))[0], "work": len(requests) * NEW_TOKENS}


def kl_check(workload: Workload) -> dict[str, Any]:
    """The work is the number of prompts."""
    policy, reference = workload.model(), workload.model()
    chat_tokenizer = ChatTokenizer(workload.tokenizer(), policy)
    prompts = [chat_tokenizer.encode(prompt) for prompt in typical_prompts(workload, 4 * workload.scale)]
    warm_up(policy)
    warm_up(reference)
    models = Models(Network(policy), Network(reference), chat_tokenizer)
    return {"seconds": timed(lambda: estimate_kl(models, prompts, seed=0, max_new_tokens=64))[0], "work": len(prompts)}


def online(workload: Workload, side: str) -> dict[str, Any]:
    """All sides sample at every step. The work is the number of pairs."""
    model, reference, tokenizer = workload.model(), workload.model(), workload.tokenizer()
    prompts = typical_prompts(workload, STEPS * workload.scale)
    warm_up(model)
    warm_up(reference)

    def judge(completions: list[Any], **columns: Any) -> list[float]:
        return [len(set(completion[0]["content"])) / 10 for completion in completions]

    with tempfile.TemporaryDirectory() as folder:
        settings = workload.trainer_settings(folder) | {"num_train_epochs": 1, "learning_rate": 1e-5}
        settings["gradient_checkpointing"] = False  # With it, the peer would generate without a cache.
        sampling: dict[str, Any] = {"max_new_tokens": 64, "temperature": 0.7}
        if side == "trl":
            from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

            config, dataset = OnlineDPOConfig(**settings, **sampling), Dataset.from_dict({"prompt": prompts})
            trainer = OnlineDPOTrainer(
                model, reference, judge, config, train_dataset=dataset, processing_class=tokenizer
            )
        else:
            dataset = online_dataset(prompts)
            trainer = DPOTrainer(
                model, reference, DPOConfig(**settings), train_dataset=dataset, processing_class=tokenizer
            )
            attach(trainer, OnlineSamplingCallback(side, judge, resample_every="step", **sampling), PackingCallback())
        seconds, _ = timed(trainer.train)
    return {
        "seconds": seconds,
        "work": len(prompts),
        "mixed_share": trainer.state.log_history[-1].get("curri/mixed_share"),
    }
