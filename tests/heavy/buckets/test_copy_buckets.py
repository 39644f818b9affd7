"""`md.copy` to and from a real S3 server: what is sent, what readers see, faults, kills and second writers."""

import itertools
import os
import subprocess
import threading

import numpy as np
import pytest
from support import cli
from support.copies import FROZEN, append, change, contents, files_in, make, writing
from support.seaweed import READER_KEY, SECRET

import memmapdict as md


@pytest.fixture
def url(s3):
    return s3.new_url()


@pytest.fixture
def source(tmp_path, s3, url):
    """A store that is at `url` too."""
    md.copy(make(tmp_path / "run"), url, s3.options)
    return tmp_path / "run"


def listed(s3, url):
    return {each["path"]: each["size"] for each in s3.objects(url).list().collect()}


def put_names(proxy, url):
    prefix = url.removeprefix("s3:/") + "/"
    found = [request.path.removeprefix(prefix) for request in proxy.requests if request.method == "PUT"]
    proxy.totals()
    return found


def is_write(request):
    return request.method in ("PUT", "POST", "DELETE")


def seen(s3, url):
    try:
        return contents(url, storage_options=s3.options)
    except md.FormatError as error:
        if "not complete" not in str(error):
            raise
        return "not complete"


def change_keys(path):
    with writing(path) as store:
        del store["text"]
        store["new"] = np.ones(len(store))
        store["x"][0] = -1


def command(proxy, *arguments):
    options = [f"--storage-option={name}={value}" for name, value in proxy.options.items()]
    return [*cli.COMMAND, "copy", *map(str, arguments), *options]


def kill_at(proxy, is_moment, *arguments):
    """Run the command, and kill it while such a request is on its way."""
    reached = threading.Event()
    proxy.rule = lambda request: (reached.set(), "stall")[1] if is_moment(request) else None
    with subprocess.Popen(command(proxy, *arguments)) as process:
        try:
            assert reached.wait(60)
        finally:
            process.kill()
    proxy.calm()
    proxy.totals()


def test_every_kind_of_store_goes_up_across_and_down(s3, url, tmp_path):
    for path in FROZEN:
        (tmp_path / "all").mkdir(exist_ok=True)
        (tmp_path / "all" / "-".join(path.parts[-2:])).symlink_to(path)
    md.copy(tmp_path / "all", f"{url}/first", s3.options)
    md.copy(f"{url}/first/", f"{url}/second", s3.options)
    md.copy(f"{url}/second/*", tmp_path / "back", s3.options)
    for path in FROZEN:
        back = tmp_path / "back" / "-".join(path.parts[-2:])
        assert contents(back) == contents(path)
        assert {name for name, data in files_in(path).items() if data} <= files_in(back).keys()
        md.verify(back)
    assert md.copy(tmp_path / "back", f"{url}/first", s3.options) == 0


def test_only_what_changed_is_sent_and_in_order(s3, proxy, url, source):
    def sent():
        md.copy(source, url, proxy.options)
        assert seen(s3, url) == contents(source)
        return put_names(proxy, url)

    s3.objects(url).put("README.md", b"mine")
    assert sent() == []
    with writing(source) as store:
        store["x"][0] = -1
    assert sent() == ["state", "x.npy", "state"]
    append(source)
    found = sent()
    assert (len(found), found[0], found[-2:]) == (7, "state", ["schema.yaml", "state"])
    assert listed(s3, url)["x.npy"] == 4096 + 8 * 8
    change_keys(source)
    assert sent() == ["state", "@pending", "new.npy", "schema.yaml", "state"]
    assert listed(s3, url).keys() == {"README.md", "state", "schema.yaml", "x.npy", "new.npy", "+Next/a%2Bb.npy"}


@pytest.mark.parametrize("key", ["x", "text", None])
def test_an_append_is_not_pure_if_an_old_row_or_the_attrs_changed_too(s3, proxy, url, source, key):
    append(source)
    with writing(source) as store:
        if key:
            store[key][0] = store[key][1]
        else:
            store.attrs["note"] = "new"
    proxy.script(None, *[400] * 9, when=is_write)
    with pytest.raises(OSError, match="400"):
        md.copy(source, url, proxy.options)
    assert seen(s3, url) == "not complete"


