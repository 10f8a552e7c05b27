"""What a device has to spare."""

import psutil
import torch

_MEASURED = ("cuda", "xpu")


def free(device: torch.device) -> int:
    """In bytes. What PyTorch has reserved but does not use is free to us."""
    if device.type not in _MEASURED:
        return psutil.virtual_memory().available
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def fits_beside_peak(device: torch.device, size: int) -> bool:
    """Whether `size` bytes could have stayed on `device` through all that it has done so far."""
    if device.type not in _MEASURED:
        return False
    backend = torch.get_device_module(device)
    return backend.max_memory_allocated(device) + size < 0.8 * (free(device) + backend.memory_allocated(device))
