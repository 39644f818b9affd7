"""Recordings whose rows are compressed."""

import pytest
import torch
from support.activations import Model, tokens

import memmapdict as md

BLOCKS, FIRST = "transformer.h.*", "transformer.h.0"


def codecs(path):
    return {key[-1]: str(field.codec) for key, field in md.open(path).schema.fields.items() if field.codec}


def by_token(path):
    return torch.cat(list(md.open(path)[FIRST]))


@pytest.mark.parametrize("lengths", [(5, 5, 5), (5, 7, 3), (2, 5, 5)])
@pytest.mark.parametrize("masked", [False, True])
def test_bfloat16_is_exact_through_resumes_and_new_lengths(tmp_path, lengths, masked):
    model, expected = Model(1), []
    for length, codec in zip(lengths, ("zstd", "zstd", None), strict=True):
        batch = tokens(4, length)
        mask = batch >= (10 if masked else 0)
        with md.record(model, tmp_path, BLOCKS, dtype=torch.bfloat16, codec=codec) as recorder:
            recorder.attach({"label": range(4)}, mask=mask if masked else None)
            expected.append(model(batch)[0][mask].bfloat16())
    assert codecs(tmp_path) == {FIRST: "zstd"}
    assert torch.equal(by_token(tmp_path), torch.cat(expected))


def test_keys_may_be_patterns_and_a_name_wins(tmp_path):
    model, codec = Model(), {"transformer.h.1": None, BLOCKS: {"name": "zstd", "level": 1}}
    with md.record(model, tmp_path, [BLOCKS, "embed"], codec=codec):
        model(tokens(2, 5))
    assert codecs(tmp_path) == dict.fromkeys([FIRST, "transformer.h.2"], "{name: zstd, level: 1}")


def test_a_wrong_codec_loses_nothing(tmp_path):
    model = Model(1)
    with pytest.raises(md.SchemaError, match="Did you mean zstd"):
        md.record(model, tmp_path, BLOCKS, codec="zsdt")
    with md.record(model, tmp_path, BLOCKS, codec={"transformer.x.*": "zstd"}):
        with pytest.raises(md.SchemaError, match=f"Did you mean '{FIRST}'"):
            model(tokens(2, 5))
        assert not len(md.open(tmp_path))
    with md.record(model, tmp_path, BLOCKS):
        model(tokens(2, 5))
    with (
        pytest.raises(md.SchemaError, match=r"recorded as .* no codec"),
        md.record(model, tmp_path, BLOCKS, codec="zstd"),
    ):
        pass
    with md.record(model, tmp_path, BLOCKS, codec="none") as recorder:
        assert len(recorder) == 2
