"""Send a wave through two slits and write a picture of it. Plain NumPy and the standard library.

fuseline run examples/double_slit.py --size 1200 --output double_slit.png
"""

import argparse
import math
import struct
import zlib

import numpy as np

COURANT = 0.6  # cells that the wave travels in a step; above 1/sqrt(2) the scheme is unstable


def simulate(size, steps):
    """Leapfrog steps of the wave equation. Returns the last field and the wall."""
    y, x = np.meshgrid(np.linspace(-1, 1, size), np.linspace(-1, 1, size), indexing="ij", sparse=True)
    wall = (np.abs(x + 0.45) < 0.012) & (np.abs(np.abs(y) - 0.16) > 0.03)
    edge = np.clip((np.maximum(np.abs(x), np.abs(y)) - 0.85) / 0.15, 0, 1)
    keep = np.where(wall, 0, 1 - np.minimum(edge * edge * 120 / size, 0.5)).astype(np.float32)[1:-1, 1:-1]
    frequency = 2 * math.pi * COURANT * 28 / size

    before, now = np.zeros((size, size), np.float32), np.zeros((size, size), np.float32)
    for step in range(steps):
        middle = now[1:-1, 1:-1]
        curvature = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * middle
        before[1:-1, 1:-1] = middle * (keep > 0) + keep * (middle - before[1:-1, 1:-1] + COURANT**2 * curvature)
        before[:, size // 10] = math.sin(frequency * step)
        before, now = now, before
    return now, wall


def colour(field, wall):
    """Red crests, blue troughs and a black wall."""
    level = np.tanh(2.5 * field)
    crest, trough = np.maximum(level, 0), np.maximum(-level, 0)
    picture = np.stack([1 - 0.9 * trough, 1 - 0.75 * crest - 0.6 * trough, 1 - 0.85 * crest - 0.2 * trough], axis=-1)
    return (np.where(wall[..., None], 0, picture) * 255).astype(np.uint8)


def write_png(path, picture):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = picture.shape
    rows = np.pad(picture.reshape(height, -1), ((0, 0), (1, 0)))  # each row starts with its filter, 0
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows.tobytes(), 3)) + chunk(b"IEND", b"")
    with open(path, "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n" + chunks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1000, help="cells along each side")
    parser.add_argument("--output", default="double_slit.png")
    args = parser.parse_args()
    if args.size < 100:
        parser.error("--size must be at least 100, to resolve the wave")

    steps = int(1.05 * args.size / COURANT)
    field, wall = simulate(args.size, steps)
    write_png(args.output, colour(field, wall))
    print(f"{steps} steps on {args.size} x {args.size} cells; highest crest {field.max():.4f}; wrote {args.output}")


if __name__ == "__main__":
    main()
