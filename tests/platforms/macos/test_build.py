"""The C, and the Python's numbers, against the headers and the list of exports of macOS that zig carries."""

import ctypes
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import ziglang

from memmapdict.system.platforms import macos_api

ZIG = Path(ziglang.__path__[0])
SOURCE = Path(__file__).parents[3] / "src/memmapdict"
HEADERS = ["fcntl", "libproc", "mach/vm_inherit", "stddef", "stdio", "sys/mman", "sys/mount", "sys/resource"]
#: Where the header has the fields that `Region` lists flat, by their prefixes.
NESTED = {"pri": "prp_prinfo.", "vst": "prp_vip.vip_vi.vi_stat.", "vip": "prp_vip."}
both_processors = pytest.mark.parametrize("processor", ["aarch64", "x86_64"])


def compile_for(processor, *arguments, cwd):
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-D_DARWIN_C_SOURCE=1", "-g0", "-fno-sanitize=undefined"]
    command = [ZIG / "zig", "cc", "-target", f"{processor}-macos.11.0", *flags, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def exported():
    return set(re.findall(r"\b_([\w$]+)", (ZIG / "lib/libc/darwin/libSystem.tbd").read_text()))


@both_processors
def test_the_kernels_compile_without_a_warning(tmp_path, processor):
    """With this machine's headers for Python. `.ci/dist` takes those of macOS, and links."""
    python = ["-DPy_LIMITED_API=0x030B0000", "-isystem", sysconfig.get_path("include")]
    sources = sorted((SOURCE / "kernels/csrc").glob("*.c"))
    compile_for(processor, "-O0", "-c", *python, *sources, cwd=tmp_path)
    assert any(b"_proc_pid_rusage" in made.read_bytes() for made in tmp_path.iterdir())


def claims():
    for name, value in vars(macos_api).items():
        if name.isupper() and name != "PROC_PIDREGIONPATHINFO2":
            yield f"{name} == {value}"
        elif isinstance(value, type) and issubclass(value, ctypes.Structure):
            yield f"sizeof({value.C_NAME}) == {ctypes.sizeof(value)}"
            for field, _ in value._fields_:
                if not field.startswith("_"):
                    member, found = NESTED.get(field[:3], "") + field, getattr(value, field)
                    yield f"offsetof({value.C_NAME}, {member}) == {found.offset}"
                    yield f"sizeof((({value.C_NAME} *)0)->{member}) == {found.size}"


@both_processors
def test_every_number_and_structure_is_that_of_the_headers(tmp_path, processor):
    lines = [f"#include <{name}.h>" for name in HEADERS]
    lines += [f'_Static_assert({claim}, "");' for claim in [*claims(), "MAP_NORESERVE == 0x40"]]
    lines += ['int volume(struct statfs *found) { return statfs("/", found); }']
    assert len(lines) > 70
    (tmp_path / "claims.c").write_text("\n".join(lines) + "\n")
    compile_for(processor, "-c", "claims.c", cwd=tmp_path)
    assert (b"_statfs$INODE64\0" in (tmp_path / "claims.o").read_bytes()) == (processor == "x86_64")


def test_every_function_that_is_called_by_name_exists():
    text = "".join((SOURCE / f"system/platforms/{name}.py").read_text() for name in ("macos", "posix"))
    called = set(re.findall(r"\blibc\.(\w+)", text))
    assert "proc_pidinfo" in called
    assert {*called, "statfs$INODE64"} - exported() == set()


def test_the_types_hold():
    """Among them, that macOS has every name that the rest of system/ takes from the platform."""
    root = SOURCE.parents[1]
    options = ["--platform", "darwin", "--cache-dir", root / ".platforms/mypy-darwin", "--follow-imports", "silent"]
    options += ["--exclude", "platforms/(linux|procfs|windows)"]
    # The package's own __init__ would bring in all of torch.
    options += ["--shadow-file", "src/memmapdict/__init__.py", "src/memmapdict/py.typed"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "src/memmapdict/system"], cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
