"""The names by which a stored SharedList finds its functions. They must stay here for good."""

from ._data.shared_list import SharedList, share_bytes
from ._tensors.storing import _rebuild_tensor

__all__ = ["SharedList", "_rebuild_tensor", "share_bytes"]
