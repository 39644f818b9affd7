import gc
import multiprocessing
import os
import re

import pytest

pytest.register_assert_rewrite("support")

#: What would give a test the keys of whoever runs it, or send its requests elsewhere.
CLOUD_SETTINGS = re.compile(r"(AWS|AZURE|GOOGLE)_.*|SERVICE_ACCOUNT|HF_TOKEN|(HTTPS?|ALL)_PROXY", re.IGNORECASE)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector the million objects of torch and the other imports, which all live to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def fork_by_default():
    """Importing torchrl sets the start method to spawn for the whole process. Tests that want spawn ask for it."""
    multiprocessing.set_start_method("fork" if hasattr(os, "fork") else "spawn", force=True)


@pytest.fixture(autouse=True, scope="session")
def no_real_cloud_or_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(filter(CLOUD_SETTINGS.fullmatch, os.environ)):
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("MEMMAPDICT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def web(tmp_path):
    """A web server for the files in `web.folder`."""
    from support.web import WebServer

    (tmp_path / "web").mkdir()
    with WebServer(tmp_path / "web") as server:
        yield server
