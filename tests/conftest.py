import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # threads that spin starve each other where ranks outnumber cores

import hypothesis
import pytest
import torch

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ.pop("WANDB_API_KEY", None)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)

pytest.register_assert_rewrite("helpers", "reference")

# Property-based tests are seeded, remember nothing between runs, and never fail because the machine is busy.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=1000 if os.environ.get("MMCOT_LONG") == "1" else 60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """Tiny models of each family, a teacher, data and rewards."""
    from helpers import write_assets

    return write_assets(tmp_path_factory.mktemp("assets"))


@pytest.fixture
def configure(assets, tmp_path):
    """Makes the config of a small run in tmp_path/run."""
    from helpers import small_config

    return lambda *args, **kwargs: small_config(assets, tmp_path / "run", *args, **kwargs)


@pytest.fixture(scope="session")
def pictures(assets):
    """Adds tiny models that see or draw, and data with images, to the assets."""
    from multimodal import write_assets

    return write_assets(assets)


@pytest.fixture(scope="session")
def bagel(assets):
    """Adds a tiny BAGEL, a teacher for it and data to the assets."""
    from tiny_bagel import write_assets

    return write_assets(assets)
