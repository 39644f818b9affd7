"""The command line, on a web server."""

import numpy as np
import pytest
from support.cli import error, load, output, parsed, run, save
from support.disk import flip

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEMMAPDICT_CACHE", str(tmp_path / "usual"))


@pytest.fixture
def path(web):
    data = {"image": np.arange(192, dtype=np.uint8).reshape(3, 8, 8), "next": {"text": ["a", "b://c?d", "é"]}}
    return save(web.folder / "s0", data | {"episode": [0, 0, 1]}, codec={"image": "zstd"})


@pytest.fixture
def url(web, path):
    return f"{web.url.replace('//', f'//me:{SECRET}@')}/s0?token={SECRET}"


@pytest.mark.parametrize("command", ["info", "info --json", "show -r 1", "show -r 5:", "stats", "check"])
def test_a_url_reads_as_its_path_does(web, path, url, command):
    output("seal", path)
    there, here = run(*command.split(), url), run(*command.split(), path)
    assert there.status == 0
    assert there[1:] == tuple(text.replace(str(path), f"{web.url}/s0") for text in here[1:])
    assert all(request.query == f"token={SECRET}" for request in web.requests)


def test_outputs_are_made_from_a_url(path, url, tmp_path):
    output("preview", path, "here.png")
    printed = output("preview", url, "there.png") + output("preview", url, "strip.png", "--episode", "0")
    assert (tmp_path / "here.png").read_bytes() == (tmp_path / "there.png").read_bytes()
    printed += output("convert", url, "one") + output("merge", url, path, "-o", "two")
    printed += output("export", url, "out.npz", "-k", "episode")
    assert [load(name)["episode"].tolist() for name in ("one", "two")] == [[0, 0, 1], [0, 0, 1] * 2]
    assert np.load("out.npz")["episode"].tolist() == [0, 0, 1]
    assert SECRET not in printed


def test_check_goes_on_past_a_damaged_store(web, path):
    for name in ("s1", "s2"):
        save(web.folder / name, {"odd": [True]})
    flip(web.folder / "s1/odd.npy", 4096, 1)
    (path / "episode.npy").unlink()
    done = run("check", f"{web.url}/s{{0..3}}")
    assert (done.status, done.out) == (1, f"{web.url}/s2: ok, but it has no checksums to compare\n")
    first, second, third = done.err.splitlines()
    assert "'episode' is missing" in first and "a bool above 1 in row 0" in second and "no such store" in third


def test_a_file_at_a_url(web):
    np.save(web.folder / "a.npy", np.arange(4))
    assert output("show", f"{web.url}/a.npy", "-r", "3") == "row 3\n  data: 3\n"
    assert "ok" in output("check", f"{web.url}/a.npy")


@pytest.mark.parametrize(
    "command",
    ["seal URL", "unseal URL", "repair URL", "seal PATH URL", "create PATH/schema.yaml URL",
     "convert PATH URL", "merge PATH -o URL", "export PATH URL", "preview PATH URL"],
)  # fmt: skip
def test_nothing_is_written_to_a_url(web, path, url, command):
    message = error(*command.replace("URL", url).replace("PATH", str(path)).split())
    assert f"{web.url}/s0" in message and "`memmapdict copy" in message
    assert SECRET not in message and "md." not in message
    assert not web.requests and not parsed("info", path)["sealed"]


def test_a_schema_is_not_read_from_a_url(web, url):
    assert error("create", url, "out").startswith(f"error: {web.url}/s0 is a URL")


def test_storage_options_reach_the_server(web, path):
    options = ["--storage-option", f"token={SECRET}", "--storage-option", "headers.X-Flag=true"]
    output("check", f"{web.url}/s0", *options)
    assert {(each.headers["authorization"], each.headers["x-flag"]) for each in web.requests} == {
        (f"Bearer {SECRET}", "true")
    }
    web.rule = lambda request: 403
    assert SECRET not in error("info", f"{web.url}/s0", *options)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"--storage-option {SECRET}", "KEY=VALUE"),
        (f"--storage-option token {SECRET}", "KEY=VALUE"),
        (f"--storage-option a={SECRET} --storage-option a.b={SECRET}", "given twice"),
        ("--cache-size 5", "1 MiB or more"),
        ("URL", "extra argument"),
    ],
)
def test_a_wrong_command_line_shows_no_secret(url, words, message):
    found = error("info", url, *words.replace("URL", url).split(), status=2)
    assert message in found and SECRET not in found


def test_the_cache_is_shown_and_cleared(web, url, tmp_path):
    assert output("cache", "--cache-size", "2MiB") == f"{tmp_path}/usual: 0 B of 2.0 MiB in use\n"
    output("stats", url, "--cache", "other", "--cache-size", "2MiB")
    assert not (tmp_path / "usual").exists()
    found = parsed("cache", "--cache", "other")
    assert found["stores"] == [{"url": f"{web.url}/s0", "nbytes": found["nbytes"]}] and found["nbytes"]
    assert output("cache", "--cache", "other").splitlines()[1].startswith(f"  {web.url}/s0  ")
    assert parsed("cache", "--cache", "other", "--clear") | {"limit": 0} == found | {
        "limit": 0, "nbytes": 0, "stores": [], "freed": found["nbytes"],
    }  # fmt: skip
