"""`schedules/` and `autotune/` install inside `tilesched`, since their bare names collide with users' files."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
BESIDE = ("schedules", "autotune")
WITH_CUDA = "sys_platform != 'darwin'"

setup(
    name="tilesched",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "tilesched/__init__.py").read_text("utf-8"))[0],
    description="Schedule TVM tensor expressions into tensor-core kernels",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["tilesched", "tilesched.*"]),
        *(f"tilesched.{name}" for name in find_packages(include=[f"{name}*" for name in BESIDE])),
    ],
    package_dir={f"tilesched.{name}": name for name in BESIDE},
    package_data={
        "tilesched": ["py.typed"],
        "tilesched.arch": ["evidence.json"],
        "tilesched.runtime.c_export": ["parts/*.[ch]"],
        "tilesched.autotune.cost_model": ["*.csv.gz"],
    },
    install_requires=[
        "apache-tvm==0.27.0.post1",
        "apache-tvm-ffi==0.1.14.post0",  # later versions crash in this TVM
        "filelock>=3.30",  # the first with lock_descriptor
        "ml_dtypes>=0.5",  # the first with float4_e2m1fn and float8_e8m0fnu
        "numpy>=1.26,<2.6",  # this TVM takes later versions' scalars for tensors, which breaks topi's convolutions
        "rich",
        f"cuda-bindings>=13.0.3,<14; {WITH_CUDA}",  # the cuda-python metapackage pins too tightly for PyTorch
        f"nvidia-cuda-nvrtc>=13.0,<14; {WITH_CUDA}",  # PyTorch pins its own
        f"xgboost-cpu; {WITH_CUDA}",  # xgboost would bring a second NCCL
        "xgboost; sys_platform == 'darwin'",
    ],
    extras_require={
        "dask": ["distributed"],
        "dev": [
            "distributed",
            "expecttest",  # PyTorch's OpInfos import it
            "mypy==2.5.0",
            f"nvidia-cuda-runtime>=13.0,<14; {WITH_CUDA}",  # its cuda.h, for the tests of the C export
            "pytest",
            "pytest-xdist",
            "ruff==0.17.8",
            "setuptools>=70.1",
        ],
    },
    entry_points={
        "console_scripts": ["tilesched = tilesched.autotune.cli.main:main"],
        "torch_dynamo_backends": ["tilesched = tilesched.autotune.backend.entry:backend"],
    },
)
