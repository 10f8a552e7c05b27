import gc
import os
import tempfile

# Before any Hugging Face library reads them: the tests download nothing, and leave nothing in the user's caches.
_home = tempfile.TemporaryDirectory(prefix="curri-tests-")
os.environ.update(
    HF_HOME=_home.name,
    HF_HUB_OFFLINE="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
)

from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_score_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CURRI_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data samples are not beside the checkout, in ../shared/data")
    return folder


@pytest.fixture
def stand_in():
    from tests import servers

    with servers.standing_in() as server:
        yield server


@pytest.fixture
def vllm():
    from tests import vllm_stand_in

    with vllm_stand_in.installed() as engines:
        yield engines


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects.
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("matrix"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


def pytest_runtest_setup():
    # Every train() collects garbage, and would go through all that the imports have made.
    gc.freeze()
