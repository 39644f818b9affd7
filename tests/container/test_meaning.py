"""The attr that says what a leaf's numbers mean stays with that leaf."""

import pytest

import memmapdict as md

PETS, TIME = {"classes": ["cat", "dog"]}, {"type": "timestamp", "unit": "s"}


def labelled(path, pets=PETS):
    attrs = {"/g/pet": pets, "/at": TIME, "/n": {"note": "mine"}, "split": "train"}
    return md.save(path, {"g": {"pet": [0, 1]}, "at": [5, 6], "n": [0, 0]}, attrs=attrs, sync=False)


def test_it_is_renamed_and_removed_with_the_leaf(tmp_path):
    store = labelled(tmp_path / "store").rename_key_("g", "h")
    del store["at"], store["n"]
    assert store.attrs == md.open(store.path).attrs == {"/h/pet": PETS, "/n": {"note": "mine"}, "split": "train"}


def test_a_copy_of_a_group_has_it_under_the_key_that_the_leaf_has_there(tmp_path):
    group = labelled(tmp_path / "store")["g"]
    for number, view in enumerate([group, group.windows(1), group.episodes(ends=[2]), md.concat([group, group])]):
        attrs = md.save(tmp_path / str(number), view).attrs
        assert attrs == {"/pet": PETS, "/n": {"note": "mine"}, "split": "train"}


def test_a_join_of_other_classes_warns(tmp_path):
    stores = [labelled(tmp_path / "s_0"), labelled(tmp_path / "s_1", {"classes": ["dog", "cat"]})]
    for source in (stores, tmp_path / "s_"):
        with pytest.warns(RuntimeWarning, match="'g/pet' do not mean the same"):
            md.concat(source)
    md.concat([store.select("at") for store in stores])


def test_the_mask_of_nulls_is_renamed_too_and_a_copy_without_it_warns(tmp_path):
    store = md.save(tmp_path / "store", {"g": {"age": [3, 0]}, "is_null": {"g": {"age": [False, True]}}}, sync=False)
    store.rename_key_(("g", "age"), ("g", "years")).rename_key_("g", "h")
    assert md.open(store.path)["is_null", "h", "years"].tolist() == [False, True]
    for number, view in enumerate([store.select("h"), store["h"]]):
        with pytest.warns(RuntimeWarning, match="plain values for the nulls of .*'years'"):
            md.export(view, tmp_path / f"{number}.parquet")
    md.save(tmp_path / "copy", store[1:])
