"""The second epoch of a DataLoader whose samples cost nothing to load, with each of the usual ways to collate."""

from time import perf_counter
from typing import Any

import numpy
import torch
from workloads.payloads import PAGE_BYTES, CorruptMessageError
from workloads.timing import Effort, Figures
from workloads.transports import Transport

_BATCH_SIZE = 64
_WORKERS = 2
_IMAGE_SHAPE = (3, 224, 224)
# Shares no factor with the batch size, so that no two batches of an epoch are alike.
_DISTINCT_IMAGES = 101

_COLLATE_FNS = {"default": None, "torch": torch.stack, "numpy": numpy.stack}


def second_epoch(transport: Transport, effort: Effort, collate: str) -> Figures:
    """Seconds per batch, with the start and the end of the workers included. Each has its own class of loader."""
    batches = 12 if effort.quick else 100
    images: list[Any] = [torch.full(_IMAGE_SHAPE, 1.0 + number) for number in range(_DISTINCT_IMAGES)]
    if collate == "numpy":
        images = [image.numpy() for image in images]
    numbers = numpy.arange(batches * _BATCH_SIZE) % _DISTINCT_IMAGES
    expected = (1.0 + numbers).reshape(batches, _BATCH_SIZE, 1)
    loader = getattr(transport.mp, "DataLoader", torch.utils.data.DataLoader)(
        [images[number] for number in numbers],
        batch_size=_BATCH_SIZE,
        num_workers=_WORKERS,
        collate_fn=_COLLATE_FNS[collate],
        multiprocessing_context=transport.start_method,
    )
    for _ in range(2):
        start = perf_counter()
        for index, batch in enumerate(loader):
            one_per_page = numpy.asarray(batch).reshape(_BATCH_SIZE, -1)[:, :: PAGE_BYTES // batch.itemsize]
            if not (one_per_page == expected[index]).all():
                raise CorruptMessageError(index)
            transport.audit_tensors([] if collate == "numpy" else [batch])
    return {"seconds": (perf_counter() - start) / batches}
