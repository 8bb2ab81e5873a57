"""Ray: tensors pass through the pool on one node, and Ray carries them between nodes."""

try:
    from ray.experimental import register_tensor_transport as _register_tensor_transport  # noqa: F401
except ImportError as error:
    raise ImportError("zerolink_mp.ray needs Ray 2.55 or later. Run: pip install 'ray>=2.55'") from error

from ._broadcast import Broadcast
from ._group import WorkerDiedError, WorkerGroup
from ._transport import register

__all__ = ["Broadcast", "WorkerDiedError", "WorkerGroup", "register"]
