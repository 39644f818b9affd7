import numpy as np
import torch


def exactly(value):
    """Equal only for values of the same kinds, order and bits."""
    if isinstance(value, dict):
        metadata = exactly(getattr(value, "_metadata", None))
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()], metadata
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return type(value), [exactly(item) for item in value]
    if isinstance(value, torch.Tensor):
        bits = value.detach().reshape(-1).contiguous().view(torch.uint8).tolist()
        return type(value), value.dtype, value.shape, value.requires_grad, bits
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), value if isinstance(value, int | range) else repr(value)
