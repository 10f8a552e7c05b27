"""One process of a launch. `python -m tests.distributed.worker BACKEND FOLDER JOB...` writes FOLDER/JOB-RANK.json."""

import gc
import json
import os
import sys
import time
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from curri_plugins import (
    AutoCallback,
    CurriculumCallback,
    CurriError,
    GroupCallback,
    HealthCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    TargetKLCallback,
    attach,
    load_preferences,
    online_dataset,
)
from curri_plugins.judges.reward_model import RewardModel
from curri_plugins.models.weights import sharding
from tests import held_out_runs, rewarded, scenarios, tiny, vllm_stand_in

RANK = int(os.environ.get("RANK", 0))
FSDP = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap", "state_dict_type": "FULL_STATE_DICT"}
LORA_PARTS = "base_layer", "lora_A.default", "lora_B.default"
# With its usual epsilon, Adam would magnify the rounding that differs between layouts.
GENTLE = {"adam_epsilon": 0.01, "learning_rate": 0.03}


def checksum(model):
    return [
        round(sharding.whole(value).double().square().sum().item(), 7) for value in sharding.parameters(model).values()
    ]


def run(folder, resume=None, **options):
    trainer = scenarios.build(folder, **GENTLE | options)
    watch = tiny.Watch(trainer)
    trainer.train(resume)
    found = {"steps": watch.steps, "history": scenarios.comparable(trainer), "policy": checksum(trainer.model)}
    found["eval_loss"] = tiny.logged(trainer, "eval_loss")
    return found | ({} if trainer.ref_model is None else {"reference": checksum(trainer.ref_model)})


def offline(folder, **options):
    return run(folder, **options)


def online(folder, **options):
    """Also notes how much of the scoring and judging this rank did."""
    scored, judged = [], []

    def scorer(rows, context):
        scored.extend(rows)
        return [sum(samples[0].log_probs) for samples in context.generate(rows, max_new_tokens=12)]

    def judge(prompts, completions):
        judged.extend(prompts)
        return tiny.likes_a(prompts, completions)

    found = run(folder, online=True, rows=12, plugins={"prompt_scorer": scorer, "judge": judge}, **options)
    return found | {"scored": len(scored), "judged": len(judged)}


def online_lora(folder, **options):
    return online(folder, lora=True, **options)


def lockstep(folder, **options):
    """Weights that are never gathered, as when they do not fit."""
    build = tiny.config

    def config(*args, **changes):
        made = build(*args, **changes)
        made.ds3_gather_for_generation = False
        return made

    tiny.config = config
    try:
        return online(folder, **options)
    finally:
        tiny.config = build


def on_vllm(folder, generator=None, **options):
    """One distinct prompt, so that a rank has none to score. Notes how far each sync is from the weights of step 1."""
    generator, expected = generator or {"name": "vllm", "vllm_mode": "server"}, {}
    scorer = scenarios.SPREAD | {"generator": generator}
    plugins = {"generator": generator, "pair_sampler": "mix_p_resampled", "prompt_scorer": scorer}

    def note(step):
        if step == 1:
            expected.update({name: sharding.whole(value).clone() for name, value in sharding.parameters(model).items()})

    with vllm_stand_in.installed() as engines:
        data, policy = online_dataset(tiny.prompts(1) * 4), vllm_stand_in.named(tiny.model())
        settings = {"online": True, "plugins": plugins | {"reference_policy": "fixed"}, "data": data, "policy": policy}
        trainer = scenarios.build(folder, **GENTLE | settings | options)
        model = trainer.model
        trainer.add_callback(tiny.After(note))
        trainer.train()
    name = "model.layers.0.mlp.up_proj"
    if options.get("lora"):
        base, a, b = (expected[f"base_model.model.{name}.{part}.weight"] for part in LORA_PARTS)
        expected[f"{name}.weight"] = base + 2 * b @ a
    received = [[sync[f"{name}.weight"] for sync in engine.syncs] for engine in engines]
    errors = [[(sync - expected[f"{name}.weight"]).abs().max().item() for sync in syncs] for syncs in received]
    return {"errors": errors, "history": scenarios.comparable(trainer)}


