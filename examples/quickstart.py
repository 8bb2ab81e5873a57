"""Send tensors between two processes, with torch.multiprocessing and then with zerolink_mp."""

import time

import torch

COUNT = 500
SHAPE = (512, 512)  # 1 MiB of float32


def produce(queue, done):
    torch.set_num_threads(1)
    for number in range(COUNT):
        queue.put(torch.full(SHAPE, float(number)))
    done.wait()  # Under torch, a sender must outlive its messages.


def transfer(mp):
    """Return the seconds per tensor and the last tensor. The code is the same for both modules."""
    queue, done = mp.Queue(maxsize=8), mp.Event()
    producer = mp.Process(target=produce, args=(queue, done), daemon=True)
    producer.start()
    queue.get()  # The clock starts once the producer is up.
    start = time.perf_counter()
    for number in range(1, COUNT):
        tensor = queue.get()
        assert tensor[:, 0].eq(number).all()  # Reads from every page.
    seconds = (time.perf_counter() - start) / (COUNT - 1)
    done.set()
    producer.join()
    return seconds, tensor


def main():
    torch.set_num_threads(1)

    # Torch goes first, because importing zerolink_mp speeds up torch's own queues too.
    before, _ = transfer(torch.multiprocessing)
    print(f"torch.multiprocessing {before * 1e6:7.0f} µs per 1 MiB tensor")

    import zerolink_mp as mp

    after, tensor = transfer(mp)
    if not mp.is_pooled(tensor) or mp.stats().fallbacks:
        raise SystemExit("The pool was not used: it needs Linux and the compiled extension, and no ZEROLINK_DISABLE.")
    print(f"zerolink_mp           {after * 1e6:7.0f} µs per 1 MiB tensor")
    print(f"Speed-up: {before / after:.1f}x, on the C path (pooled tensors, no fallback)")


if __name__ == "__main__":
    main()
