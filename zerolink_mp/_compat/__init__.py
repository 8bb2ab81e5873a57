"""All that the package knows of torch's private parts. Each is reached through the probe, which tries it first."""

from . import hooks, loaders, probe, storages, tensors

__all__ = ["hooks", "loaders", "probe", "storages", "tensors"]
