"""Run a model on a group of Ray workers, beside torch.multiprocessing's Pool. Needs `pip install ray`."""

import time

import torch

WORKERS = 2
BATCHES = 24
SHAPE = (16, 3, 224, 224)  # 9.2 MiB of float32
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 32, 16, stride=16), torch.nn.ReLU()).eval()


def embed(model, batch):
    with torch.no_grad():
        return model.to(DEVICE)(batch.to(DEVICE)).cpu()


def timed(run):
    """The seconds for each batch in the faster of two passes, and the outputs. Making batches is not on the clock."""
    times = []
    for _ in range(2):
        batches = [torch.full(SHAPE, number / BATCHES) for number in range(BATCHES)]
        start = time.perf_counter()
        outputs = run(batches)
        times.append((time.perf_counter() - start) / BATCHES)
    return min(times), outputs


def set_up_pool_worker(model):
    global pool_model
    torch.set_num_threads(1)
    pool_model = model


def embed_in_pool_worker(batch):
    return embed(pool_model, batch)


def main():
    torch.set_num_threads(1)

    # Torch goes first, because importing zerolink_mp speeds up torch's own Pool too.
    with torch.multiprocessing.get_context("spawn").Pool(WORKERS, set_up_pool_worker, (make_model(),)) as pool:
        before, expected = timed(lambda batches: pool.map(embed_in_pool_worker, batches, chunksize=1))
    print(f"torch.multiprocessing.Pool {before * 1e3:6.1f} ms per batch on {DEVICE}, on one machine only")

    from zerolink_mp.ray import WorkerGroup

    with WorkerGroup(WORKERS, devices=DEVICE) as group:
        model = group.broadcast(make_model())
        after, outputs = timed(lambda batches: group.map(lambda batch: embed(model.value, batch), batches))
        print(f"zerolink_mp WorkerGroup    {after * 1e3:6.1f} ms per batch on {DEVICE}")
        for node, workers in group.stats().items():
            for number, stats in workers.items():
                print(
                    f"  worker {number} on {node[:8]}: peak {stats.peak_bytes >> 20} MiB, {stats.fallbacks} fallbacks"
                )

    torch.testing.assert_close(outputs, expected)
    print(f"Speed-up: {before / after:.1f}x, with the same outputs")


if __name__ == "__main__":
    main()