def on_broken_vllm(folder, **options):
    try:
        return on_vllm(
            folder, {"name": "vllm", "vllm_mode": "server", "vllm_server_base_url": vllm_stand_in.BROKEN}, **options
        )
    except CurriError as error:
        return {"error": str(error)}


def on_sleeping_vllm(folder, **options):
    return on_vllm(folder, {"name": "vllm", "vllm_enable_sleep_mode": True}, lora=True, **options)


def moved(folder, **options):
    evaluation = {"eval_strategy": "steps", "eval_steps": 6, "given": {"eval_dataset": tiny.pairs(4)}}
    plugins = {"prompt_scorer": "length", "reference_policy": {"name": "interval", "every": 3}}
    trainer = scenarios.build(folder, rows=12, plugins=plugins, **GENTLE | evaluation | options)
    trainer.train()
    found = {"policy": checksum(trainer.model), "reference": checksum(trainer.ref_model)}
    return found | {"losses": tiny.logged(trainer), "eval_loss": tiny.logged(trainer, "eval_loss")}


class Remembering:
    """A judge whose state differs from rank to rank."""

    heard = 0

    def __call__(self, prompts, completions):
        self.heard += len("".join(completions))
        return [reward + self.heard % 7 for reward in tiny.likes_a(prompts, completions)]

    def state_dict(self):
        return {"heard": self.heard}

    def load_state_dict(self, state):
        self.heard = state["heard"]


def resumed(folder, judge=lambda: tiny.likes_a, **options):
    options |= {"online": True, "rows": 12}
    unbroken = run(folder, plugins={"judge": judge()}, save_strategy="steps", save_steps=4, **options)
    dist.barrier()
    unset_hf_deepspeed_config()
    again = run(folder, str(folder / "checkpoint-4"), plugins={"judge": judge()}, **options)
    return {"unbroken": unbroken, "resumed": again}


def resumed_lora(folder, **options):
    return resumed(folder, Remembering, lora=True, **options)


def resumed_from_shards(folder, **options):
    with mock.patch.dict(FSDP, state_dict_type="SHARDED_STATE_DICT"):
        found = resumed(folder, **options)
    assert list(folder.glob("checkpoint-4/*/*.distcp"))
    return found


def resumed_lora_from_shards(folder, **options):
    return resumed_from_shards(folder, lora=True, **options)


def loaded_on_one_rank(folder, is_blank=False, **options):
    """`fsdp_cpu_ram_efficient_loading`. Early releases of transformers 5 leave the other ranks' weights blank."""
    saved, build = folder / f"model-{RANK}", tiny.model
    build().config.save_pretrained(saved)
    save_file(build().state_dict(), saved / "model.safetensors")

    def load():
        with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true"):
            model = AutoModelForCausalLM.from_pretrained(saved)
        for parameter in model.parameters() if is_blank and RANK else ():
            parameter.data.zero_()
        build()  # For the random numbers of the adapter.
        return model

    with mock.patch.dict(FSDP, cpu_ram_efficient_loading=True), mock.patch.object(tiny, "model", load):
        return online(folder, **options)


def lora_loaded_on_one_rank(folder, **options):
    return loaded_on_one_rank(folder, is_blank=True, lora=True, **options)


def blank_reference(folder, **options):
    try:
        return loaded_on_one_rank(folder, is_blank=True, **options)
    except CurriError as error:
        return {"error": str(error)}


def stepwise(folder, **options):
    return run(folder, online="step", rows=8, save_strategy="steps", save_steps=3, **options)


def stepwise_resumed(folder, **options):
    return run(folder, str(folder.parent / "stepwise" / "checkpoint-3"), online="step", rows=8, **options)


def picked(folder, **options):
    return run(folder, rows=8, plugins={"pair_picker": "mix_p", "prompt_scorer": "length"}, **options)


def listwise(folder, **options):
    """Against another model, since between equal ones rounding would decide the ranks."""
    plugins = {"prompt_scorer": "length", "reference_policy": "fixed"}
    return run(folder, rows=8, listwise=True, plugins=plugins, policy=tiny.model(seed=1), **options)


def groups(folder, **options):
    """Ragged, and split into so many parts that some groups straddle two, and the ranks have unequally many."""
    evaluation = {"eval_strategy": "epoch", "per_device_eval_batch_size": 1}
    evaluation["given"] = {"eval_dataset": load_preferences(tiny.rankings(4), "list")}
    settings = {"rows": 8, "plugins": {"prompt_scorer": "length"}, "groups": {"size": 4, "max_tokens": 20}}
    return run(folder, **settings | evaluation | options)


