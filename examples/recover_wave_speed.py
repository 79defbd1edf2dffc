"""Find the speed of sound inside a body from the waves that pass through it, by differentiating the simulation.

python examples/recover_wave_speed.py --size 64 --updates 60
"""

import argparse

import fuseline as fl
import fuseline.numpy as np
from fuseline import optim

BACKGROUND = 0.5  # cells that the wave travels in a step; above 1/sqrt(2) the scheme is unstable


def simulate(speed, pulse):
    """One wave from the middle of each side. Gives what receivers along the four sides hear at each step."""
    size = len(speed)
    sources = np.zeros((4, size - 2, size - 2), np.float32)
    sources[range(4), [1, -2, size // 2, size // 2], [size // 2, size // 2, 1, -2]] = 1
    before, now = np.zeros((4, size, size), np.float32), np.zeros((4, size, size), np.float32)
    heard, squared = np.zeros((len(pulse), 4, 4, size), np.float32), speed[1:-1, 1:-1] ** 2
    for step in range(len(pulse)):
        middle = now[:, 1:-1, 1:-1]
        curvature = now[:, 2:, 1:-1] + now[:, :-2, 1:-1] + now[:, 1:-1, 2:] + now[:, 1:-1, :-2] - 4 * middle
        before[:, 1:-1, 1:-1] = 2 * middle - before[:, 1:-1, 1:-1] + squared * curvature + pulse[step] * sources
        before, now = now, before
        heard[step] = np.stack([now[:, 3], now[:, -4], now[:, :, 3], now[:, :, -4]], axis=1)
    return heard


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="cells along a side")
    parser.add_argument("--updates", type=int, default=60)
    args = parser.parse_args()

    x = np.linspace(-1, 1, args.size, dtype=np.float32)
    truth = BACKGROUND + 0.08 * np.exp(-((x - 0.2) ** 2 + (x[:, None] + 0.1) ** 2) / 0.08)
    phase = (np.arange(4 * args.size, dtype=np.float32) - 20) / 6
    pulse = (1 - 2 * phase**2) * np.exp(-(phase**2))
    measured = simulate(truth, pulse)

    def misfit(speed):
        roughness = (np.diff(speed, axis=0) ** 2).mean() + (np.diff(speed, axis=1) ** 2).mean()
        return ((simulate(speed, pulse) - measured) ** 2).mean() / (measured**2).mean() + 100 * roughness

    speed = np.full_like(truth, BACKGROUND)
    optimizer = optim.Adam(speed, optim.cosine_decay(0.004, args.updates))
    for update in range(args.updates + 1):
        loss, gradient = fl.value_and_grad(misfit)(speed)
        if update % 10 == 0:
            error = np.linalg.norm(speed - truth) / np.linalg.norm(BACKGROUND - truth)
            print(f"update {update:3}: misfit {loss:.2e}, error in the speed {error:.0%}")
        optimizer.step(gradient)


if __name__ == "__main__":
    main()
