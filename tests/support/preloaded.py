"""Import all that `nexa pretrain` does, as it does, so that a fork of this process starts without that wait."""

import os

from nexa_ds.cluster.environment import before_importing_torch
from nexa_ds.terminal import quiet_libraries

os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
before_importing_torch()
quiet_libraries()

from transformers import AutoModelForCausalLM, AutoTokenizer, MixtralForCausalLM, Qwen3MoeForCausalLM  # noqa: E402, F401

import nexa_ds.run.run  # noqa: E402, F401
import nexa_ds.trainer  # noqa: E402, F401
