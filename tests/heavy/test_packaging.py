"""The package as users get it: installed into a clean environment, and run outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from support.pages import PAGES, ROOT, blocks


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MEMMAPDICT_NATIVE")}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist of the last commit, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run("git", "clone", "-q", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", ".", "clone", cwd=folder)
    return folder


def test_the_wheel_is_abi3_and_whole(dist):
    (wheel,) = dist.glob("*-cp311-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    schemas = {f"memmapdict/schemas/{path.name}" for path in (ROOT / "schemas").iterdir() if path.is_file()}
    assert {"memmapdict/py.typed", "memmapdict/kernels/_native.abi3.so", *schemas} <= names


@pytest.mark.parametrize(
    ("source", "compiler", "native"), [("*.whl", "false", True), ("git", "cc", True), ("*.tar.gz", "false", False)]
)
def test_the_readme_example_and_the_command_run(dist, tmp_path, source, compiler, native):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env" / "bin" / "python"
    given = f"git+{(dist / 'clone').as_uri()}" if source == "git" else next(dist.glob(source))
    install = ("-m", "pip", "--python", python, "install", "--no-deps", "--no-cache-dir", given)
    run(sys.executable, *install, cwd=tmp_path, CC=compiler)
    # The dependencies are borrowed, to spare a second copy of torch. The checkout's editable install is not among them.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    printed = run(python, "-c", blocks(PAGES[0], "python")[0] + "print(md.native, md.__file__)", cwd=tmp_path)
    assert printed.splitlines()[-1] == f"{native} {packages}/memmapdict/__init__.py"
    info = json.loads(run(python.with_name("memmapdict"), "info", "--json", "runs/ep_0", cwd=tmp_path))
    assert info["batch_size"] == [100]
