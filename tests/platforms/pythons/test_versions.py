"""The package as installed on each Python: a short program on the newest, and the suite on all that have torch."""

import functools
import re
import tomllib
from pathlib import Path

import pytest
from support.installs import run
from support.pages import ROOT

SMOKE = Path(__file__).with_name("smoke.py")
CHECKS = ["stores", "pooled_memory", "threads", "loader", "build", "buffers", "codecs", "tar_shards"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

#: From conda-forge, which has builds of torch without CUDA, and zstandard for free-threaded Python.
PLAIN = {"3.14": "python=3.14 zstandard=0.25", "3.14t": "python-freethreading=3.14 zstandard=0.25"}
WITH_TORCH = {
    "3.11-oldest": "python=3.11 pytorch=2.9.1=cpu_generic* numpy=1.26",
    "3.12": "python=3.12 pytorch=2.13.0=cpu_generic*",
    "3.13": "python=3.13 pytorch=2.10.0=cpu_generic*",
    "3.14": "python=3.14 pytorch=2.10.0=cpu_generic*",
}
EXTRAS = ["jpeg", "matlab", "remote", "zstd"]
FOR_THE_SUITE = """av datasets gymnasium hdf5plugin huggingface_hub hypothesis imagecodecs jsonschema minari pandas
pyarrow pytest pytest-xdist safetensors scipy webdataset zarr"""

#: These need the pinned TorchRL.
IGNORED = ["tests/integrations", "tests/formats/test_torchrl_dumps.py", "tests/project/test_doc*"]
LEFT_OUT = ["torchrl", "kill_at_any_line", "killed_at_any_line"]
#: torch 2.9 and 2.10 cannot slice, index or cat jagged tensors.
LEFT_OUT += ["tokens-slice", "tokens-index", "tokens-cat"]
#: Nor can they write the test's sparse terabyte.
LEFT_OUT += ["of_a_terabyte"]
LEFT_OUT_OF_OLDEST = [
    # Its tensors reach the kernels as arrays, which takes more calls.
    *("few_functions", "dtype_and_no_other", "stored_as_0_or_1", "a_batch_and_an_out", "memory_is_the_rows"),
    "tensors_of_signed_ints",
    # NumPy 2 made them.
    "frozen_pickles",
    # The Minari that these compare with needs NumPy 2.
    "minari",
    # pyarrow before 26 cannot read a null list of fixed size from Parquet.
    *("over_a_null_is_exported", "samples_that_lack_a_member"),
]


def environment(name, from_conda, from_pip, package):
    folder = ROOT / ".platforms" / "pythons" / name
    run(ROOT / ".ci" / "conda", folder, "pip", *from_conda.split())
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-compile", "--only-binary", ":all:", *from_pip)
    run(python, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--force-reinstall", package)
    return python


@pytest.fixture(scope="module")
def plain(dist):
    """A Python with no torch, by its version. The free-threaded one cannot load the wheel, and compiles the sdist."""
    sdist, wheel = dist
    needs = re.findall(r"^(?!cffi|zstandard)\w+", (ROOT / "requirements" / "smoke.txt").read_text(), re.M)

    @functools.cache
    def python(version):
        package = sdist if version.endswith("t") else wheel
        return environment(version, PLAIN[version], ["-c", "requirements/dev.lock", *needs], package)

    return python


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("version", PLAIN)
def test_a_program_runs_with_no_warning(plain, version, check):
    done = run(plain(version), "-W", "error", "-W", "ignore:The global interpreter lock", SMOKE, check)
    assert (done.stdout, done.stderr) == (f"{check} passed\n", "")


@pytest.mark.parametrize("version", PLAIN)
def test_it_is_the_python_that_it_is_named_for(plain, version):
    printed = run(plain(version), "-c", "import sysconfig; print(sysconfig.get_config_var('LDVERSION'))").stdout
    assert printed == f"{version}\n"


def with_torch(version, wheel):
    """On 3.11, with the lower bounds of the metadata. Elsewhere, with the newest versions of all but torch."""
    extras = [need for extra in EXTRAS for need in PROJECT["optional-dependencies"][extra]]
    needs = [need for need in PROJECT["dependencies"] + extras if not need.startswith("torch") and ";" not in need]
    if version.endswith("oldest"):
        # The newest pyarrow needs NumPy 2, and its metadata does not say so.
        needs = [*(need.replace(">=", "==") for need in [*needs, "av>=14"]), "pyarrow<25"]
    torch = re.search(r"pytorch=([\d.]+)", WITH_TORCH[version])[1]
    from_pip = ["--upgrade", f"torch=={torch}", *needs, *FOR_THE_SUITE.split()]
    return environment(f"{version}-torch", WITH_TORCH[version], from_pip, wheel)


@pytest.mark.slow
@pytest.mark.parametrize("version", WITH_TORCH)
def test_the_suite_passes(dist, version):
    _, wheel = dist
    left_out = LEFT_OUT + LEFT_OUT_OF_OLDEST * version.endswith("oldest")
    options = ["-q", "-n", "2", "-k", f"not ({' or '.join(left_out)})", *(f"--ignore-glob={one}" for one in IGNORED)]
    options += ["-W", "ignore:It looks like `register_random`"]  # Hypothesis on 3.14, about an object of its own
    run(with_torch(version, wheel), "-m", "pytest", *options, MEMMAPDICT_NATIVE="1")