def held_out(folder, **options):
    """With batches that do not divide evenly among the ranks."""
    scorer = {"name": "held_out_margin", "batch_size": 3, "learning_rate": 1e-4}
    found = run(folder, rows=8, plugins={"prompt_scorer": "length", "pair_scorer": scorer}, **options)
    return found | {"margins": load_file(folder / "_curri" / "scores.safetensors")["pairs"].tolist()}


def watched(folder, **options):
    """A health check stops the run, and it is resumed. The reference moves, so each check swaps its start in."""

    def train(resume):
        unset_hf_deepspeed_config()
        plugins = {"prompt_scorer": "length", "reference_policy": {"name": "interval", "every": 1, "max_kl": None}}
        health = HealthCallback(2, max_kl=1e-7, stop=True, num_prompts=3, max_new_tokens=4)
        trainer = attach(scenarios.build(folder, rows=8, plugins=plugins, **GENTLE | options), health)
        trainer.train(resume)
        return trainer

    stopped = train(None).state.global_step
    if dist.is_initialized():
        dist.barrier()
    return {"stopped": stopped, "kl": tiny.logged(train(True), "curri/kl_to_start")}


def steered(folder, **options):
    def train(resume):
        unset_hf_deepspeed_config()
        plugins = {"prompt_scorer": "length", "reference_policy": "fixed"}
        settings = {"rows": 12, "plugins": plugins, "save_strategy": "steps", "save_steps": 4}
        trainer = attach(scenarios.build(folder, **GENTLE | settings | options), TargetKLCallback(0.01))
        trainer.train(resume)
        return tiny.logged(trainer, "learning_rate") + tiny.logged(trainer, "curri/kl_to_start")

    unbroken = train(None)
    if dist.is_initialized():
        dist.barrier()
    return {"unbroken": unbroken, "resumed": train(str(folder / "checkpoint-4"))}


def penalised(folder, **options):
    """The processes share the pairs that decide on the DPOP penalty. The other reference makes it nonzero at once."""
    settings = {"gradient_accumulation_steps": 2, "adam_epsilon": 0.01, "max_steps": 2} | options
    callbacks = AutoCallback("health"), TargetKLCallback(0.01)
    reference = tiny.model()
    reference.lm_head.weight.data[tiny.EOS] += 1e-3
    trainer = tiny.trainer(folder, *callbacks, data=tiny.easy_pairs(8), ref_model=reference, **settings)
    trainer.train()
    return {
        "losses": tiny.logged(trainer),
        "is_on": trainer.state.is_world_process_zero and tiny.plan(folder)["settings"]["dpop"],
    }


def balanced(folder, **options):
    """Long and short rows, with the trainer's own shuffle and with a stream of groups."""

    def train(*callbacks, resume=None, data=None):
        long = tiny.pairs(16).map(lambda row, n: {"chosen": row["chosen"] + " c" * 30 * (n < 8)}, with_indices=True)
        settings = GENTLE | {"per_device_train_batch_size": 4, "max_steps": 4, "save_steps": 3} | options
        trainer = tiny.trainer(folder, *callbacks, data=data or long, **settings)
        watch = tiny.Watch(trainer, paired=data is None)
        trainer.train(resume)
        dist.barrier()
        return {"steps": watch.steps, "losses": tiny.logged(trainer), "policy": checksum(trainer.model)}

    found = {"stock": train(), "packed": train(PackingCallback())}
    found["resumed"] = train(PackingCallback(), resume=str(folder / "checkpoint-3"))
    options["train_sampling_strategy"], lists = "sequential", load_preferences(tiny.rankings(16), "list")
    found["lists"] = train(GroupCallback(), data=lists)
    return found | {"stream": train(GroupCallback(), data=lists.to_iterable_dataset(4))}


def replay(folder, **options):
    return run(folder, online=True, rows=8, groups={}, num_train_epochs=3, **options)


def replay_attached(folder, **options):
    return replay(folder, attached=True, **options)


