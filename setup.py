"""Builds the C extension. Where it cannot be built, the install succeeds and the NumPy kernels serve."""

import os
from glob import glob

from setuptools import Extension, find_packages, setup

SOURCES = "src/memmapdict/kernels/csrc"

compile_flags = ["-std=c11", "-O3", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
link_flags = ["-pthread", "-lm"]
if os.environ.get("MEMMAPDICT_SANITIZE") == "1":
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    compile_flags += [*sanitizers, "-O1", "-g", "-fno-omit-frame-pointer", "-fno-wrapv"]
    link_flags += sanitizers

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
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", "1"), ("_DARWIN_C_SOURCE", "1")],
            extra_compile_args=compile_flags,
            extra_link_args=link_flags,
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
