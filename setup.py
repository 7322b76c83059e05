import re
from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="nexa_ds",
    version=re.findall(r'__version__ = "(.+)"', Path("nexa_ds/__init__.py").read_text())[0],
    description="Pretrain domain-specialised Mixture-of-Experts language models with DeepSpeed",
    python_requires=">=3.11",
    packages=[*find_packages(include=["nexa_ds", "nexa_ds.*"]), "nexa_ds.ds_configs"],
    package_dir={"nexa_ds.ds_configs": "ds_configs"},
    package_data={"nexa_ds": ["py.typed", "dashboard/*.html"], "nexa_ds.ds_configs": ["*.json"]},
    install_requires=[
        "deepspeed>=0.20.3,<0.21",  # nexa_ds/engine reads its internals
        "torch>=2.11,<3",
        "transformers>=5.17,<6",
        "tokenizers>=0.22",
        "backports.zstd>=1",
        "gguf>=0.17",
        "huggingface-hub>=1",
        "jinja2>=3.1",
        "lxml>=5",
        "mpmath",
        "networkx",
        "numpy>=2",
        "nvidia-ml-py>=12",
        "openpyxl>=3.1",
        "optuna>=4",
        "plotly>=6",
        "psutil>=6",
        "pyarrow>=17",
        "pydantic>=2.9,<3",
        "pylatexenc>=2.10,<3",
        "pypdfium2>=5,<6",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.5",
        "sympy>=1.13",
        "typer>=0.15",
        "xxhash>=3.4",
    ],
    extras_require={
        "flash-attn": ["flash-attn>=2.7"],
        "int8": ["torchao>=0.14"],
        "tensorboard": ["tensorboard"],
        "wandb": ["wandb"],
        "test": [
            "pytest",
            "pytest-xdist",
            "hypothesis",
            "ruff",
            "import-linter",
            "mypy",
            "types-PyYAML",
            "types-psutil",
            "ipykernel",
            "playwright",
            "zstandard",
        ],
        "clients": ["transformers[serving]", "lm-eval", "accelerate"],  # what the slow tests try an export with
    },
    entry_points={"console_scripts": ["nexa = nexa_ds.cli:main"]},
)
