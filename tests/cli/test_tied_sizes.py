import numpy as np
from support.cli import output, parsed

import memmapdict as md


def test_info_counts_a_tied_leaf_once_in_what_is_stored(tmp_path):
    weight = np.zeros(1024, "uint8")
    md.save(path := tmp_path / "ckpt", {"embed": weight, "head": weight}, tied=True, sync=False, backend="numpy")
    assert "2.0 KiB, 1.0 KiB stored" in output("info", path) and "tied to embed" in output("info", path)
    found = parsed("info", path)
    assert (found["nbytes"], [leaf["stored_nbytes"] for leaf in found["leaves"]]) == (2048, [1024, 0])
    assert parsed("info", path, "--key", "head")["stored_nbytes"] == 1024
