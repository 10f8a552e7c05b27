"""Real processes under torchrun, on gloo. Each launch runs several jobs, since starting one is slow."""

import json
import math
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import held_out_runs, rewarded
from tests.distributed import worker

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
COMMON = (
    *("held_out", "groups", "replay", "resumed_replay", "watched", "steered", "on_vllm", "on_sleeping_vllm"),
    *("held_out_grpo", "penalised"),
)
JOBS = {
    "ddp": [
        *("offline", "online", "moved", "resumed", "from_one_process", "slow", "failing", "on_broken_vllm"),
        *("stepwise", "stepwise_resumed", "picked", "listwise", *COMMON),
        *("replay_attached", "selected", "selected_groups", "grpo", "grpo_on_vllm", "balanced", "packed_grpo"),
    ],
    "fsdp": [
        *("online", "online_lora", "lockstep", "moved", "resumed", "resumed_lora", "resumed_from_shards", "stepwise"),
        *("loaded_on_one_rank", "lora_loaded_on_one_rank", "blank_reference", "resumed_lora_from_shards", *COMMON),
        *("selected", "steered_grpo", "packed_grpo"),
    ],
    "zero2": ["online", "moved", "resumed", "groups", "steered", "steered_grpo", "packed_grpo"],
    "zero3": [
        *("online", "online_lora", "lockstep", "moved", "resumed", "resumed_lora", "reward_model", "stepwise"),
        *("listwise", "steered_grpo", "packed_grpo", *COMMON),
    ],
    "nodes": ["offline", "resumed_lora", "on_one_disk", "resumed_replay"],
}


def with_job(job):
    return [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name, jobs in JOBS.items() if job in jobs]


