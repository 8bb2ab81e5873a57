"""The compiled extension. cffi makes `ffi` and `lib` from the C headers, and _native/python/ has the rest."""

from collections.abc import Callable
from typing import Any, Self, TypeVar, final, overload

import torch

_Result = TypeVar("_Result")

ffi: Any
lib: Any

@final
class Lease:
    """One reference to a block, which ends with this object. It exports the block's bytes as a buffer."""

    pool: int
    address: int
    nbytes: int
    block: int
    kind: int
    slab: int
    """The slab that the block lies in, or 0."""
    ordinal: int
    """The GPU's number here, or -1 for host memory and before `locate`."""
    streams: set[tuple[int, int]]
    """The streams that may have work on a device block, as (ordinal, handle). None until `locate`."""
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def copy_from(self, source: Lease, /) -> None: ...
    def name(self, extra: bytes, /) -> bytes:
        """A handle with no ticket, for a message that holds the block itself."""
    def offer(self, extra: bytes, scope: Lease | None, /) -> bytes:
        """A handle whose ticket belongs to `scope`; to this process's outbox if that is None or in another pool."""

@final
class Channel:
    """One process's end of a queue, a topic or a subscription. A timeout of None waits for good.

    It owns `bell` and `ringer`, the ends of the pipe that relatives share. Without that pipe both are -1.
    """

    lease: Lease
    bell: int
    ringer: int  # -1 once the write end is closed
    reader_closed: bool
    writer_closed: bool
    is_watched: bool  # this process has asked for a bell
    has_had_claims: bool
    capacity: int
    dropped: int
    def __new__(cls, lease: Lease, bell: int, ringer: int, topic: Lease = ..., /) -> Channel: ...
    def put_if_plain(self, item: object, timeout: float | None, /) -> bool: ...
    def put_pickle(self, parts: list[Any] | Lease, leases: list[Lease], timeout: float | None, /) -> bool: ...
    def wait_for_room(self, timeout: float | None, /) -> None: ...
    @overload
    def __getitem__(self, timeout_and_most: tuple[float | None, int], /) -> list[Any]: ...
    @overload
    def __getitem__(self, most_bytes: slice, /) -> Any:
        """Does not wait, and gives a larger message as a Lease, unopened."""

    @overload
    def __getitem__(self, timeout: float | None, /) -> Any:
        """Takes the next item. Unlike a call, a subscript gives no signal handler a chance to lose it."""

    def claim(self, timeout: float | None, /) -> tuple[Lease, Any]:
        """The next message and its item. It goes back to the queue if the lease ends before `finish` is called."""

    def finish(self, message: Lease, goes_back: bool, /) -> bool:
        """False if this process does not have the claim: it has been seized, or is the parent's."""

    def poll(self, timeout: float | None, /) -> bool: ...
    def join(self) -> None: ...
    def task_done(self) -> None: ...
    def length(self) -> int: ...
    def linger(self) -> bool:
        """Whether a message seems to be there, or comes within microseconds."""

    def give_back(self, message: Lease, /) -> None: ...
    def watch(self, for_room: bool, /) -> int:
        """A descriptor that is readable while there are messages, or one that is writable while there is room."""

    def lasting_bell(self) -> int:
        """As `watch`, but it stays right when the queue is sent to a process that lacks its pipe."""

    def note_sent(self) -> None: ...
    def move_to(self, queue: Lease, idle_references: int, /) -> bool:
        """Becomes an end of another queue. False if the present one has items, or anything else has it or this."""

    def subscribe(self, queue: Lease, drops: bool, /) -> None: ...
    def unsubscribe(self) -> None: ...
    def close_writer(self) -> None: ...
    def writer_keeper(self) -> object:
        """An object that closes the write end when it is freed."""

    @staticmethod
    def bind(
        handler_caused: object, connection_wait: object, select_names: dict[str, Any], open_fifo: object, /
    ) -> None: ...

class SemLock:
    """A lock or a semaphore over a ``ZL_SYNC`` block, with the methods of ``_multiprocessing.SemLock``.

    With no `maxvalue` it is a lock, and has a holder. A subclass's `_inherit(pid)` is called when it has been taken
    from a dead one. If that raises, the lock is released. `outlasts_exit` keeps it locked after an orderly exit.
    """

    _lease: Lease
    def __new__(cls, lease: Lease, maxvalue: int | None, recursive: bool, outlasts_exit: bool, /) -> Self: ...
    def acquire(self, block: bool = True, timeout: float | None = None) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> bool: ...
    def __exit__(self, *exception: object) -> None: ...
    def _count(self) -> int: ...
    def _is_mine(self) -> bool: ...
    def _get_value(self) -> int: ...
    def _is_zero(self) -> bool: ...
    def _after_fork(self) -> None: ...

