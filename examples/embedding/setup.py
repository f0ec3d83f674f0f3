import sys

from Cython.Build import cythonize
from setuptools import Extension, setup

import mgrt

OPENMP = ["-fopenmp"] if sys.platform == "linux" else []  # without it, prange is a plain loop

simulator = Extension(
    "cartpole.simulator",
    ["cartpole/simulator.pyx"],
    extra_compile_args=OPENMP,
    extra_link_args=OPENMP,
)
setup(ext_modules=cythonize([simulator], include_path=[mgrt.get_include()], build_dir="build"))
