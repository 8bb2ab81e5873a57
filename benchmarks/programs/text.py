"""Embed the lines of a file with a Hugging Face model. DataLoader workers tokenize them and pad the batches."""

import argparse
import time
import zlib
from pathlib import Path

import torch
from report import report
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding

BATCH, WORKERS = 32, 2


class Lines(Dataset):
    def __init__(self, path, tokenizer):
        self.lines, self.tokenizer = path.read_text().splitlines(), tokenizer

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        return self.tokenizer(self.lines[index], truncation=True)


@torch.inference_mode()
def main(path, model_name):
    tokenizer, model = AutoTokenizer.from_pretrained(model_name), AutoModel.from_pretrained(model_name)
    collator = DataCollatorWithPadding(tokenizer)
    loader = DataLoader(Lines(path, tokenizer), BATCH, num_workers=WORKERS, collate_fn=collator)

    start, embeddings = time.perf_counter(), []
    for batch in loader:
        mask = batch["attention_mask"].unsqueeze(2)
        embeddings.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
    seconds = time.perf_counter() - start
    report([zlib.crc32(torch.cat(embeddings).numpy())], work=seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    arguments = parser.parse_args()
    main(arguments.path, arguments.model)