class Flag:
    """An event over a ``ZL_SYNC`` block. Only `wait` ever waits."""

    _lease: Lease
    def __new__(cls, lease: Lease, /) -> Self: ...
    def is_set(self) -> bool: ...
    def set(self) -> None: ...
    def clear(self) -> None: ...
    def wait(self, timeout: float | None = None) -> bool: ...

@final
class Waiter:
    """A place at the end of a ``ZL_SYNC`` block's line. The two calls with a result give a ``zl_verdict_t``."""

    def __new__(cls, line: Lease, /) -> Waiter: ...
    def wait(self, timeout: float | None, /) -> int: ...
    def withdraw(self) -> int:
        """Refuses this waiter, unless it has a verdict already."""

    def leave(self) -> None:
        """Until this call, or the end of the object, a death passes a notification on to the next in line."""

def new_sync(value: int, /) -> Lease: ...
def wake_waiters(line: Lease, count: float, verdict: int, /) -> None: ...
def count_waiters(line: Lease, look_for_dead: bool, /) -> tuple[int, int]:
    """How many wait, and how many more have died waiting. Unless it looks for those, they count as waiting."""

def disown_locks_before_ends(os: object, /) -> None:
    """Wraps that module's `_exit`, `execv` and `execve`, so that the locks that their caller holds stay locked."""

def forget_lock_counts() -> None:
    """Calls `_after_fork` of each SemLock."""

def put_numbered(channel: Channel, number: int, item: tuple[Any, ...], /) -> int:
    """The bytes that the message and its tensors take, or 0 if the item is not plain and has not been put."""

def take_numbered(channel: Channel, claims: bool, /) -> tuple[int, Lease] | None:
    """Waits for the next message, and gives its number and its pickle. None after `rouse`."""

def rouse(channel: Channel, /) -> None:
    """Has `take_numbered` return None once in this process, and look at the queue again in every other."""

def seize(channel: Channel, pid: int, least_age_ns: int, /) -> tuple[tuple[int, Lease] | None, int, int]:
    """Takes over the oldest claim of a process, or for 0 of any, if it is old enough. Also gives its pid and age."""

def copy_out(block: Lease, start: int, size: int, as_bytes: bool = False, /) -> bytearray | bytes:
    """A private copy of a range, made without the GIL, and in huge pages where the kernel gives them."""

def unget(channel: Channel, message: Lease, /) -> None: ...
def wait_for_length(channel: Channel, most: int, /) -> None: ...
def discard_unread(channel: Channel, /) -> None: ...

moving: dict[torch.UntypedStorage, int]

def bind(**hooks: object) -> None: ...
def bind_tensors(
    dlpack_exchange_api: object, dtypes: tuple[tuple[torch.dtype, int, int, int], ...], own_references: int, /
) -> None:
    """Each dtype of a plain tensor comes with its DLPack type code, its item size and torch's own number for it."""

def try_dlpack(dlpack_exchange_api: object, /) -> tuple[torch.Tensor, int]:
    """Checks the table's version, and uses it to make and inspect a tensor. Returns that and its address."""

def checked(function: Any, /, *arguments: Any) -> Any:
    """Calls one of `lib`, and raises if that did not get the pool's lock."""

def within(seconds: float, error: type[Exception], function: Callable[[], _Result], /) -> _Result:
    """Calls `function`. If it waits longer than that for a pool's lock, it raises `error`."""

def count(counter: int, amount: int, /) -> None: ...
def forget_home() -> None: ...
def allocate(nbytes: int, kind: int, pool: int = 0, /) -> Lease: ...
def try_allocate(pool: int, nbytes: int, kind: int, may_grow: bool, /) -> Lease | int:
    """A lease, or the status that says why not."""

def claim(handle: bytes, kind: int, /) -> Lease: ...
def retire(handle: bytes, /) -> None: ...
def new_queue(capacity: int | None, pool: int = 0, kind: int = ..., /) -> Lease: ...
def read_frame(fd: int, most_bytes: int, scope: Lease | None, /) -> bytes | int:
    """The body of a Connection's next frame. If that is longer, only the header is read, and its number returned."""

def sleep_unless_broken(write_end: int, nanoseconds: int, /) -> None:
    """Sleeps for less than a second. Raises BrokenPipeError as soon as the descriptor has no reader."""

def new_message(neighbour: Lease, parts: list[Any], /) -> Lease:
    """A message block in the pool of `neighbour`, with the joined parts as its bytes."""

def unread_bytes(owner: Lease, first_tensor_bytes: int = 0, other_tensor_bytes: int = 0, /) -> int:
    """The size of the messages that a queue or a scope has tickets for. Each other block that is kept adds a weight."""

def seal_scope(scope: Lease, /) -> None:
    """Makes `is_sealed` true. The scope's present tickets last for the grace time, even if nobody holds it."""

def unseal_scope(scope: Lease, /) -> None: ...
def is_sealed(scope: Lease, /) -> bool: ...
def move_to_outbox(scope: Lease, data: bytes, /) -> bytes:
    """`data`, with each handle whose ticket is the scope's replaced by one whose ticket is in this process's outbox."""

