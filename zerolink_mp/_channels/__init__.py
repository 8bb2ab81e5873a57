"""Ways to get objects to other processes: queues, and the contexts that make them."""

from . import tracing as tracing  # follows torch.profiler from here on
