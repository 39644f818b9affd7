"""What keeps a Ray cluster from contacting anything outside it."""

from pathlib import Path
from unittest import mock

#: They turn off usage reporting, and Ray's search for an outward address.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def keep_from_asking_clouds(home):
    """Ray asks the clouds' metadata addresses where it is, unless a cluster config in the home directory tells it."""
    from ray._common.usage import usage_lib

    config = Path(home, "ray_bootstrap_config.yaml")
    config.write_text("provider: {type: local}\n")
    with mock.patch.object(usage_lib, "get_cloud_from_metadata_requests") as query:
        usage_lib.get_cluster_config_to_report(str(config))
    query.assert_not_called()
