import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # threads that spin starve each other where ranks outnumber cores

import multiprocessing.process
import subprocess
import sys

import hypothesis
import pytest
import torch

from mmcot_ds.core.worker.process import WORKER_PROGRAM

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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fails a test without the `ranks` marker as soon as it starts a Python process or joins a process group.

    This is a hook and not a fixture, so that it also covers the set-up of fixtures with a wider scope.
    """
    if item.get_closest_marker("ranks"):
        return (yield)

    def refuse(*_, **__):
        pytest.fail(
            "This test starts ranks or a Python subprocess, or joins a process group. "
            "Add @pytest.mark.ranks to it, which keeps it out of `make quick`."
        )

    real_init = subprocess.Popen.__init__

    def start_unless_python(process, args, *rest, **options):
        """Libraries run short programs of their own, such as a compiler, and those are allowed. So is a worker."""
        if isinstance(args, list | tuple) and str(args[0]) == sys.executable and WORKER_PROGRAM not in args:
            refuse()
        real_init(process, args, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", start_unless_python)
        patch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
        patch.setattr(torch.distributed, "init_process_group", refuse)
        # The process group outlives the test that made it, but every job that joins the group ends with a barrier.
        patch.setattr(torch.distributed, "barrier", refuse)
        return (yield)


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
