import os

import pytest
from support.buckets import save
from support.seaweed import S3, seaweed


@pytest.fixture(scope="session")
def s3():
    """The server whose endpoint is in TEST_S3, which the workers of `make test-buckets` share, or else a new one."""
    if "TEST_S3" in os.environ:
        yield S3(os.environ["TEST_S3"])
    else:
        with seaweed() as server:
            yield server


@pytest.fixture
def proxy(s3):
    with s3.proxy() as proxy:
        yield proxy


@pytest.fixture(scope="session")
def numbered(s3, tmp_path_factory):
    """The store of `support.buckets` on the disk, and its URL. No test may change either."""
    local = save(tmp_path_factory.mktemp("numbered") / "store")
    return local, s3.upload(local.path)