@pytest.mark.parametrize("write", [append, change_keys])
def test_a_copy_that_stops_at_any_write_leaves_no_mix_and_can_be_resumed(s3, proxy, tmp_path, write):
    first, outcomes = make(tmp_path / "first"), []
    md.copy(first, source := tmp_path / "run")
    write(source)
    old, new = contents(first), contents(source)
    for allowed in itertools.count():
        md.copy(first, url := s3.new_url(), s3.options)
        proxy.script(*[None] * allowed, *[400] * 20, when=is_write)
        try:
            md.copy(source, url, proxy.options)
            break
        except OSError:
            outcomes.append(seen(s3, url))
        if write is append and allowed in (3, 6):
            md.copy(url, down := tmp_path / f"down{allowed}", s3.options)
            assert contents(down) == old
        md.copy(source, url, s3.options)
        assert seen(s3, url) == new
        assert listed(s3, url).keys() == files_in(source).keys() - {"lock", "@copied"}
    steps = [outcome for outcome, _ in itertools.groupby([*outcomes, seen(s3, url)])]
    assert steps == ([old, new] if write is append else [old, "not complete", new])


def test_killed_commands_resume_with_what_had_arrived(s3, proxy, url, tmp_path):
    large = np.random.default_rng(0).integers(0, 256, (5, 3 << 20), "u1")
    source, back = make(tmp_path / "run", large=large), tmp_path / "down" / "run"
    kill_at(proxy, lambda request: "partNumber=2" in request.query, source, url)
    assert seen(s3, url) == "not complete"
    arrived = listed(s3, url).keys() - {"state"}
    md.copy(source, url, proxy.options)
    assert "large.npy" in (sent := put_names(proxy, url))
    assert not arrived & set(sent) - {"@pending"}

    def is_late(request):
        parts = back.parent.glob(".run.partial/arrivals/*")
        return request.range and any(part.stat().st_size > 1 << 20 for part in parts)

    kill_at(proxy, is_late, url, back)
    assert not back.exists()
    md.copy(url, back, proxy.options)
    assert proxy.totals().sent < large.nbytes - (1 << 20)
    assert (contents(back), os.listdir(back.parent)) == (contents(source), ["run"])


def test_faults_are_got_over_both_ways(s3, proxy, url, tmp_path):
    source = make(tmp_path / "run", large=np.random.default_rng(0).integers(0, 256, (5, 2 << 20), "u1"))
    proxy.storm(0.15, (500, 503, 429, "reset", "cut"), in_a_row=1)
    md.copy(source, url, proxy.options)
    md.copy(url, tmp_path / "back", proxy.options)
    assert proxy.totals().faults > 3
    assert contents(tmp_path / "back") == contents(source)
    change(source)
    proxy.script("lost", None, "lost", when=lambda request: request.method == "PUT" and request.path.endswith("/state"))
    md.copy(source, url, proxy.options)
    assert (proxy.totals().faults, seen(s3, url)) == (2, contents(source))


def test_a_signature_may_expire_in_the_middle_of_a_copy_between_buckets(s3, proxy, url, tmp_path):
    source = make(tmp_path / "run", large=np.ones((5, 2 << 20), "u1"))
    md.copy(source, url, s3.options)
    proxy.script("expired", when=lambda request: request.range and request.range[0] > 5 << 20)
    md.copy(url, second := s3.new_url(), proxy.options)
    assert (proxy.totals().faults, seen(s3, second)) == (1, contents(source))


def meanwhile(proxy, name, work, skip=0):
    """Do `work` just before a put of this file is passed on."""
    counter = itertools.count()

    def rule(request):
        if request.method == "PUT" and request.path.endswith(f"/{name}") and next(counter) == skip:
            work()

    proxy.rule = rule


@pytest.mark.parametrize(("name", "skip"), [("state", 0), ("x.npy", 0), ("state", 1)])
def test_a_second_writer_is_detected_and_leaves_no_mix(s3, proxy, url, source, tmp_path, name, skip):
    md.copy(source, other := tmp_path / "other")
    append(source)
    with writing(other) as store:
        store.extend(store[np.array([0, 0, 0])])
    meanwhile(proxy, name, lambda: md.copy(other, url, s3.options, overwrite=True), skip)
    with pytest.raises(md.FormatError, match="another copy"):
        md.copy(source, url, proxy.options)
    assert seen(s3, url) == ("not complete" if name == "x.npy" else contents(other))
    md.copy(source, url, s3.options, overwrite=name != "x.npy")
    assert seen(s3, url) == contents(source)


def test_two_copies_of_the_same_store_both_succeed(s3, proxy, url, source):
    change(source)
    meanwhile(proxy, "x.npy", lambda: md.copy(source, url, s3.options))
    md.copy(source, url, proxy.options)
    assert seen(s3, url) == contents(source)


@pytest.mark.parametrize(("name", "write"), [("state", change), ("schema.yaml", change), ("schema.yaml", append)])
def test_a_source_that_changes_meanwhile_is_not_committed(s3, proxy, url, source, name, write):
    old = contents(source)
    append(source)
    meanwhile(proxy, name, lambda: write(source))
    with pytest.raises(md.FormatError, match="changed while it was being copied"):
        md.copy(source, url, proxy.options)
    assert seen(s3, url) == old
    md.copy(source, url, s3.options)
    assert seen(s3, url) == contents(source)


