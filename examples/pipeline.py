"""distilgpt2 split over three processes, which pass hidden states along. Needs `pip install transformers`."""

import argparse
import time

import torch
from transformers import GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"
STAGES = 3
TOKENS = 64
PATIENCE_SECONDS = 300


class Stage(torch.nn.Module):
    """A run of the model's blocks. The first stage also embeds the tokens, and the last also makes the logits."""

    def __init__(self, model, number):
        super().__init__()
        body, depth = model.transformer, len(model.transformer.h)
        self.blocks = body.h[depth * number // STAGES : depth * (number + 1) // STAGES]
        self.embeddings = torch.nn.ModuleList([body.wte, body.wpe]) if number == 0 else None
        self.head = torch.nn.Sequential(body.ln_f, model.lm_head) if number == STAGES - 1 else torch.nn.Identity()

    def forward(self, hidden):
        if self.embeddings:
            words, positions = self.embeddings
            hidden = words(hidden) + positions(torch.arange(hidden.shape[1], device=hidden.device))
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def run_stage(stage, device, inbox, outbox, done):
    torch.set_num_threads(1)
    stage.to(device)
    with torch.no_grad():
        while (hidden := inbox.get()) is not None:
            outbox.put(stage(hidden.to(device)))
    outbox.put(None)
    done.wait()  # Under torch, a sender must outlive its messages.


def run_pipeline(mp, model, batches, expected, device):
    """Returns the seconds per batch and the largest error of a logit. The code is the same for both modules."""
    context = mp.get_context("fork" if device == "cpu" else "spawn")
    queues, done = [context.Queue() for _ in range(STAGES + 1)], context.Event()
    stages = [
        context.Process(target=run_stage, args=(Stage(model, n), device, *queues[n : n + 2], done), daemon=True)
        for n in range(STAGES)
    ]
    for stage in stages:
        stage.start()

    def errors():
        for batch in batches:
            queues[0].put(batch.clone())
        return [(queues[-1].get(timeout=PATIENCE_SECONDS) - logits).abs_().max().item() for logits in expected]

    warming_up = errors()
    start = time.perf_counter()
    error = torch.tensor(warming_up + errors()).max().item()
    seconds = (time.perf_counter() - start) / len(batches)
    queues[0].put(None)
    done.set()
    for stage in stages:
        stage.join()
    return seconds, error


def main(device, count):
    torch.set_num_threads(1)
    # This attention is causal without being given a mask.
    model = GPT2LMHeadModel.from_pretrained(MODEL, attn_implementation="sdpa").eval()
    batches = torch.randint(model.config.vocab_size, (count, 1, TOKENS), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        model.to(device)
        expected = [model(batch.to(device), use_cache=False).logits for batch in batches]
        model.cpu()

    # Torch goes first, because importing zerolink_mp speeds up torch's own queues too.
    before, error = run_pipeline(torch.multiprocessing, model, batches, expected, device)
    print(
        f"torch.multiprocessing {before * 1e3:7.1f} ms per batch, logits differ from the unsplit model's by {error:g}"
    )

    import zerolink_mp as mp

    after, error = run_pipeline(mp, model, batches, expected, device)
    print(f"zerolink_mp           {after * 1e3:7.1f} ms per batch, logits differ from the unsplit model's by {error:g}")
    print(f"Speed-up: {before / after:.2f}x. Only the hand-overs differ; the model's own work is the same.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batches", type=int, default=16)
    options = parser.parse_args()
    if options.batches < 1:
        parser.error("--batches must be at least 1")
    main(options.device, options.batches)
