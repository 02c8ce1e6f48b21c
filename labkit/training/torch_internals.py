"""The private names of torch that training needs."""

import torch


def descriptor_of(storage: torch.UntypedStorage) -> int:
    """The file behind a storage in shared memory."""
    return storage._get_shared_fd()  # type: ignore[attr-defined]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None
