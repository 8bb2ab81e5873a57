"""One epoch of a DataLoader whose samples cost nothing to load, so that moving batches is all the work."""

from time import perf_counter

import torch
from torch.utils.data import DataLoader, Dataset

from .payloads import PAGE_BYTES, CorruptMessageError
from .timing import Effort, Figures
from .transports import Transport

_BATCH_SIZE = 64
_WORKERS = 2
_IMAGE_SHAPE = (3, 224, 224)
# Shares no factor with the batch size, so that no two batches of an epoch are alike.
_DISTINCT_IMAGES = 101


class _ReadyImages(Dataset[torch.Tensor]):
    def __init__(self, length: int) -> None:
        self._length = length
        self._images = [torch.full(_IMAGE_SHAPE, 1.0 + number) for number in range(_DISTINCT_IMAGES)]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._images[index % _DISTINCT_IMAGES]


def epoch(transport: Transport, effort: Effort) -> Figures:
    """Seconds per batch, with the start and the end of the workers included."""
    batches = 12 if effort.quick else 100
    dataset = _ReadyImages(batches * _BATCH_SIZE)
    expected = (1.0 + torch.arange(len(dataset)) % _DISTINCT_IMAGES).view(batches, _BATCH_SIZE, 1)
    loader = DataLoader(
        dataset,
        batch_size=_BATCH_SIZE,
        num_workers=_WORKERS,
        # Every contestant gets the standard library's context, so that only our worker_init_fn differs.
        multiprocessing_context=transport.start_method,
        **transport.loader_options(),
    )
    start = perf_counter()
    for index, batch in enumerate(loader):
        one_per_page = batch.flatten(1)[:, :: PAGE_BYTES // batch.element_size()]
        if not (one_per_page == expected[index]).all():
            raise CorruptMessageError(index)
        transport.audit_tensors([batch])
    return {"seconds": (perf_counter() - start) / batches}
