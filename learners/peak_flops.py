"""The peak FLOP/s of a device, which is the denominator of model FLOPs utilization (MFU)."""

import re
import time

import torch

PEAK_TERAFLOPS = {
    r"A100|A800": 312,
    r"A10G": 70,
    r"A10": 125,
    r"A40": 150,
    r"L4": 121,
    r"L40": 181,
    r"L40S": 362,
    r"RTX 4090": 165,
    r"RTX 5090": 210,
    r"H20": 148,
    r"H[18]00 PCIe": 756,
    r"H[12]00 NVL": 835,
    r"H[128]00|GH200": 989,
    r"B200": 2250,
    r"GB200": 2500,
    r"MI300X|MI325X": 1307,
}
"""Vendors' figures for dense bfloat16 matmuls with float32 accumulation. The first pattern that matches applies."""


def get_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the vendor's figure for a listed GPU in bfloat16, and otherwise the measured FLOP/s of a large matmul."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        peak_flops = find_listed_peak_flops(torch.cuda.get_device_name(device))
        if peak_flops:
            return peak_flops
    return measure_matmul_flops(device, dtype)


def find_listed_peak_flops(device_name: str) -> float | None:
    """Return the FLOP/s of the GPU `device_name`, or None if it is not listed or is a MIG partition of a GPU."""
    for pattern, teraflops in PEAK_TERAFLOPS.items():
        if re.search(rf"\b({pattern})\b", device_name) and not re.search("MIG|Laptop", device_name):
            return teraflops * 1e12
    return None


def measure_matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of eight large matrix multiplications."""
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn((size, size), device=device, dtype=dtype)
    elapsed_seconds = []
    for _ in range(8):
        start = time.perf_counter()
        float((matrix @ matrix.T)[0, 0])  # Reading an element waits for the GPU.
        elapsed_seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(elapsed_seconds)
