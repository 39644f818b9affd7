"""Schemas as people type them: what is taken, and what is said about the rest."""

import json
import os

import pytest
import yaml

from memmapdict import SchemaError
from memmapdict.schema import Field, Schema, StoreIdentity, as_schema, limits, parse_schema, read_schema, syntax

CLEAN = """\
batch_size: [10]
attrs: {note: caf\u00e9 \U0001f600, rate: 1e-05}
fields:
  image: {dtype: uint8, shape: [3, 64, 64]}
  next:
    image: {dtype: uint8, shape: [3, 64, 64]}
"""
IMAGE = {"dtype": "uint8", "shape": [3, 64, 64]}
PLAIN = {
    "batch_size": [10],
    "attrs": {"note": "caf\u00e9 \U0001f600", "rate": 1e-5},
    "fields": {"image": IMAGE, "next": {"image": IMAGE}},
}


@pytest.fixture(autouse=True, params=["as installed", "without libyaml"])
def parser(request, monkeypatch):
    if request.param == "without libyaml":
        monkeypatch.setattr(syntax, "_LOADER", yaml.BaseLoader)


def parse(text):
    return parse_schema(text if isinstance(text, bytes) else text.encode(), "s.yaml")[0]


def leaf(text):
    return parse(f"fields:\n  a: {text}\n")["a"]


def refusal(text):
    with pytest.raises(SchemaError) as caught:
        parse(text)
    assert type(caught.value) is SchemaError
    return str(caught.value)


def test_keys_are_always_strings():
    names = ["on", "off", "yes", "no", "null", "1", "1.10", "2024-13-45", "1:30"]
    assert list(parse("fields:\n" + "".join(f"  {name}: int8\n" for name in names)).fields) == [(n,) for n in names]


@pytest.mark.parametrize("typed", ["1e6", "1.0e+6", "1_000_000", "[1000000]", "(1000000,)", "'1000000'", "1000000.0"])
def test_a_million_rows(typed):
    assert parse(f"batch_size: {typed}\nfields: {{}}").batch_size == (1_000_000,)


@pytest.mark.parametrize("typed", ["[1,000,000]", "1,000,000", "1,500", "60.000", "1 000 000", "[1'000]", "(1,000)"])
def test_thousands_separators_are_named(typed):
    message = refusal(f"fields: {{}}\nbatch_size: {typed}")
    assert message.startswith("s.yaml, line 2: batch_size: ")
    assert "thousands separator" in message


@pytest.mark.parametrize(
    ("typed", "shape"),
    [
        *[(typed, (3, 64, 64)) for typed in ("(3, 64, 64)", "3x64x64", "3 x 64 x 64", "3\xd764\xd764", "[3,64,64,]")],
        *[(typed, (None, 4)) for typed in ("[-1, 4]", "[None, 4]", "[null, 4]", "[~, 4]", "(None, 4)", "-1x4")],
        ("(64, 64, 64, 64)", (64, 64, 64, 64)),
        ("[3,224,224]", (3, 224, 224)),
        ("17", (17,)),
        ("(17,)", (17,)),
        ("()", ()),
        ("[0, 2]", (0, 2)),
    ],
)
def test_shapes_in_both_styles(typed, shape):
    assert leaf(f"{{shape: {typed}, dtype: uint8}}") == Field("uint8", shape)
    assert leaf(f"\n    dtype: uint8\n    shape: {typed}") == Field("uint8", shape)


@pytest.mark.parametrize("typed", ["f4[null, 4]", "float32 [-1,4]", "float32(None, 4)", "float32[?, 4]", "fp32[*, 4]"])
def test_short_forms(typed):
    assert leaf(typed) == Field("float32", (None, 4))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *[(typed, "float32") for typed in ("torch.float32", "np.float32", "Float32", "f4", "<f4", "fp32")],
        *{"bf16": "bfloat16", "long": "int64", "half": "float16", "torch.float": "float32", "<i8": "int64"}.items(),
    ],
)
def test_dtype_spellings(typed, name):
    assert leaf(typed) == leaf(f"{{dtype: {typed}}}") == Field(name)


