"""Train a small convolutional network on a folder of JPEG files, with a subfolder for each class."""

import argparse
import time
from pathlib import Path

import numpy
import torch
from PIL import Image
from report import report
from torch import nn
from torch.utils.data import DataLoader, Dataset

RESIZED, CROPPED, BATCH, WORKERS = 256, 224, 32, 2
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Photos(Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*/*.jpg"))
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        with Image.open(path) as photo:
            resized = photo.convert("RGB").resize((RESIZED, RESIZED), Image.Resampling.BILINEAR)
        return torch.from_numpy(numpy.array(resized)), self.classes.index(path.parent.name)


class Augmented(Dataset):
    """A random crop and flip, and then normalised floats, as torchvision's usual transforms give."""

    def __init__(self, photos):
        self.photos = photos

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        pixels, label = self.photos[index]
        top, left = torch.randint(RESIZED - CROPPED + 1, (2,)).tolist()
        image = pixels[top : top + CROPPED, left : left + CROPPED].permute(2, 0, 1).contiguous()
        if torch.rand(()) < 0.5:
            image = image.flip(2)
        return image.float().div_(255).sub_(MEAN).div_(DEVIATION), label


def main(folder, epochs, cache):
    torch.manual_seed(0)
    photos = Photos(folder)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 4, stride=4), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(photos.classes))),
    )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if cache:
        import zerolink_mp

        photos = zerolink_mp.CachedDataset(photos)
    loader = DataLoader(Augmented(photos), BATCH, shuffle=True, num_workers=WORKERS)

    losses, seconds = [], []
    for _ in range(epochs):
        start = time.perf_counter()
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    report(losses, work=sum(seconds), first_epoch=seconds[0], later_epoch=sum(seconds[1:]) / (epochs - 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--cache", action="store_true", help="keep the decoded photos in a CachedDataset")
    arguments = parser.parse_args()
    if arguments.epochs < 2:
        parser.error("--epochs must be at least 2, to compare the first with the later ones")
    main(arguments.folder, arguments.epochs, arguments.cache)
