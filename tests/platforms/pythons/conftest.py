import pytest
from support.installs import build_dist


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    return build_dist(tmp_path_factory.mktemp("dist"))
