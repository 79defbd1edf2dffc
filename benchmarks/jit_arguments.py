"""Time a jitted training step whose inputs change as they do in real loops, beside the same step on fixed arrays."""

import logging
import time
import warnings

import numpy

import fuseline as fl
import fuseline.numpy as np
from fuseline import nn, optim

BATCH, ROWS, STEPS, ROUNDS = 64, 16_384, 300, 7


class Trainer:
    def __init__(self, features, width):
        numpy.random.seed(0)
        self.model = nn.Sequential(nn.Linear(features, width), nn.relu, nn.Linear(width, 10))
        self.optimizer, self.log = optim.Adam(self.model), logging.getLogger("train")
        self.x = np.array(numpy.random.randn(ROWS, features), np.float32)
        self.y = np.array(numpy.random.randint(0, 10, ROWS))
        self.step = self.updates = 0

    def update(self, x, y):
        self.updates += 1
        loss, gradients = fl.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(self.model)
        self.optimizer.step(gradients)
        return loss

    def update_at(self, i):
        return self.update(self.x[i : i + BATCH], self.y[i : i + BATCH])


def ways(jit):
    """Each gives, for a trainer, the function of a batch's first row."""

    def fixed(trainer):
        update, x, y = jit(trainer.update), trainer.x[:BATCH].copy(), trainer.y[:BATCH].copy()
        return lambda i: update(x, y)

    def passed(trainer):
        update = jit(trainer.update)
        return lambda i: update(trainer.x[i : i + BATCH], trainer.y[i : i + BATCH])

    return {"fixed arrays": fixed, "slices passed in": passed, "slices taken inside": lambda t: jit(t.update_at)}


def run(trainer, step, count):
    start = time.perf_counter()
    for _ in range(count):
        loss = step(trainer.step * BATCH % ROWS)
        trainer.step += 1
    return float(loss), (time.perf_counter() - start) / count


def main():
    warnings.simplefilter("error", fl.JitWarning)
    for sizes in ((32, 64), (784, 512)):
        loops, best = {}, {}
        for (name, way), plain in zip(ways(fl.jit).items(), ways(lambda function: function).values(), strict=True):
            trainer, reference = Trainer(*sizes), Trainer(*sizes)
            loops[name] = trainer, way(trainer)
            numpy.testing.assert_allclose(run(*loops[name], 20)[0], run(reference, plain(reference), 20)[0], 1e-2)
            assert trainer.updates == 20
        loops["no jit"] = reference, plain(reference)
        for _ in range(ROUNDS):
            for name, loop in loops.items():
                best[name] = min(best.get(name, 1e9), run(*loop, STEPS)[1])
        for name, seconds in best.items():
            print(f"{sizes!s:12}{name:22}{seconds * 1e6:8.0f} µs {seconds / best['fixed arrays']:6.2f}x the time")


if __name__ == "__main__":
    main()
