"""Each piece of advice from `build` is followed, and gives the rows that were meant."""

import pytest
from support import container as c
from support.disk import without_syncs

import memmapdict as md

STAMP, NAN = 2**60 + 1, float("nan")
AGAIN = {"overwrite": True}


@pytest.mark.parametrize(
    ("mistake", "advice", "rows", "options"),
    [
        ([], "needs a schema", [], {"schema": {"x": "int8"}}),
        ([[]], "Pass a schema", [[]], {"schema": {"x": "int8[null]"}}),
        ([[1, "b"]], "the dtype json", ["b"], {"schema": {"x": "json"}}),
        ([STAMP] * 20 + [NAN], "all ints, or all floats, and build with overwrite=True", [STAMP] * 20 + [-1], AGAIN),
        ([NAN] * 20 + [STAMP], "all ints, or all floats, and build with overwrite=True", [-1] * 20 + [STAMP], AGAIN),
        ([STAMP] * 20 + [0.5], "all floats", [float(STAMP)] * 20 + [0.5], AGAIN),
        ([1] * 20 + ["2"], "Build again to resume", [1] * 20 + [2], {}),
        (
            [[1]] * 20 + [[1, 2]],
            "Pass a schema to avoid the copy",
            [[1]] * 20 + [[1, 2]],
            {"schema": {"x": "int8[null]"}, **AGAIN},
        ),
    ],
)
def test_advice_works(mistake, advice, rows, options):
    with c.scratch() as folder, without_syncs():
        with pytest.raises((md.SchemaError, RuntimeWarning), match=advice):
            md.build(folder / "store", [{"x": row} for row in mistake], backend="numpy")
        store = md.build(folder / "store", [{"x": row} for row in rows], backend="numpy", **options)
        assert [row if isinstance(row, str) else row.tolist() for row in store["x"]] == rows


def test_a_build_onto_a_buffer_says_what_overwriting_would_lose(tmp_path):
    with md.ReplayBuffer(tmp_path / "buffer", 4) as buffer:
        buffer.add({"x": 7})
        with pytest.raises(FileExistsError, match=r"is a replay buffer. Choose another path: .* delete its rows"):
            md.build(buffer.path, [1])
        assert buffer[:]["x"].tolist() == [7]
