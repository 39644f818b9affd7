"""What is written is read back exactly, by every path through the reader."""

import math
import pickle
import random

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from memmapdict import SchemaError
from memmapdict.schema import Field, Schema, StoreIdentity, dump_schema, parse_schema, reader
from memmapdict.schema.dtypes import EXTENDED, PLAIN

AWKWARD = [
    *["1e6", "08", "on", "N", "null", "~", "", " ", "<<", "=", "dtype", "fields", "doc", "shape", "dtyp", "e5", "1:30"],
    *["a: b", "#", "'", '"', "\\", "\0\x1b\x7f\x85\xa0\u2028\ufeff", "\U0001f600", "\U000e0001", "a\nfields:\n", "(a"],
    *["k" * 1000, "\x01" * 300, "2024-01-01", "http://a?b%c", "it's"],
]
texts = st.sampled_from(AWKWARD) | st.text(max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
shapes = st.lists(st.none() | st.integers(0, 9), max_size=3).map(tuple)
leaves = st.one_of(
    st.builds(Field, st.sampled_from(PLAIN + EXTENDED), shapes, doc=st.none() | texts),
    st.builds(Field, st.sampled_from(["str", "bytes"]), max_shape=st.none() | st.just((7,))),
    st.builds(Field, st.just("int8"), st.just((2,)), dims=st.tuples(texts), file=st.just("a b.bin"), offset=st.just(8)),
)
nodes = st.recursive(
    leaves,
    lambda inner: st.fixed_dictionaries(
        {"fields": st.dictionaries(texts, inner, max_size=2), "doc": st.none() | texts}
    ),
    max_leaves=4,
)
schemas = st.builds(
    Schema,
    st.dictionaries(texts, nodes, max_size=3),
    st.none() | st.lists(st.integers(0, 1000), max_size=2),
    st.dictionaries(texts, values, max_size=3),
)
stamps = st.none() | st.builds(
    StoreIdentity, st.just("1" * 32), st.integers(0, 9), st.none() | st.just(5), st.booleans()
)


def outcome(parse, data):
    """Everything that a parse gives, with its order and its types."""
    try:
        layout, *rest = parse(data, "s.yaml")
    except SchemaError as error:
        return str(error)
    return repr((dict(layout.fields), dict(layout.groups), *rest))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(schemas, stamps)
def test_any_schema_survives(schema, stamp):
    data = dump_schema(schema, stamp).encode()
    expected = repr((dict(schema.fields), dict(schema.groups), schema.batch_size, schema.attrs, stamp))
    assert [outcome(parse, data) for parse in (reader._parse, reader.parse, reader.parse)] == [expected] * 3
    assert parse_schema(data, "s.yaml") == (schema, stamp)
    assert pickle.loads(pickle.dumps(schema)) == schema
    plain = yaml.safe_load(data)
    assert repr(plain.get("attrs", {})) == repr(schema.attrs)
    assert Schema(plain["fields"], plain.get("batch_size"), plain.get("attrs")) == schema


def test_the_written_text():
    fields = {"x": "u1[2, 3]", ("on", "dtype"): {"dtype": "str", "doc": "08"}, "none": {}}
    assert dump_schema(
        Schema(fields, 4, {"lr": 1e-5, "id": "1e6", "nan": math.nan}), StoreIdentity("f" * 32, 2, 4)
    ) == (
        "format: memmapdict/1\n"
        f'store: {{id: "{"f" * 32}", generation: 2, capacity: 4}}\n'
        "batch_size: [4]\n"
        'attrs: {"lr": 1.0e-05, "id": "1e6", "nan": .nan}\n'
        "fields:\n"
        "  x: uint8[2, 3]\n"
        '  "on":\n'
        "    fields:\n"
        '      dtype: {dtype: str, doc: "08"}\n'
        "  none:\n"
        "    fields: {}\n"
        "...\n"
    )


def test_stores_with_the_same_fields_share_them():
    attrs = [{}, {"seed": 1}, {"score": math.nan}, {"path": "a\\b\n"}]
    written = [(Schema({"shared": "int8"}, n, item), StoreIdentity(f"{n:032x}", n)) for n, item in enumerate(attrs)]
    read = [parse_schema(dump_schema(*pair).encode(), "s.yaml") for pair in written]
    assert read == written
    assert all(schema.fields is read[0][0].fields for schema, _ in read)


STORE = f'store: {{id: "{"a" * 32}", generation: 0}}\n'


@pytest.mark.parametrize(
    ("first", "second", "section"),
    [
        ("attrs: {a: &t int8}\n", "attrs: {a: &t int16}\n", "fields:\n  x: *t\n"),
        ("attrs: {a: &t int8}\n", "", "fields:\n  y: *t\n"),
        ("", "", "fields:\n  x: int8\nbatch_size: 3\n"),
        ("", "", "fields:\n  x: int8\rbatch_size: 3\n"),
        ("", 'attrs: {"a": 1, "a": 2}\n', "fields:\n  x: int8\n"),
        ("", 'attrs: {"a": NaN}\n', "fields:\n  x: int8\n"),
        *[
            (f"{STORE}batch_size: [1, 9]\n", second, "fields:\n  x: int8\n")
            for second in (
                f"{STORE}batch_size: [999999999999999999, 9]\n",
                f"{STORE}batch_size: [1, 8]\n",
                f"{STORE}batch_size: [1, 9]\nattrs: {{a: 1}}\n",
                f"{STORE.replace('n: 0', 'n: 1')}batch_size: [1, 9]\n",
            )
        ],
    ],
)
def test_a_file_that_was_read_before_does_not_stand_for_another(first, second, section):
    for head in (first, second):
        data = f"format: memmapdict/1\n{head}{section}...\n".encode()
        assert outcome(reader.parse, data) == outcome(reader._parse, data)


def test_shards_are_parsed_once(monkeypatch):
    shards = [(Schema({"once": "int8"}, (n, 2), {"seed": 1}), StoreIdentity(f"{n:032x}")) for n in (5, 0, 1234)]
    parsed = []
    monkeypatch.setattr(yaml, "parse", lambda *given, parse=yaml.parse: parsed.append(1) or parse(*given))
    assert [parse_schema(dump_schema(*shard).encode(), "s.yaml") for shard in shards] == shards
    assert len(parsed) == 1


def test_damaged_files_get_the_same_answer_whatever_was_read_before():
    fields = {"a": "int8[2]", "g": {"1": {"dtype": "f4", "shape": [None], "dims": ["n"], "doc": "why? a:b"}}}
    seed = dump_schema(Schema(fields, 3, {"k": [1.5, "s", None]}), StoreIdentity("a" * 32, 1, 3))
    pieces = [*" \t\n\r:,-?[]{}#&*!|>'\"\\%@0a.\x85\u2028\ufeff", ": ", "- ", "\n  ", "---\n", "...\n", ""]
    rng = random.Random(0)
    accepted = 0
    for _ in range(600):
        reader.parse(seed.encode(), "s.yaml")
        text = seed
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.randint(0, 1) :]
        usual, alone = (outcome(parse, text.encode()) for parse in (reader.parse, reader._parse))
        assert usual == alone or (usual.startswith("s.yaml") and alone.startswith("s.yaml")), text
        accepted += not usual.startswith("s.yaml")
    assert 30 < accepted < 570  # The edits must give both valid and invalid files.


def test_100_000_leaves():
    field = Field("float32", (3,))
    schema = Schema._of({(f"group_{n // 100}", f"leaf_{n}"): field for n in range(100_000)}, attrs={"url": "a://b?c"})
    assert parse_schema(schema.to_yaml().encode(), "s.yaml")[0] == schema