def selected(folder, **options):
    selector = scenarios.ByLoss()
    found = run(folder, rows=8, plugins={"selector": selector, "prompt_scorer": "length"}, **options)
    return found | {"results": selector.results}


def selected_groups(folder, **options):
    return selected(folder, online="step", groups={}, **options)


def grpo(folder, **options):
    """Three prompts of four responses, so that one prompt's are split between the two processes."""

    def train(resume):
        settings = {"per_device_train_batch_size": 3, "steps_per_generation": 2, "gradient_accumulation_steps": 1}
        callbacks = CurriculumCallback(tiny.column("topic")), HealthCallback(8)
        trainer = rewarded.build(folder, judge := rewarded.Judge(), *callbacks, save_steps=3, **options | settings)
        trainer.train(resume)
        return {
            "calls": judge.calls,
            "policy": checksum(trainer.model),
            "tied": tiny.logged(trainer, "curri/tied_share"),
        }

    unbroken = train(None)
    dist.barrier()
    return {"unbroken": unbroken, "resumed": train(str(folder / "checkpoint-9"))}


def steered_grpo(folder, **options):
    """The curriculum, a KL target and a moving reference, resumed between the two steps of one generation."""

    def train(resume):
        unset_hf_deepspeed_config()
        settings = {"per_device_train_batch_size": 2, "steps_per_generation": 2, "max_steps": 6, "save_steps": 3}
        callbacks = CurriculumCallback(), TargetKLCallback(0.01), ReferenceUpdateCallback("interval", every=2)
        judge, policy = rewarded.Judge(), str(start)
        trainer = rewarded.build(folder / "out", judge, *callbacks, policy=policy, beta=0.1, **options | settings)
        trainer.train(resume)
        found = {name: tiny.logged(trainer, name) for name in ("learning_rate", "curri/kl_to_start")}
        found["updates"] = tiny.logged(trainer, "curri/reference_updates")[-1]
        return found | {
            "calls": judge.calls,
            "policy": checksum(trainer.model),
            "reference": checksum(trainer.ref_model),
        }

    # TRL loads the reference by the name of the policy.
    start, model = folder / f"start-{RANK}", tiny.model(architectures=["LlamaForCausalLM"])
    model.config.save_pretrained(start)
    save_file(model.state_dict(), start / "model.safetensors")
    unbroken = train(None)
    dist.barrier()
    return {"unbroken": unbroken, "resumed": train(str(folder / "out" / "checkpoint-3"))}


def held_out_grpo(folder, **options):
    """Five held-out prompts, in batches of three whose middle one is split between the processes."""

    def train(**given):
        unset_hf_deepspeed_config()
        settings = {"per_device_train_batch_size": 6, "max_steps": 2, "held_out": held_out_runs.rows(range(24, 29))}
        judge = held_out_runs.Correct()
        trainer = held_out_runs.grpo(folder, judge, AutoCallback(), given=given, **options | settings)
        trainer.train()
        dist.barrier()
        return {"seen": judge.seen, "policy": checksum(trainer.model)}

    return {"without": train(eval_dataset=None), "with": train(), "result": held_out_runs.result(folder)}


def packed_grpo(folder, **options):
    """In step 2 the first process has only ties, and in step 3 both have. Then the engine samples, and is resumed."""

    def reward(completion_ids, trainer_state, **_):
        is_tied = trainer_state.global_step == 2 or (trainer_state.global_step, RANK) == (1, 0)
        return [0.5 if is_tied else sum(ids) % 3 + place % 2 / 2 for place, ids in enumerate(completion_ids)]

    def train(*callbacks, resume=None):
        unset_hf_deepspeed_config()
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 2}
        settings |= {"adam_epsilon": 0.1, "learning_rate": 0.03, "policy": tiny.model(), "rows": 16}
        trainer = rewarded.build(folder, reward, *callbacks, **options | settings)
        trainer.train(resume)
        dist.barrier()
        weights = map(sharding.whole, sharding.parameters(trainer.model).values())
        values = [value for weight in weights for value in weight.flatten()[:40].tolist()]
        return values + tiny.logged(trainer, "grad_norm")

    found = {"stock": train(), "packed": train(PackingCallback(generate=False))}
    found["saved"] = tiny.plan(folder)["settings"]["saved_token_share"]
    found["sampled"] = train(PackingCallback())
    return found | {"resumed": train(PackingCallback(), resume=str(folder / "checkpoint-2"))}