@pytest.mark.parametrize(
    "data",
    [
        *[CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")],
        *[CLEAN.replace("\n", end) for end in ("\r\n", "\r", "  # why?\n", "\n\t\n", "\n\t# note\n")],
        f"%YAML 1.2\n---\n{CLEAN}...\n",
        f"{CLEAN}---\n",
        f"```yaml\n{CLEAN}```\n",
        CLEAN.replace("  image: {", "  image: &i {", 1).replace(
            "    image: {dtype: uint8, shape: [3, 64, 64]}", "    image: *i"
        ),
        "x-base: &b {dtype: uint8, shape: [1]}\n" + CLEAN.replace("dtype: uint8", "<<: *b"),
        json.dumps(PLAIN),
        json.dumps(PLAIN, indent=2, ensure_ascii=False),
        json.dumps(PLAIN, separators=(",", ":")),
        yaml.dump({**PLAIN, "batch_size": (10,)}),
    ],
    ids=lambda _: "",
)
def test_the_same_as_the_clean_file(data):
    assert parse(data) == Schema(**PLAIN)


@pytest.mark.parametrize(
    ("body", "line", "advice"),
    [
        ("  a: int8\n  b: int8\n  a: int8", 4, "duplicate key 'a', first on line 2"),
        ("  a:\n    dtyp: float32", 3, "Did you mean `dtype: `?"),
        ("  a:\n    shape: [3]\n    type: float32", 4, "Did you mean dtype?"),
        ("  a:\n    dtype: float32\n    shpae: [3]", 4, "Did you mean shape?"),
        ("  a:\n    shape: [3]", 3, "a shape and no dtype"),
        ("  a:\n    doc: x\n    dtype: flaot32", 4, "field 'a': unknown dtype 'flaot32'. Did you mean float32?"),
        ("  a: float", 2, "float32 (torch's float) or float64"),
        ("  a: {dtype: int}", 2, "int32 (torch's int) or int64"),
        ("  a: u8", 2, "uint8 (8 bits) or uint64"),
        ("  a: U4", 2, "write str or bytes"),
        ("  a: '>f4'", 2, "big-endian"),
        ("  a: >f4", 2, "in quotes"),
        ("  a: int8\n\tb: int8", 3, "Indent with spaces"),
        ("  a:\xa0int8", 2, "no-break"),
        ("  a: int8\n\xa0\xa0b: int8", 3, "no-break"),
        ("  \u201ca\u201d: int8", 2, "curly quotes"),
        ("  a: {dtype:uint8}", 2, "dtype: "),
        ("  a: {b: float32[3, 64]}", 2, "needs quotes"),
        ("  a: {dtype: int8, shape: [3 64 64]}", 2, "Separate sizes with commas"),
        ("  a: {dtype: int8, shape: 3:32:32}", 2, "Separate sizes with commas"),
        ("  a: {dtype: int8, shape: 3, 64}", 2, "put sizes in [...]"),
        ("  a: {dtype: int8, doc: red, green}", 2, "text in quotes"),
        ("  a: {dtype: int8, shape: [true, 3]}", 2, "found 'true'"),
        ("  a: {dtype: int8, shape: [*, 3]}", 2, "Write null"),
        ("  a: {dtype: int8, shape: 010}", 2, "leading zero"),
        ("  a: {dtype: int8, shape: 0x64}", 2, "found '0x64'"),
        ("  a: {dtype: int8, shape: [2.5]}", 2, "whole number"),
        ("  a: {dtype: int8, shape: [-2]}", 2, "0 or more"),
        ("  a: {dtype: int8, shape: null}", 2, "[null] for a length that varies"),
        ("  a: {dtype: 'int8[2]', shape: [3]}", 2, "given twice"),
        ("  a: {dtype: int8, shape: [3], dims: [H, W]}", 2, "dims has 2 names"),
        ("  a: {dtype: int8, shape: [null, 4], max_shape: [9, 5]}", 2, "expected [n, 4]"),
        ("  a: {dtype: int8, shape: [4], max_shape: [4]}", 2, "whose size varies"),
        ("  a: str[10]", 2, "max_shape: [n]"),
        ("  a: {dtype: str, file: a.bin}", 2, "one size"),
        ("  a: {dtype: int8, offset: 8}", 2, "needs a file"),
        *[
            (f"  a: {{dtype: int8, file: '{path}'}}", 2, "leaves the store's directory")
            for path in ("/a.bin", "../a.bin", "b/../../a", "..\\a", "C:\\a", "C:a")
        ],
        ("  a:\n  b: int8", 2, "found nothing"),
        ("  a: int8\nb: int8", 3, "goes under `fields:`"),
        ("  a: int8\nattrs: {rows: 1,000}", 3, "thousands separator"),
        ("  a: int8\nattrs: {rows:5}", 3, "a space after each colon"),
        ("  a: int8\nbatchsize: 3", 3, "Did you mean batch_size?"),
        ("  a: int8\nformat: memmapdict/3\nnovelty: 1", 3, "newer than this library"),
        ("  a: int8\nstore: {id: 12}", 3, "32 hexadecimal digits"),
        ("  a: int8\n---\nfields: {}", 4, "second YAML document"),
        ("  a: !!python/name:len ''", 2, "plain data"),
        ("  a: &loop {b: *loop}", 2, "needs an anchor"),
        ('  "\\ud800": int8', 2, "lone surrogate"),
        ("  a\x1b: int8", 2, "'\\x1b' is not allowed"),
        ("  a: int8[1e9, 1e9]\nbatch_size: 1e9", 3, "past the limit"),
    ],
)
def test_mistakes_get_the_file_the_line_and_the_fix(body, line, advice):
    message = refusal(f"fields:\n{body}\n")
    assert message.startswith(f"s.yaml, line {line}: ")
    assert advice in message
    assert message.isprintable()


def test_files_that_are_not_schemas():
    assert "the file is empty" in refusal("# nothing\n")
    assert "found a list" in refusal("- a\n")
    assert "needs `fields:`" in refusal("batch_size: 3\n")
    assert "line 2: this is not UTF-8" in refusal(b"fields:\n  caf\xe9: int8")
    assert "not valid YAML" in refusal('fields: {"\\UFFFFFFFF": int8}')
    assert "newer" in refusal("format: memmapdict/12\n}{ not YAML")


def test_attrs_are_read_as_yaml_1_2():
    typed = "{a: no, b: 1e-3, c: 007, d: 2024-13-45, e: 1_000, f: ~, g: True, h: '1', i: 1:30, j: !!str 5, 1: 0x10}"
    values = ["no", 0.001, "007", "2024-13-45", 1000, None, True, "1", "1:30", "5", 16]
    assert repr(parse(f"fields: {{}}\nattrs: {typed}").attrs) == repr(dict(zip("abcdefghij1", values, strict=True)))


def test_tabs_that_do_not_indent_and_a_colon_with_no_space(monkeypatch):
    monkeypatch.setattr(syntax, "_LOADER", yaml.CBaseLoader)  # the Python parser differs in both
    for text in (CLEAN.replace("\n", "\t\n"), CLEAN.replace(": ", ":\t"), json.dumps(PLAIN, indent="\t")):
        assert parse(text) == Schema(**PLAIN)
    assert "a space and a value after each colon" in refusal("fields:\n  a: {dtype: uint8, shape:[3]}")


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        (r'"\ud83d\ude00"', "\U0001f600"),
        (r'"\\\uD83D\uDE00"', "\\\U0001f600"),
        (r'"\\ud83d\\ude00"', r"\ud83d\ude00"),
        (r"'\ud83d\ude00'", r"\ud83d\ude00"),
        (r"\ud83d\ude00", r"\ud83d\ude00"),
        ("|\n    \\ud83d\\ude00", "\\ud83d\\ude00\n"),
        ('"\ufdd0"', "\ufdd0"),
    ],
)
def test_an_escape_counts_only_in_double_quotes(typed, value):
    assert parse(f"fields: {{}}\nattrs:\n  a: {typed}\n").attrs == {"a": value}


