"""The fastest number format that a device computes natively."""

import torch


def training_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    listed = any(present for name, present in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    # Emulated bfloat16 is slower than float32, and torch runs it natively only through oneDNN.
    native = listed and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
