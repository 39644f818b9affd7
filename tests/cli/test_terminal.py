import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.cli import COMMAND, error, output, parsed, run, save

import memmapdict as md
from memmapdict.cli import main

HOSTILE = "a\x1b[2J\n\x9b\u202e\x07"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["info", "nothing"], 1, "nothing: no such store or file"),
        (["info", ""], 1, "the path is empty"),
        (["info", "data/schema.yaml"], 1, "is not a store"),
        (["show", "data", "-k", "next/rewards"], 1, "no key 'next/rewards'. Did you mean 'next/reward'?"),
        (["show", "data", "-r", "0,10"], 1, "there is no row 10 in 10 rows"),
        (["stats", "data", "-r", "-11"], 1, "there is no row -11"),
        (["show", "data", "-r", "1-3"], 2, "not a list of rows"),
        (["show", "data", "-r", "::0"], 2, "cannot be zero"),
        (["info"], 2, "See `memmapdict info --help`."),
        (["info", "data", "--jsn"], 2, "--json"),
        (["list"], 2, "No such command"),
    ],
)
def test_errors_are_one_line(store, arguments, status, message):
    assert message in error(*arguments, status=status)


def test_users_text_is_escaped_everywhere():
    save(HOSTILE, {HOSTILE: {HOSTILE: [HOSTILE]}}, attrs={HOSTILE: HOSTILE})
    commands = [[name, HOSTILE] for name in ("info", "show", "stats", "check", "seal", "repair")]
    commands += [["info", HOSTILE, "--json"], ["info", HOSTILE[:-1]], ["info", HOSTILE + "!"], [HOSTILE]]
    for arguments in [*commands, ["merge", HOSTILE, "-o", HOSTILE + "2"], ["info", "--" + HOSTILE]]:
        done = run(*arguments)
        text = done.out + done.err
        assert re.search(r"\\(x|u00)1b", text) and text.replace("\n", "").isprintable(), arguments
    assert parsed("info", HOSTILE)["leaves"][0]["key"] == [HOSTILE, HOSTILE]


def test_a_name_with_a_slash_can_be_chosen():
    save("data", {"a/b": [1], "a": {"c": [2]}})
    assert output("show", "data", "-k", "a/b") == "row 0\n  a/b: 1\n"


def test_help_and_the_manual_list_every_command_and_flag():
    manual = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text(encoding="utf-8")
    for name, command in main.commands.items():
        assert name in output() and f"`{name} " in manual and name in output(name, "-h")
        assert [
            flag for option in command.params for flag in option.opts if flag[0] == "-" and flag not in manual
        ] == []
    assert re.fullmatch(r"memmapdict \d\S+\n", output("--version"))


def test_no_command_loads_torch_and_any_encoding_will_do(store):
    md.create("half", {"x": "bfloat16[3]"}, 2, backend="numpy")
    code = """
import sys
from memmapdict.cli import main
for line in ("info half", "show data", "stats data", "check data", "merge data -o new", "seal new", "repair new"):
    try:
        main(line.split())
    except SystemExit as stop:
        assert stop.code == 0
sys.exit(sorted({"torch", "tensordict", "PIL", "h5py", "ml_dtypes"} & set(sys.modules)) or 0)
"""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "latin1"}
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("cause", [signal.SIGPIPE, signal.SIGINT])
def test_a_closed_pipe_and_ctrl_c_are_quiet(cause):
    md.create("long", {"x": "int8"}, 10**7, sparse=True, backend="numpy")
    with subprocess.Popen(
        [*COMMAND, "show", "long", "-r", ":"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    ) as child:
        assert child.stdout.readline() == b"row 0\n"
        if cause == signal.SIGPIPE:
            child.stdout.close()
        else:
            child.send_signal(cause)
            child.stdout.read()
        assert (child.stderr.read(), child.wait()) == (b"", 128 + cause)


def test_output_that_cannot_be_written_is_one_error():
    save("data", np.ones(1))
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "info", "data"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: No space left on device\n")
