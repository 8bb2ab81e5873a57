"""Every row and contestant of the comparison."""

from dataclasses import replace

from zerolink_mp._cli.bench.rows import (
    DATALOADER,
    FRAGMENTATION,
    KIB,
    LONG_QUEUE,
    MIB,
    OURS,
    SHORT_QUEUE,
    STREAMS,
    TORCH,
    Contestant,
    Figure,
    Row,
)

FASTER_FIFO = Contestant("faster-fifo", "peers.fifo:FasterFifo")
ICEORYX2 = Contestant("iceoryx2", "peers.iceoryx:Iceoryx2")
PYZMQ = Contestant("pyzmq", "peers.zeromq:ZeroMQ")
RAY = Contestant("ray", "peers.ray_actor:Ray", own_workloads="peers.ray_actor", single_round=True)
LIMIT = Contestant("limit", "workloads.transports:Transport", own_workloads="peers.limit")
STANDARD = Contestant("multiprocessing", "workloads.transports:Transport")
PEBBLE = Contestant("pebble", "peers.executors:Pebble")
LOKY = Contestant("loky", "peers.executors:Loky")

CONTESTANTS = (OURS, TORCH, STANDARD, FASTER_FIFO, ICEORYX2, PYZMQ, RAY, PEBBLE, LOKY, LIMIT)
# Each of these has the name of the distribution that it needs.
PEERS = (FASTER_FIFO, ICEORYX2, PYZMQ, RAY, PEBBLE, LOKY)

_ONLY_OURS = (OURS.name,)
_QUEUES = (OURS.name, TORCH.name, FASTER_FIFO.name)
_TRANSPORTS = (*_QUEUES, ICEORYX2.name, RAY.name)
_STANDARD = (OURS.name, STANDARD.name)
_EXECUTORS = (*_STANDARD, PEBBLE.name, LOKY.name)
_SMALL_TENSORS = {"size_bytes": 4 * KIB, "depth": LONG_QUEUE}


def _scaling_figures(tenth: str, full: str) -> tuple[Figure, ...]:
    return tuple(
        Figure(f"{operation}, with {population}", f"{key}_{stage}")
        for key, operation in (("allocate", "Allocate and free"), ("send", "Queue, 4 KiB"))
        for stage, population in (("tenth", tenth), ("full", full))
    )


def _process_start(name: str, population: str, pooled: int) -> Row:
    figures = Figure(f"Process start, {population}", "running"), Figure(f"Start and join, {population}", "joined")
    parameters = {"tensors": 100_000, "size_bytes": 64, "pooled": pooled}
    return Row(name, "extra_workloads.overheads:process_start", figures, parameters)


def _large_values(name: str, channel: str) -> Row:
    labels = {"array_1": "1 MiB arrays", "array_16": "16 MiB arrays", "bytes_1": "1 MiB bytes", "image": "1 MiB images"}
    figures = tuple(Figure(f"{channel}, {label}", key) for key, label in labels.items())
    return Row(name, "extra_workloads.channels:large_values", figures, {"channel": channel}, _STANDARD)


def _born_stream(name: str, size_mib: int) -> Row:
    figures = (Figure(f"Queue, {size_mib} MiB tensors, ours made under use_pool"),)
    parameters = {"size_bytes": size_mib * MIB, "depth": SHORT_QUEUE}
    return Row(name, "extra_workloads.use_pool:stream", figures, parameters, (OURS.name, ICEORYX2.name, LIMIT.name))


def _collation(collate: str, label: str) -> Row:
    figures = (Figure(f"mp.DataLoader, 37 MiB batches, {label}"),)
    return Row(f"loader-{collate}", "extra_workloads.collation:second_epoch", figures, {"collate": collate})


def _broadcast(name: str, size_mib: int) -> Row:
    label = f"Topic, {size_mib} MiB tensors to 4 readers"
    figures = Figure(f"{label}, one at a time", "in_turn"), Figure(f"{label}, flat out", "flat_out")
    parameters = {"size_bytes": size_mib * MIB, "depth": SHORT_QUEUE, "readers": 4}
    return Row(name, "extra_workloads.serving:broadcast", figures, parameters, (OURS.name, ICEORYX2.name, PYZMQ.name))


def _loop_round_trip(name: str, label: str, size_bytes: int) -> Row:
    figures = (Figure(f"Round trip from an event loop, {label}"),)
    parameters = {"size_bytes": size_bytes, "depth": SHORT_QUEUE}
    return Row(name, "extra_workloads.serving:loop_round_trip", figures, parameters, (OURS.name, PYZMQ.name))