def launch(backend, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    nodes = [folder / "node0", folder / "node1"] if backend == "nodes" else [folder]
    processes = []
    for number, node in enumerate(nodes):
        node.mkdir(exist_ok=True)
        layout = ["--nnodes", str(len(nodes)), "--node-rank", str(number), "--nproc-per-node", str(2 // len(nodes))]
        command = [sys.executable, "-m", "torch.distributed.run", *layout, *address, "-m", worker.__name__]
        # Each node has its own caches and folder, as if they shared no disk.
        disks = {"CURRI_CACHE": str(node / "cache"), "HF_HOME": str(node / "home"), "GLOO_SOCKET_IFNAME": "lo"}
        with (node / "log").open("w") as log:
            arguments = [*command, backend, str(node), *JOBS[backend]]
            processes.append(subprocess.Popen(arguments, cwd=ROOT, env=os.environ | disks, stdout=log, stderr=log))
    try:
        codes = [process.wait(900) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(codes), (nodes[codes.index(max(codes, key=abs))] / "log").read_text()[-6000:]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """One process with the same global batch."""
    found = {}

    def run(job):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CURRI_CACHE", str(tmp_path_factory.mktemp("cache")))
            if job not in found:
                found[job] = getattr(worker, job)(tmp_path_factory.mktemp(job))
        return found[job]

    return run


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folders, saved = {}, {}

    def results(backend, job):
        if backend.startswith("zero") and not find_spec("deepspeed"):
            pytest.skip("deepspeed is not installed")
        if backend not in folders:
            folders[backend] = folder = tmp_path_factory.mktemp(backend)
            if "from_one_process" in JOBS[backend]:
                saved.update(worker.run(folder / "single", online=True, rows=12, save_strategy="steps", save_steps=4))
            launch(backend, folder)
        return [json.loads(next(folders[backend].rglob(f"{job}-{rank}.json")).read_text()) for rank in (0, 1)]

    results.folders, results.saved = folders, saved
    return results


def ours(history):
    return [
        {name: value for name, value in log.items() if name.startswith("curri/") or name == "loss"} for log in history
    ]


def assert_same_run(first, second, expected):
    assert first["history"] == second["history"]
    assert first["policy"] == second["policy"]
    assert ours(first["history"]) == [pytest.approx(log, abs=2e-4) for log in ours(expected["history"])]


@pytest.mark.parametrize("backend", with_job("on_vllm"))
@pytest.mark.parametrize(("job", "engines"), [("on_vllm", [1, 0]), ("on_sleeping_vllm", [1, 1])])
def test_vllm_gets_whole_weights_before_each_round(ranks, backend, job, engines):
    first, second = ranks(backend, job)
    assert [len(found["errors"]) for found in (first, second)] == engines
    for errors in (*first["errors"], *second["errors"]):
        assert errors[-1] < 1e-7 < 1e-6 < errors[0]
    assert first["history"] == second["history"]
    assert first["history"][-1]["curri/effective_sample_size"] > 1


@pytest.mark.parametrize("backend", with_job("on_broken_vllm"))
def test_an_error_of_the_vllm_server_reaches_every_rank(ranks, backend):
    assert all("Request failed: 500" in found["error"] for found in ranks(backend, "on_broken_vllm"))


@pytest.mark.parametrize("backend", with_job("offline"))
def test_every_row_is_covered_and_the_tail_is_filled_from_the_current_cell(ranks, single, backend):
    first, second = ranks(backend, "offline")
    expected = single("offline")
    together = [a + b for a, b in zip(first["steps"], second["steps"], strict=True)]
    assert {row for step in together for row in step} == set(range(21))
    for step, alone in zip(together, expected["steps"], strict=True):
        assert sorted(step[: len(alone)]) == sorted(alone)
    assert set(together[-1]) <= {row for step in expected["steps"][-4:] for row in step}
    stages = [[log["curri/stage"] for log in found["history"]] for found in (first, second, expected)]
    assert stages[0] == stages[1] == stages[2]


@pytest.mark.parametrize(
    ("backend", "job"),
    [
        pytest.param(*p.values, job, marks=p.marks)
        for job in ("online", "online_lora", "lockstep", "loaded_on_one_rank", "lora_loaded_on_one_rank")
        for p in with_job(job)
    ],
)
def test_two_processes_share_the_work_and_train_as_one(ranks, single, backend, job):
    first, second = ranks(backend, job)
    expected = single("online_lora" if "lora" in job else "online")
    assert_same_run(first, second, expected)
    assert [a + b for a, b in zip(first["steps"], second["steps"], strict=True)] == expected["steps"]
    assert first["scored"] == second["scored"] == expected["scored"] / 2
    assert first["judged"] == second["judged"] == expected["judged"] / 2
    assert first["history"][-1]["curri/reference_updates"] > 0
    assert first["history"][-1]["curri/mixed_share"] > 0


@pytest.mark.parametrize(
    ("backend", "job"),
    [
        pytest.param(*p.values, job, marks=p.marks)
        for job in ("stepwise", "picked", "listwise", "groups", "replay")
        for p in with_job(job)
    ],
)
def test_other_pairs_and_groups_train_as_on_one_process(ranks, single, backend, job):
    assert_same_run(*ranks(backend, job), single(job))
    assert ranks(backend, job)[0]["eval_loss"] == pytest.approx(single(job)["eval_loss"], abs=2e-4)


@pytest.mark.xdist_group("ddp")
def test_packing_evens_out_the_processes_and_changes_no_step_and_a_stream_is_shared_as_a_dataset_is(ranks):
    first, second = ranks("ddp", "balanced")

    def long_rows(run):
        return [
            [sum(row < 8 for row in rows) for rows in step]
            for step in zip(first[run]["steps"], second[run]["steps"], strict=True)
        ]

    assert max(abs(a - b) for a, b in long_rows("stock")) > 1 >= max(abs(a - b) for a, b in long_rows("packed"))
    assert first["packed"]["losses"] == pytest.approx(first["stock"]["losses"], abs=1e-4)
    assert first["resumed"]["policy"] == first["packed"]["policy"]
    for found in (first, second):
        assert found["stream"] == found["lists"]


@pytest.mark.parametrize("backend", with_job("held_out"))
def test_held_out_margins_are_those_of_one_process(ranks, single, backend):
    assert_same_run(*ranks(backend, "held_out"), single("held_out"))
    assert ranks(backend, "held_out")[0]["margins"] == pytest.approx(single("held_out")["margins"], abs=1e-4)


@pytest.mark.parametrize("backend", with_job("watched"))
def test_health_checks_are_those_of_one_process(ranks, single, backend):
    expected = single("watched")
    assert (expected["stopped"], len(expected["kl"])) == (2, 4)
    assert ranks(backend, "watched") == [{"stopped": 2, "kl": pytest.approx(expected["kl"], rel=0.01)}] * 2


@pytest.mark.xdist_group("ddp")
def test_pairs_at_every_step_resume_exactly(ranks):
    for unbroken, resumed in zip(ranks("ddp", "stepwise"), ranks("ddp", "stepwise_resumed"), strict=True):
        assert resumed == unbroken | {"steps": unbroken["steps"][3:]}


@pytest.mark.parametrize("backend", with_job("moved"))
def test_an_update_is_a_whole_copy_on_every_rank(ranks, single, backend):
    for found in ranks(backend, "moved"):
        assert found["reference"] == found["policy"]
        assert found["losses"][3] == pytest.approx(math.log(2), abs=1e-5)
        assert found["eval_loss"] == pytest.approx(single("moved")["eval_loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("backend", "job"),
    [
        pytest.param(*p.values, job, marks=p.marks)
        for job in ("resumed", "resumed_lora", "resumed_replay", "resumed_from_shards", "resumed_lora_from_shards")
        for p in with_job(job)
    ],
)
def test_resuming_is_exact(ranks, backend, job):
    for found in ranks(backend, job):
        assert found["resumed"] == found["unbroken"] | {"steps": found["unbroken"]["steps"][4:]}


@pytest.mark.xdist_group("ddp")
def test_resuming_on_another_process_count(ranks, tmp_path):
    assert_same_run(*ranks("ddp", "from_one_process"), ranks.saved)
    alone = worker.run(tmp_path, str(ranks.folders["ddp"] / "resumed" / "checkpoint-4"), online=True, rows=12)
    assert_same_run(alone, alone, ranks("ddp", "resumed")[0]["unbroken"])


@pytest.mark.xdist_group("ddp")
def test_a_slow_rank_trips_no_time_out_and_a_failing_one_stops_all(ranks):
    assert [len(found["history"]) for found in ranks("ddp", "slow")] == [1, 1]
    errors = [found["error"] for found in ranks("ddp", "failing")]
    assert all("ZeroDivisionError" in error for error in errors)
    assert "Process 1 failed" in errors[0]


@pytest.mark.xdist_group("fsdp")
def test_a_reference_that_only_one_rank_has_loaded_is_refused(ranks):
    assert all("fsdp_cpu_ram_efficient_loading: false" in found["error"] for found in ranks("fsdp", "blank_reference"))


@pytest.mark.xdist_group("nodes")
def test_nodes_that_both_save_to_one_disk_log_once(ranks):
    assert [found["rounds"] for found in ranks("nodes", "on_one_disk")] == [2, 2]


@pytest.mark.xdist_group("zero3")
def test_a_judge_is_loaded_whole_under_zero3(ranks):
    for found in ranks("zero3", "reward_model"):
        assert (found["found"], found["stage"]) == (pytest.approx(found["expected"]), 3)


@pytest.mark.parametrize("backend", with_job("replay_attached"))
def test_a_list_of_callbacks_gives_the_very_losses_of_attach(ranks, single, backend):
    """With online sampling, groups, packing and reference updates."""
    assert ranks(backend, "replay") == ranks(backend, "replay_attached")
    assert single("replay") == single("replay_attached")
    assert single("replay")["history"][-1]["curri/reference_updates"] > 0


@pytest.mark.parametrize(
    ("backend", "job"),
    [
        pytest.param(*each.values, job, marks=each.marks)
        for job in ("selected", "selected_groups")
        for each in with_job(job)
    ],
)
def test_every_process_gets_every_rows_results(ranks, single, backend, job):
    first, second = ranks(backend, job)
    assert first["results"] == second["results"]
    assert first["results"] == [pytest.approx(result, abs=2e-4) for result in single(job)["results"]]
    assert_same_run(first, second, single(job))


@pytest.mark.parametrize("backend", with_job("grpo"))
def test_in_grpo_the_processes_share_each_generation_and_resume_within_one(ranks, backend):
    first, second = ranks(backend, "grpo")
    judge = rewarded.Judge()
    for (step, rows, rewards), other in zip(first["unbroken"]["calls"], second["unbroken"]["calls"], strict=True):
        judge.calls.append((step, rows + other[1], rewards + other[2]))
    tied = [len(set(rewards)) == 1 for _, rewards in judge.groups]
    assert first["unbroken"]["tied"][::2] == [sum(tied[n : n + 3]) / 3 for n in range(0, 24, 3)]
    assert sorted(row for row, _ in judge.groups[:12]) != sorted(row for row, _ in judge.groups[12:])
    for found in (first, second):
        later = [call for call in found["unbroken"]["calls"] if call[0] >= 9]
        assert found["resumed"] == found["unbroken"] | {"calls": later}


@pytest.mark.parametrize("backend", with_job("steered_grpo"))
def test_sharded_grpo_with_every_method_resumes_exactly(ranks, backend):
    first, second = ranks(backend, "steered_grpo")
    assert first["unbroken"] | {"calls": None} == second["unbroken"] | {"calls": None}
    assert first["unbroken"]["updates"] == 3
    assert first["unbroken"]["reference"] == first["unbroken"]["policy"]
    assert first["unbroken"]["curri/kl_to_start"][-1] > 0
    for found in (first, second):
        assert found["resumed"] == found["unbroken"] | {"calls": found["unbroken"]["calls"][2:]}


@pytest.mark.parametrize("backend", with_job("held_out_grpo"))
def test_the_processes_share_the_held_out_prompts_of_grpo_and_train_as_without_them(ranks, backend):
    first, second = ranks(backend, "held_out_grpo")
    assert first["with"]["policy"] == first["without"]["policy"]
    for when, step in (("before", "0"), ("after", "2")):
        # Each process has 10 of the 20 sampled responses, and then its share of the greedy ones.
        sampled = [*first["with"]["seen"][step][:10], *second["with"]["seen"][step][:10]]
        expected = [sum(held_out_runs.is_right(ids) for row, ids in sampled if row == n) / 4 for n in range(24, 29)]
        assert [each[when]["pass@1"] for each in first["result"]["by_prompt"]] == expected


@pytest.mark.parametrize("backend", with_job("packed_grpo"))
def test_packed_grpo_makes_the_stock_update_though_processes_have_only_ties(ranks, backend):
    for found in ranks(backend, "packed_grpo"):
        assert found["packed"] == pytest.approx(found["stock"], abs=1e-5)
        assert found["saved"] > 0.45
        assert found["resumed"] == found["sampled"] != found["packed"]


@pytest.mark.parametrize("backend", with_job("grpo_on_vllm"))
def test_the_shards_of_one_vllm_model_draw_the_same_tokens_and_separate_models_do_not(ranks, backend):
    first, second = ranks(backend, "grpo_on_vllm")
    assert len(first["2"]) == 32
    assert first["2"] == second["2"]
    assert first["1"] != second["1"]


@pytest.mark.parametrize("backend", with_job("penalised"))
def test_the_dpop_penalty_gives_the_losses_of_one_process(ranks, single, backend):
    first, second = ranks(backend, "penalised")
    assert first["is_on"]
    assert first["losses"] == second["losses"] == pytest.approx(single("penalised")["losses"], abs=2e-5)


@pytest.mark.parametrize("backend", with_job("steered"))
def test_a_kl_target_sets_the_rates_of_one_process_and_resumes(ranks, single, backend):
    first, second = ranks(backend, "steered")
    assert first == second
    assert first["resumed"] == first["unbroken"] == pytest.approx(single("steered")["unbroken"], rel=0.02, abs=1e-7)