def test_a_large_file_that_changes_while_it_is_sent_does_not_replace_the_old_one(s3, proxy, url, tmp_path):
    source = make(tmp_path / "run", large=np.zeros((5, 2 << 20), "u1"))

    def write():
        with writing(source) as store:
            store["large"][4] = 1

    meanwhile(proxy, "state", write)
    with pytest.raises(md.FormatError, match="changed while it was being copied"):
        md.copy(source, url, proxy.options)
    assert "large.npy" not in listed(s3, url)


def test_nothing_in_a_bucket_is_lost_without_overwrite(s3, url, source, tmp_path):
    md.copy(source, earlier := tmp_path / "earlier")
    append(source)
    md.copy(source, url, s3.options)
    with pytest.raises(FileExistsError, match="3 later rows"):
        md.copy(earlier, url, s3.options)
    md.save(other := tmp_path / "other", {"x": np.arange(8)}, backend="numpy").close()
    with pytest.raises(FileExistsError, match=r"another store.*overwrite=True"):
        md.copy(other, url, s3.options)
    s3.objects(url).put("new.npy", b"mine")
    change_keys(source)
    with pytest.raises(FileExistsError, match=r"new\.npy is in the way"):
        md.copy(source, url, s3.options)
    md.copy(earlier, f"{url}/inner/run", s3.options)
    with pytest.raises(FileExistsError, match="left alone"):
        md.copy(other, f"{url}/inner", s3.options, overwrite=True)
    assert md.copy(other, url, s3.options, overwrite=True) == (other / "schema.yaml").stat().st_size
    assert {name for name in listed(s3, url) if "inner" not in name} == {"state", "schema.yaml", "x.npy", "new.npy"}
    assert seen(s3, f"{url}/inner/run") == contents(earlier)


def test_two_machines_may_take_turns_but_neither_undoes_the_other(s3, url, source, tmp_path):
    md.copy(url, other := tmp_path / "other", s3.options)
    for value in (-1, -2):
        change(other, value)
        md.copy(other, url, s3.options)
    change(source, -3)
    with pytest.raises(FileExistsError, match="last written from somewhere else"):
        md.copy(source, url, s3.options)
    assert seen(s3, url) == contents(other)
    md.copy(url, source, s3.options, overwrite=True)
    change(source, -3)
    md.copy(source.rename(tmp_path / "moved"), url, s3.options)
    assert seen(s3, url) == contents(tmp_path / "moved")


def test_a_sealed_store_changes_only_with_overwrite(s3, url, source):
    writing(source).seal()
    md.copy(source, url, s3.options)
    assert md.copy(source, url, s3.options) == 0
    assert "@checksums" in listed(s3, url)
    writing(source).unseal()
    with pytest.raises(FileExistsError, match="sealed"):
        md.copy(source, url, s3.options)
    md.copy(source, url, s3.options, overwrite=True)
    assert "@checksums" not in listed(s3, url)


def test_objects_without_digests_are_fetched_once_and_damaged_ones_never(s3, url, source, tmp_path):
    append(source)
    synced = s3.upload(source)
    assert [md.copy(synced, tmp_path / "back", s3.options) > 0 for _ in range(2)] == [True, False]
    assert contents(tmp_path / "back") == contents(source)
    found = s3.objects(url).get("x.npy")
    attributes = found.attributes
    s3.objects(url).put("x.npy", bytes(found.bytes())[:-1] + b"?", attributes=attributes)
    with pytest.raises(md.FormatError, match=r"x\.npy does not have the bytes that were sent"):
        md.copy(url, tmp_path / "damaged", s3.options)
    assert not (tmp_path / "damaged").exists()


def test_a_key_that_may_only_read_changes_nothing(s3, url, source):
    old = contents(source)
    change(source)
    with pytest.raises(PermissionError) as error:
        md.copy(source, url, s3.options | {"access_key_id": READER_KEY})
    assert SECRET not in str(error.value)
    assert seen(s3, url) == old


def test_a_file_in_the_bucket_is_not_made_a_folder(s3, source, url):
    before = listed(s3, url)
    for place in ("schema.yaml", "schema.yaml/inner"):
        with pytest.raises(FileExistsError, match="is not a store"):
            md.copy(source, f"{url}/{place}", s3.options, overwrite=True)
    assert listed(s3, url) == before


def test_keys_may_end_in_the_line_break_of_the_file_that_they_were_read_from(s3, source, url):
    assert md.copy(source, url, {name: f"{value}\n" for name, value in s3.options.items()}) == 0