ROWS = (
    *(replace(row, contestants=(*_TRANSPORTS, LIMIT.name)) for row in STREAMS),
    Row(
        "round-trip", "extra_workloads.latency:round_trip", (Figure("Round trip, 4 KiB"),), _SMALL_TENSORS, _TRANSPORTS
    ),
    _broadcast("topic-1m", 1),
    _broadcast("topic-16m", 16),
    _loop_round_trip("loop-4k", "4 KiB", 4 * KIB),
    _loop_round_trip("loop-1m", "1 MiB", MIB),
    Row(
        "loop-stall",
        "extra_workloads.serving:loop_stall",
        tuple(
            Figure(f"Longest stall of the loop in {call}_async, 128 MiB {kind}", f"{call}_{kind}")
            for call, kind in (("put", "tensor"), ("put", "array"), ("get", "array"))
        ),
        {"size_bytes": 128 * MIB},
        _ONLY_OURS,
    ),
    _born_stream("use-pool-1m", 1),
    _born_stream("use-pool-16m", 16),
    DATALOADER,
    _collation("default", "default collate"),
    _collation("torch", "torch.stack in a collate_fn"),
    _collation("numpy", "np.stack in a collate_fn"),
    Row("cached", "extra_workloads.cached:second_epoch", (Figure("DataLoader, second epoch over JPEGs, ours cached"),)),
    Row(
        "born-shared",
        "extra_workloads.messages:born_shared",
        (Figure("Born in shared memory, 4 KiB", "small"), Figure("Born in shared memory, 1 GiB", "large")),
        {"small_bytes": 4 * KIB, "large_bytes": 1024 * MIB, "depth": LONG_QUEUE},
    ),
    Row(
        "dict",
        "extra_workloads.messages:tensor_dicts",
        (Figure("Dict of 50 tensors of 256 bytes"),),
        {"entries": 50, "size_bytes": 256, "depth": SHORT_QUEUE},
        _QUEUES,
    ),
    Row(
        "objects",
        "extra_workloads.messages:small_objects",
        (Figure("Small Python objects"),),
        {"depth": LONG_QUEUE},
        _QUEUES,
    ),
    Row(
        "crowd",
        "extra_workloads.crowd:crowd",
        (
            Figure("1 producer, 1 consumer, per message", "alone"),
            Figure("8 producers, 8 consumers, per message", "crowded"),
            Figure("1 producer, 1 consumer, p99 latency", "alone_p99"),
            Figure("8 producers, 8 consumers, p99 latency", "crowded_p99"),
        ),
        {**_SMALL_TENSORS, "pairs": 8},
        _QUEUES,
    ),
    Row("first-send", "extra_workloads.latency:first_send", (Figure("First send, 64 MiB"),), {"size_bytes": 64 * MIB}),
    _process_start("process-start", "100,000 live tensors, ours pooled", pooled=100_000),
    _process_start("process-start-private", "100,000 private tensors", pooled=1),
    Row(
        "allocate",
        "extra_workloads.overheads:allocation",
        (Figure("Allocate and free a shared 4 KiB tensor"),),
        {"size_bytes": 4 * KIB},
    ),
    Row(
        "attach",
        "extra_workloads.names:attach",
        (
            Figure("Attach another program's 4 KiB tensor", "alone"),
            Figure("The same, beside 10,000 names and descriptors", "crowded"),
        ),
        {"size_bytes": 4 * KIB, "others": 10_000},
        _ONLY_OURS,
    ),
    Row("import", "extra_workloads.overheads:import_time", (Figure("Import, after torch's"),), contestants=_ONLY_OURS),
    Row(
        "idle",
        "extra_workloads.latency:idle",
        (Figure("Share of a core used while idle", "cores", "cores"),),
        {"size_bytes": 4 * KIB},
        _TRANSPORTS,
        single_round=True,
    ),
    Row(
        "live-tensors",
        "extra_workloads.scaling:live_tensors",
        _scaling_figures("100,000 live tensors", "1,000,000 live tensors"),
        {**_SMALL_TENSORS, "tensors": 1_000_000},
        _ONLY_OURS,
        single_round=True,
    ),
    Row(
        "members",
        "extra_workloads.scaling:members",
        _scaling_figures("26 members", "256 members"),
        {**_SMALL_TENSORS, "processes": 256},
        _ONLY_OURS,
        single_round=True,
    ),
    FRAGMENTATION,
    _large_values("pipe", "Pipe"),
    _large_values("simple-queue", "SimpleQueue"),
    _large_values("imap", "Pool.imap"),
    Row("pipe-small", "extra_workloads.channels:small_items", (Figure("Pipe, small objects"),), contestants=_STANDARD),
    Row("lock", "extra_workloads.channels:free_lock", (Figure("Take and release a free Lock"),), contestants=_STANDARD),
    Row("imap-tiny", "extra_workloads.tasks:tiny_imap", (Figure("Pool.imap, tiny tasks"),), contestants=_STANDARD),
    Row(
        "executor",
        "extra_workloads.tasks:tiny_futures",
        (Figure("Executor, tiny tasks flat out", "flat_out"), Figure("Executor, one task at a time", "in_turn")),
        contestants=_EXECUTORS,
    ),
)
