import multiprocessing
import resource
import signal

import pytest

from benchmarks import kills
from curri_plugins import CurriError
from curri_plugins.base.cache import Cache


@pytest.mark.slow
def test_killed_runs_end_with_the_unbroken_weights():
    setups = [{"lora": False, "processes": 1}, {"lora": True, "processes": 1}]
    assert kills.trial(4, seed=0, setups=setups) == {(phase, True): 1 for phase in kills.PHASES}


def write_scores(folder, writer):
    for number in range(40):
        Cache("scores", folder).put({f"{writer} {number}": number, f"shared {number}": number})


def test_two_runs_share_one_cache(tmp_path):
    writers = [multiprocessing.get_context("fork").Process(target=write_scores, args=(tmp_path, name)) for name in "ab"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0]
    expected = {f"{name} {number}": number for name in ("a", "b", "shared") for number in range(40)}
    assert Cache("scores", tmp_path).get(list(expected)) == expected


def test_a_full_disk_leaves_the_cache_usable(tmp_path):
    cache, limits = Cache("scores", tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    cache.put({"kept": 1.0})
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (cache.path.stat().st_size + 8192, limits[1]))
    try:
        with pytest.raises(CurriError, match="Free some space"):
            cache.put({f"lost {number}": 2.0 for number in range(10_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    cache.put({"new": 3.0})
    assert cache.get(["kept", "lost 0", "new"]) == {"kept": 1.0, "new": 3.0}