def test_json_in_an_attr_stays_text():
    text = json.dumps({"a": ["\U0001f600"]}, separators=(",", ":"))
    schema = Schema({text: {"dtype": "int8", "doc": text}}, attrs={text: text})
    assert parse(schema.to_yaml()) == schema


def test_text_and_raw_files():
    assert leaf("{dtype: str, max_shape: 80}") == Field("str", max_shape=(80,))
    assert leaf("{dtype: int8, file: raw/a..b.bin, offset: 0x10}") == Field("int8", file="raw/a..b.bin", offset=16)


def test_aliases_that_expand_to_a_billion_fields():
    lines = ["fields:", "  l0: &l0 int8"]
    lines += [f"  l{n}: &l{n} {{{', '.join(f'k{k}: *l{n - 1}' for k in range(10))}}}" for n in range(1, 10)]
    assert "aliases expand past the limit of 10,000,000" in refusal("\n".join(lines))


@pytest.mark.parametrize("opening", ["[", "{a: "])
@pytest.mark.parametrize("levels", [2000, 200_000])
def test_deep_nesting(opening, levels):
    assert "the limit is 32 levels" in refusal("fields: " + opening * levels)


def test_depth_at_the_limit_and_past_it():
    schema = Schema({("a",) * 32: {"dtype": "int8", "shape": [1], "doc": "deep"}, ("b",) * 32: {}})
    assert parse(schema.to_yaml()) == schema
    assert "the limit is 32 levels" in refusal("fields: " + "{a: " * 33 + "int8" + "}" * 33)


def test_reading_a_path(tmp_path):
    path = tmp_path / "schema.yaml"
    path.write_text(f'store: {{id: "{"0" * 32}", generation: 3, capacity: 9, sparse: true}}\n{CLEAN}', "utf-8")
    assert read_schema(path) == (Schema(**PLAIN), StoreIdentity("0" * 32, 3, 9, True))
    assert as_schema(path) == as_schema(str(path)) == Schema.from_yaml(path) == Schema(**PLAIN)
    assert "store" not in Schema.from_yaml(path).to_yaml()
    os.truncate(path, limits.MAX_FILE_BYTES + 1)
    with pytest.raises(SchemaError, match="the limit for a schema is 64 MiB"):
        read_schema(path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SchemaError, match="a pipe or a device"):
        read_schema(tmp_path / "pipe")
    with pytest.raises(SchemaError, match="a directory"):
        read_schema(tmp_path)
    with pytest.raises(FileNotFoundError):
        read_schema(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("fields:\n  a: float32[T, 3]", "write null"),
        ("fields:\n  a: float32[:, 3]", "write null"),
        ("fields:\n  a: {dtype: float32, shape: [?, 3]}", "write null"),
        ("batch_size: [null]\nfields:\n  a: int8", "a store that grows"),
        ("batch_size: [-1, 4]\nfields:\n  a: int8", "a store that grows"),
    ],
)
def test_a_size_that_is_left_open_gets_the_spelling_that_works(tmp_path, text, advice):
    (tmp_path / "open.yaml").write_text(text, "utf-8")
    with pytest.raises(SchemaError, match=f"line [12]: .*{advice}"):
        Schema.from_yaml(tmp_path / "open.yaml")
