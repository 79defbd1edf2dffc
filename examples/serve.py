"""Serve a digit classifier to many clients at once. Each sends one picture, and the service batches them.

python examples/serve.py --clients 200
"""

import argparse
import asyncio

import numpy
from sklearn.datasets import load_digits

from fuseline import nn, optim
from fuseline.jobs import Hints, Service


def loss(model, pictures, labels):
    return nn.cross_entropy(model(pictures), labels)


def trained(pictures, labels):
    model = nn.Sequential(nn.Linear(64, 128), nn.relu, nn.Linear(128, 10))
    optimizer = optim.AdamW(model, 0.01)
    nn.fit(model, loss, optimizer, (pictures, labels), epochs=8, progress=False)
    return model.eval()


async def client(service, pictures, hints):
    """It waits for each answer before it asks again."""
    return [await service.submit("digit", picture, hints=hints) for picture in pictures]


async def crowd(service, pictures, clients):
    """The first client is in a hurry."""
    hints = [Hints(high_priority=not number) for number in range(clients)]
    answers = await asyncio.gather(*map(client, [service] * clients, numpy.array_split(pictures, clients), hints))
    return numpy.concatenate(answers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=100)
    clients = parser.parse_args().clients
    if clients < 1:
        parser.error("there must be at least one client")
    pictures, labels = load_digits(return_X_y=True)
    pictures = (pictures / 16).astype("f4")
    model = trained(pictures[::2], labels[::2])
    with Service() as service:
        service.register("digit", lambda batch: model(batch).argmax(1), batched=True)
        answers = asyncio.run(crowd(service, pictures[1::2], clients))
        stats = service.stats()
    print(f"{len(answers)} answers in {stats.batches} batches, {(answers == labels[1::2]).mean():.1%} of them right")
    print(f"Median latency {stats.latency[0.5] * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
