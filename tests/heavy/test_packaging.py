"""The package as users get it: installed into a clean environment, and run outside the checkout."""

import json
import os
import sys
import sysconfig
import tarfile
import zipfile

import pytest
from support.installs import attempt, build_dist, git_url, run
from support.pages import ROOT, blocks


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    return build_dist(tmp_path_factory.mktemp("dist"))


def names_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return set(archive.namelist())


def test_the_wheel_is_abi3_and_whole(dist):
    _, wheel = dist
    assert wheel.name.endswith("-cp311-abi3-manylinux2014_x86_64.manylinux_2_17_x86_64.whl")
    schemas = {f"memmapdict/schemas/{path.name}" for path in (ROOT / "schemas").iterdir() if path.is_file()}
    assert {"memmapdict/py.typed", "memmapdict/kernels/_native.abi3.so", *schemas} <= names_in(wheel)


def test_a_release_that_does_not_compile_fails_and_leaves_nothing(tmp_path):
    done = attempt(ROOT / ".ci" / "dist", sys.executable, tmp_path, "linux-64", CFLAGS="-include absent.h")
    assert done.returncode and "absent.h" in done.stderr
    assert not os.listdir(tmp_path)


def test_without_a_compiler_a_wheel_says_so_or_is_refused(dist, tmp_path):
    with tarfile.open(dist[0]) as archive:
        archive.extractall(tmp_path, filter="data")
    (source,) = tmp_path.iterdir()
    earlier = source / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}/memmapdict/kernels"
    earlier.mkdir(parents=True)
    (earlier / "_native.abi3.so").write_bytes(b"an earlier build")
    build = (sys.executable, "-m", "build", "--no-isolation", "--wheel")

    run(*build, cwd=source, CC="false")
    (wheel,) = source.glob("dist/*")
    assert wheel.name.endswith("-py3-none-any.whl")
    assert (earlier / "pool.py").exists()
    assert "memmapdict/kernels/pool.py" in names_in(wheel)
    assert not any(name.endswith(".so") for name in names_in(wheel))

    wheel.unlink()
    assert attempt(*build, cwd=source, CC="false", MEMMAPDICT_NATIVE="1").returncode
    assert not list(source.glob("dist/*"))


@pytest.mark.parametrize(
    ("source", "has_compiler", "native"),
    [("wheel", False, True), pytest.param("git", True, True, marks=pytest.mark.slow), ("sdist", False, False)],
)
def test_the_readme_example_and_the_command_run(dist, tmp_path, source, has_compiler, native):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env" / "bin" / "python"
    given = {"sdist": dist[0], "wheel": dist[1], "git": git_url()}[source]
    install = ("-m", "pip", "--python", python, "install", "--no-deps", "--no-cache-dir", given)
    run(sys.executable, *install, cwd=tmp_path, PATH=os.environ["PATH"] if has_compiler else str(python.parent))
    # The dependencies are borrowed, to spare a second copy of torch. The checkout's editable install is not among them.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    example = blocks(ROOT / "README.md", "python")[0] + "print(md.native, md.__file__)"
    printed = run(python, "-c", example, cwd=tmp_path).stdout
    assert printed.splitlines()[-1] == f"{native} {packages}/memmapdict/__init__.py"
    info = json.loads(run(python.with_name("memmapdict"), "info", "--json", "runs/ep_0", cwd=tmp_path).stdout)
    assert info["batch_size"] == [100]
