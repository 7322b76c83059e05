"""Peak FLOP/s of GPUs from their datasheets, for MFU."""

import re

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


def _datasheet_flops(gpu_name: str) -> float | None:
    """The peak FLOP/s that MFU is measured against, or None for a GPU that is not listed."""
    words = set(re.split(r"[\s-]+", gpu_name.upper()))
    if words & _OTHER_PRODUCTS:
        return None
    return next((1e12 * rate for name, rate in _TERAFLOPS.items() if words >= set(name.split())), None)
