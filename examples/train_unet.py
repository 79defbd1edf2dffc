"""Train a small U-Net to tell discs from frames, pixel by pixel, in noisy pictures that it draws itself.

python examples/train_unet.py --epochs 10 --output unet.safetensors
"""

import argparse

import numpy as np

import fuseline.numpy as xp
from fuseline import nn, optim

CLASSES = ("background", "disc", "frame")
BATCH_SIZE = 16


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.GroupNorm(4, outputs),
        nn.relu,
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.GroupNorm(4, outputs),
        nn.relu,
    )


class UNet(nn.Module):
    """It halves the picture twice, doubles it twice, and gives each pixel's scores on the last axis."""

    def __init__(self, width=16):
        self.down = [block(1, width), block(width, 2 * width)]
        self.pool, self.bottom = nn.MaxPool2d(2), block(2 * width, 4 * width)
        self.widen = [nn.ConvTranspose2d(2 * each, each, 2, stride=2) for each in (2 * width, width)]
        self.up = [block(2 * each, each) for each in (2 * width, width)]
        self.head = nn.Conv2d(width, len(CLASSES), 1)

    def forward(self, x):
        skipped = []
        for down in self.down:
            skipped.append(x := down(x))
            x = self.pool(x)
        x = self.bottom(x)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(xp.concatenate([skipped.pop(), widen(x)], axis=1))
        return self.head(x).transpose(0, 2, 3, 1)


def pictures(count, size, seed):
    """Each has a disc and a square frame of one brightness, so only their shapes tell them apart. With labels."""
    random = np.random.default_rng(seed)
    rows, columns = np.ogrid[:size, :size]
    labels = np.zeros((count, size, size), np.int32)
    for label, distance, thickness in ((2, np.maximum, 2), (1, np.hypot, size)):
        top, left = random.uniform(0.15 * size, 0.85 * size, (2, count, 1, 1))
        radius = random.uniform(0.15 * size, 0.3 * size, (count, 1, 1))
        depth = radius - distance(abs(rows - top), abs(columns - left))
        labels[(depth > 0) & (depth < thickness)] = label
    images = (labels > 0) + random.normal(0, 0.2, labels.shape)
    return images[:, None].astype(np.float32), labels


def loss(model, images, labels):
    return nn.cross_entropy(model(images), labels)


def train(epochs, size=32, count=256, progress=True):
    """The model, and each class's intersection over union in pictures that it is not trained on."""
    np.random.seed(0)
    model = UNet()
    schedule = optim.cosine_decay(5e-3, epochs * -(-count // BATCH_SIZE))
    scales_and_biases = [array for array in model.parameters().values() if array.ndim == 1]
    optimizer = optim.AdamW(model, schedule, groups=[{"params": scales_and_biases, "weight_decay": 0}])
    nn.fit(model, loss, optimizer, pictures(count, size, 0), epochs=epochs, batch_size=BATCH_SIZE, progress=progress)

    images, truth = pictures(64, size, 1)
    found = np.asarray(model.eval()(images).argmax(axis=-1))
    masks = {name: (found == label, truth == label) for label, name in enumerate(CLASSES)}
    return model, {name: float((ours & true).sum() / (ours | true).sum()) for name, (ours, true) in masks.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--size", type=int, default=32, help="pixels on a side")
    parser.add_argument("--output", help="save the weights here")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if args.size < 8 or args.size % 4:
        parser.error("--size must be a multiple of 4, and at least 8")
    model, overlaps = train(args.epochs, args.size)
    for name, overlap in overlaps.items():
        print(f"held-out intersection over union, {name}: {overlap:.1%}")
    if args.output:
        nn.save(args.output, model)


if __name__ == "__main__":
    main()
