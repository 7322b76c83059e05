"""Peak FLOP/s and memory of GPUs, from their datasheets."""

import re
from typing import NamedTuple

from nexa_ds.errors import InputError

# Dense bf16 TFLOP/s with fp32 accumulation; fp16 for the V100 and T4.
# The first entry whose words are all in the GPU's name applies.
_TERAFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "A100": 312,
    "A40": 150,
    "A30": 165,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX A6000": 155,
    "RTX 5090": 210,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "V100 PCIE": 112,
    "V100": 125,
    "T4": 65,
}
_OTHER_PRODUCTS = {"MIG", "LAPTOP", "TI", "D"}  # a slice or a variant does not have its namesake's rate
# Where a GPU comes in two sizes, the smaller.
_GIGABYTES = {"GB200": 186, "B200": 180, "GH200": 96, "H200": 141, "H100 NVL": 94, "H100": 80, "A100": 40, "A40": 48}
_GIGABYTES |= {"A30": 24, "A10": 24, "L40S": 48, "L40": 48, "L4": 24, "V100": 16, "T4": 16}
_GIGABYTES |= {"RTX A6000": 48, "RTX 5090": 32, "RTX 4090": 24, "RTX 3090": 24}


class Gpu(NamedTuple):
    name: str
    flops: float
    gib: float


def datasheet_flops(gpu_name: str) -> float | None:
    """The peak FLOP/s that MFU is measured against, or None for a GPU that is not listed."""
    name = _listed_name(gpu_name)
    return 1e12 * _TERAFLOPS[name] if name else None


def _listed_name(gpu_name: str) -> str | None:
    words = set(re.split(r"[\s-]+", gpu_name.upper()))
    if words & _OTHER_PRODUCTS:
        return None
    return next((name for name in _TERAFLOPS if words >= set(name.split())), None)


def gpu_named(typed: str) -> Gpu:
    """Look a GPU up by a name such as H100, A100-80GB or RTX4090. A size in the name is its memory."""
    spaced = re.sub(r"RTX(?=\w)", "RTX ", typed.upper().replace("_", " "))
    name, size = _listed_name(spaced), re.search(r"[\s-](\d{2,3}) ?(GI?B|G)?\b", spaced)
    if name is None:
        raise InputError(
            f"--gpu {typed} is not listed. Choose from: {', '.join(_TERAFLOPS)}. For any other, train there with "
            "--stop-after 20, and pass --from-run RUN and --gpu-memory."
        )
    gigabytes = _GIGABYTES.get(name) or _GIGABYTES[name.split()[0]]
    if size and int(size[1]) <= 2 * gigabytes:  # the 480 GB of a GH200 are its CPU's
        gigabytes = int(size[1])
    # As decimal units, since error correction takes up to a sixteenth: an L40S of "48 GB" has 45 GiB.
    return Gpu(name, 1e12 * _TERAFLOPS[name], round(gigabytes * 1e9 / 2**30, 1))