def start_serving() -> None:
    """Has our allocators for torch and NumPy take blocks on this thread, until the matching `stop_serving`."""

def stop_serving() -> None: ...
def allow_growth(more_bytes: int, refusal_counter: int, /) -> None:
    """Those allocators may grow the pool to what it uses now and `more_bytes`. They count each refusal."""

def lease_born_at(address: int, /) -> Lease | None: ...
def wrap_allocator(allocator: int, pointer_offset: int, table_bytes: int, /) -> int:
    """The address of our allocator for torch, which passes on to the given one."""

def bind_numpy(api: object, array_type: type, /) -> None: ...
def call_with_arrays(function: Callable[[Any], Any], argument: Any, found: list[Any], /) -> Any:
    """Calls with our allocator for NumPy. `found` gets the arrays that nothing but the result refers to."""

def lease_of(storage: torch.UntypedStorage, /) -> Lease | None: ...
def storage_over(lease: Lease, /) -> torch.UntypedStorage:
    """The one storage that this process has over the block."""

def forget_storage(storage: torch.UntypedStorage, /) -> None:
    """For a storage that has left its block. It ends our weak reference, which before torch 2.10 keeps attributes."""

def trim_heap() -> None:
    """Forgets the storages whose blocks this process has let go, and has malloc give its free pages back."""

def bind_fields(object_offset: int, shape_offset: int, keys: int, inference_keys: int, deleter: int, /) -> None: ...
def bind_resizing(flag_offset: int, allocator_offset: int, allocator: int, /) -> None: ...
def bind_gpu_allocator(allocator: int, /) -> None:
    """Makes the GPU storages over blocks resizable from now on. Call `bind_resizing` first."""

def swap_fields(offset: int, first: torch.UntypedStorage, second: torch.UntypedStorage, /) -> None: ...
def read_use_count(address: int, /) -> int: ...
def dlpack_table_over(from_capsule: Callable[[Any], torch.Tensor], tensor_base: type, /) -> object: ...
def make_resizable(storage: torch.UntypedStorage, /) -> None:
    """Lets torch resize a host storage into private memory. It does nothing before `bind_resizing`."""

def spare_old_buffers(old_buffers: list[Any] | None, /) -> None:
    """Until it is called with None, each storage that this thread moves leaves its former memory in that list."""

def move(storage: torch.UntypedStorage, old_buffers: list[torch.UntypedStorage] | None, pool: int, /) -> Lease:
    """The storage's former memory is appended to `old_buffers`, or else freed. `pool` is 0 for the home pool."""

def move_across(storage: torch.UntypedStorage, lease: Lease, old_buffers: list[Any], pool: int, /) -> Lease:
    """Moves a storage from the block of `lease` to another pool. Returns `lease` if anything else has that block."""

def donor_for(storage: torch.UntypedStorage, lease: Lease, /) -> torch.UntypedStorage:
    """A storage over the block, with which `storage` is to swap pointers after `introduce`."""

def introduce(storage: torch.UntypedStorage, lease: Lease, /) -> torch.UntypedStorage:
    """Makes `storage` the block's storage from the moment that it points there."""

def copy_of(storage: torch.UntypedStorage, pool: int = 0, /) -> Lease: ...
def describe(tensor: torch.Tensor, pool: int, /) -> tuple[Lease, bytes] | None:
    """Pools a plain tensor, and gives the bytes that must follow its handle. None for any other tensor."""

def empty_if_plain(size: tuple[object, ...], dtype: torch.dtype, /) -> torch.Tensor | None: ...
def stack_if_plain(samples: object, /) -> torch.Tensor | None:
    """``torch.stack`` into the pool. None unless the samples are plain, contiguous and alike."""

def rebuild(handle: bytes, /) -> torch.Tensor: ...
def slab_allocate(device: int, nbytes: int, last_resort: bool, /) -> Lease | int: ...
def slab_open(slab: Lease, device: int, nbytes: int, use: int, first_bytes: int, /) -> Lease | int: ...
def slab_window(slab: Lease, offset: int, nbytes: int, /) -> Lease | int: ...
def slab_of(pool: int, block: int, /) -> Lease: ...
def locate(lease: Lease, slab_address: int, ordinal: int, /) -> None:
    """Tells a lease on a device block where this process has mapped its slab."""

def defer_releases(bell: int, stream_getter: int, capture_query: int, dlpack_device_type: int, /) -> None:
    """From now on a dropped storage over a slab keeps its block until `take_dropped`; with no getter, for good."""

def take_dropped(into: list[tuple[Lease, Callable[[], torch.UntypedStorage | None] | None, int, int]], /) -> None:
    """Appends each one's lease, a weak reference to its storage (None if pinned), its GPU and the dropping stream."""
