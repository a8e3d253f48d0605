import gc

import pytest
import torch

pytest.register_assert_rewrite("support")

from support.workspace import Workspace  # noqa: E402

# These start many processes or compile models, and `launch/test.sh --quick` leaves them out.
SLOW_FILES = [
    *("surviving", "verify", "clusters", "api_examples", "recipes_on_workers", "launching"),
    *("update_on_workers", "worker_counts", "gpu_path", "step_counts", "bitwise"),
    *("communication", "stopping_on_workers", "torchrun", "gpu_check", "host_work"),
    "optimizer_checks",
    *("phases_on_workers", "embeddings_first", "model_types", "python_call", "early_stopping"),
]
# With these, no library reports usage or errors to its makers, or asks about the machine.
NO_REPORTING = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    **{f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")},
}


@pytest.fixture(scope="session", autouse=True)
def private_user_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        for name, value in NO_REPORTING.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def private_modules(tmp_path_factory):
    """transformers imports a model's own code from a copy, which it keeps in this folder."""
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("modules"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        patch.setenv("HF_MODULES_CACHE", folder)
        yield


@pytest.fixture
def workspace(tmp_path):
    return Workspace.create(tmp_path)


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    return Workspace.create(tmp_path_factory.mktemp("workspace"))


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no process is left to finish one alone at the end."""
    places = {f"test_{name}": place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    for item in items:
        if item.path.stem in places:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


def pytest_collection_finish():
    """Keep the garbage collector from scanning the imported libraries again and again."""
    gc.freeze()


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold the time, as gzip's do, but both test processes must collect the same ids."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.set_num_threads(1)  # Idle threads spin, and would hold up the other test process.
    return request.param
