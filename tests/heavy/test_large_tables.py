"""Tables of a gigabyte, which take little room on disk, convert within 300 MB of private memory."""

import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support.formats import WATCH_MEMORY

import memmapdict as md

CHUNKS, ROWS, WIDTH = 32, 256, 1 << 16


def test_a_large_row_group_and_a_compressed_arrow_file_convert_in_bounded_memory(tmp_path):
    numbers = pa.FixedSizeListArray.from_arrays(np.ones(ROWS * WIDTH // 8, np.int64), WIDTH // 8)
    table = pa.concat_tables([pa.table({"x": numbers, "text": ["a" * WIDTH] * ROWS})] * CHUNKS)
    pq.write_table(table, tmp_path / "a.parquet", len(table))
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as file:
        file.write_table(table)
    calls = "".join(
        f"md.convert('a.{kind}', 'store', overwrite=True, backend='numpy')\n" for kind in ("arrow", "parquet")
    )
    code = f"import memmapdict as md, pyarrow.parquet\n{WATCH_MEMORY}\n{calls}print(peak())"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    last = md.open(tmp_path / "store", backend="numpy")[[CHUNKS * ROWS - 1]]
    shutil.rmtree(tmp_path / "store")
    print(f"{int(done.stdout) / 1e6:.0f} MB")
    assert int(done.stdout) < 300e6
    assert last["x"].sum() == WIDTH // 8 and len(last["text"][0]) == WIDTH
