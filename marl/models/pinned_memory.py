"""Page-locks host memory for fast copies to and from a GPU."""

import contextlib

import numpy as np
import torch


def pin_memory(array: np.ndarray) -> None:
    """Page-lock `array` until the process exits. Some containers do not allow this, which only slows the copies."""
    error_code = int(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, array.nbytes, 0))
    if error_code:
        print(f"marl could not pin {array.nbytes} bytes (CUDA error {error_code}), so GPU copies will be slower.")
        with contextlib.suppress(RuntimeError):  # CUDA reports the error again at the next kernel launch.
            torch.ones(1, device="cuda")
