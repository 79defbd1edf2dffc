"""Reduce a picture of yours to a few colours with k-means. Plain NumPy, with Pillow for the files.

fuseline run examples/reduce_colours.py photo.jpg --colours 8 --output reduced.png
"""

import argparse

import numpy as np
from PIL import Image, ImageOps


def squared_distances(pixels, centres):
    return ((pixels[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1)


def first_centres(pixels, count):
    """k-means++ on a sample: each new centre is drawn far from those so far."""
    random = np.random.default_rng(0)
    drawn = pixels[random.integers(0, len(pixels), 1000)]
    centres = drawn[:1]
    while len(centres) < count:
        gaps = squared_distances(drawn, centres).min(axis=1)
        if not gaps.any():
            break
        winner = np.argmax(gaps / random.exponential(size=len(drawn)))  # wins in proportion to its gap
        centres = np.concatenate([centres, drawn[winner][None]])
    return centres


def k_means(pixels, count, rounds):
    """Returns the centres and each pixel's label."""
    centres = first_centres(pixels, count)
    for _ in range(rounds):
        labels = squared_distances(pixels, centres).argmin(axis=1)
        members = labels == np.arange(len(centres))[:, None]
        sizes = members.sum(axis=1, keepdims=True)
        totals = np.stack([(members * channel).sum(axis=1, dtype=np.float64) for channel in pixels.T], axis=1)
        centres = np.where(sizes > 0, totals / np.maximum(sizes, 1), centres).astype(np.float32)
    return centres, squared_distances(pixels, centres).argmin(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture")
    parser.add_argument("--colours", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--output", default="reduced.png")
    args = parser.parse_args()
    if args.colours < 1:
        parser.error("--colours must be at least 1")
    try:
        with Image.open(args.picture) as opened:
            upright = ImageOps.exif_transpose(opened)
    except OSError as error:
        parser.error(f"cannot read {args.picture} as a picture: {error}")
    if upright.mode.startswith("I;16"):  # Pillow would clip these to 8 bits, not scale them.
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))

    picture = np.asarray(upright.convert("RGB"))
    pixels = picture.reshape(-1, 3).astype(np.float32)
    centres, labels = k_means(pixels, args.colours, args.rounds)
    reduced = np.rint(centres).astype(np.uint8)[labels]
    result = Image.fromarray(reduced.reshape(picture.shape))
    if upright.has_transparency_data:
        result.putalpha(upright.convert("RGBA").getchannel("A"))
    result.save(args.output)
    error = np.sqrt(np.mean((reduced - pixels) ** 2))
    print(f"{len(pixels)} pixels in {len(centres)} colours; error {error:.1f} of 255; wrote {args.output}")


if __name__ == "__main__":
    main()
