"""Builds the C extension, with gcc or clang. MSVC cannot, so `.ci/dist` builds the wheel for Windows with zig.

Where it cannot be built, the install succeeds and the NumPy kernels serve, unless `MEMMAPDICT_NATIVE=1` is set.
"""

import os
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = "src/memmapdict/kernels/csrc"
#: Free-threaded Python has no stable ABI, so its extension serves that one version.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


def flags(platform: str) -> tuple[list[str], list[str]]:
    """For compiling and for linking. The platform is the target's, which need not be this machine's."""
    compiling, linking = ["-std=c11", "-O3", "-Wall", "-Wextra"], []
    if not platform.startswith(("win", "mingw")):
        compiling += ["-pthread", "-fvisibility=hidden", "-D_GNU_SOURCE=1", "-D_DARWIN_C_SOURCE=1"]
        linking += ["-pthread", "-lm"]
    if os.environ.get("MEMMAPDICT_SANITIZE") == "1":
        sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        compiling += [*sanitizers, "-O1", "-g", "-fno-omit-frame-pointer", "-fno-wrapv"]
        linking += sanitizers
    return compiling, linking


class BuildExtension(build_ext):
    def get_ext_filename(self, name: str) -> str:
        # A cross build names the suffix, and for the stable ABI setuptools would put this machine's in its place.
        suffix = os.environ.get("SETUPTOOLS_EXT_SUFFIX")
        return os.path.join(*name.split(".")) + suffix if suffix else super().get_ext_filename(name)

    def build_extension(self, extension: Extension) -> None:
        extension.extra_compile_args, extension.extra_link_args = flags(self.plat_name)
        # If this build fails, an earlier one must not be installed in its place.
        Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().build_extension(extension)


class BuildWheel(bdist_wheel):
    """Tags a wheel that lacks the extension `py3-none-any`, so that it cannot pass for one that has it."""

    def run(self) -> None:
        self.run_command("build_ext")
        if not all(map(os.path.exists, self.get_finalized_command("build_ext").get_outputs())):
            self.distribution.ext_modules = []
            self.root_is_pure = True
        super().run()


setup(
    packages=[*find_packages("src"), "memmapdict.schemas"],
    package_dir={"": "src", "memmapdict.schemas": "schemas"},
    package_data={
        "memmapdict": ["py.typed"],
        "memmapdict.schemas": ["*.yaml", "*.json"],
    },
    include_package_data=False,
    ext_modules=[
        Extension(
            "memmapdict.kernels._native",
            sources=sorted(glob(f"{SOURCES}/**/*.c", recursive=True)),
            depends=sorted(glob(f"{SOURCES}/**/*.h", recursive=True)),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
            py_limited_api=STABLE_ABI,
            optional=os.environ.get("MEMMAPDICT_NATIVE", "").strip() != "1",
        )
    ],
    cmdclass={"build_ext": BuildExtension, "bdist_wheel": BuildWheel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