def grpo_on_vllm(folder, **options):
    """Notes what this rank's colocated engine draws, as a model of its own and as one of a model's two shards."""
    drawn = {}
    for size in (1, 2):
        settings = {"use_vllm": True, "vllm_mode": "colocate", "vllm_tensor_parallel_size": size, "max_steps": 2}
        with vllm_stand_in.installed() as engines:
            rows = rewarded.prompts(8).map(lambda _: {"prompt": "t0 a"})
            settings |= {"policy": vllm_stand_in.named(tiny.model()), "given": {"train_dataset": rows}}
            rewarded.build(folder, rewarded.Judge(), CurriculumCallback(), **options | settings).train()
        drawn[size] = engines[0].drawn
    return drawn


def resumed_replay(folder, **options):
    # On a CPU, transformers saves a whole model on the first node only.
    return resumed(folder, groups={}, num_train_epochs=3, lora="save_on_each_node" in options, **options)


def from_one_process(folder, **options):
    return run(folder, str(folder.parent / "single" / "checkpoint-4"), online=True, rows=12, **options)


def on_one_disk(folder, **options):
    """Two nodes that both save, into the same folder."""
    shared = folder.parents[1] / "shared"
    return run(shared, online=True, rows=12, **options) | {"rounds": len(tiny.events(shared, "round"))}


def reward_model(folder, **options):
    """Loaded after the trainer's arguments exist, as in a script."""
    saved = folder / str(RANK)
    model = tiny.model(auto=AutoModelForSequenceClassification, num_labels=1)
    model.config.save_pretrained(saved)
    save_file(model.state_dict(), saved / "model.safetensors")
    tiny.tokenizer().save_pretrained(saved)
    expected = RewardModel(model, tiny.tokenizer())(["a"], [" b"])
    arguments = tiny.config(folder, **options)
    return {
        "found": RewardModel(saved)(["a"], [" b"]),
        "expected": expected,
        "stage": arguments.deepspeed_plugin.zero_stage,
    }


def slow(folder, **options):
    def judge(prompts, completions):
        time.sleep(12 * RANK)
        return tiny.likes_a(prompts, completions)

    return run(folder, online=True, rows=4, plugins={"judge": judge}, num_train_epochs=1, **options)


def failing(folder, **options):
    def judge(prompts, completions):
        return [1 / (1 - RANK)] * len(prompts)

    try:
        return run(folder, online=True, rows=4, plugins={"judge": judge}, **options)
    except CurriError as error:
        return {"error": str(error)}


def choose_backend(backend):
    options = {"gradient_accumulation_steps": 1}
    if backend == "ddp":
        dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    elif backend == "nodes":
        options["save_on_each_node"] = True
    elif backend == "fsdp":
        force_fsdp_on_the_cpu()
    else:
        # Accelerate takes a launch without accelerators for a single process, unless DeepSpeed is off.
        PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
        import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # An optional kernel, a minute to compile.
        zero = {"stage": int(backend[-1]), "stage3_param_persistence_threshold": 40}
        automatic = dict.fromkeys(
            ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
        )
        config = {"zero_optimization": zero, "zero_allow_untested_optimizer": True, **automatic}
        options |= {"use_cpu": False, "deepspeed": config}
    return options


def force_fsdp_on_the_cpu():
    """Accelerate offers FSDP on accelerators only, though FSDP2 itself runs on gloo."""
    stock = AcceleratorState.__init__

    def init(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        if self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type = DistributedType.FSDP
            self.fsdp_plugin = FullyShardedDataParallelPlugin(**FSDP)

    AcceleratorState.__init__ = init


if __name__ == "__main__":
    backend, folder, *jobs = sys.argv[1:]
    settings = choose_backend(backend)
    gc.freeze()
    for job in jobs:
        unset_hf_deepspeed_config()  # Or the last job would have the next model initialised by ZeRO, to other values.
        Path(folder, f"{job}-{RANK}.json").write_text(json.dumps(globals()[job](Path(folder, job), **settings)))
    dist.barrier()
    os._exit(0)  # Now and then, a native thread that outlives the interpreter aborts a process whose work is done.
