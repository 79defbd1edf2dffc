"""Price European, Asian and knock-out calls at many strikes by Monte Carlo. Plain NumPy.

fuseline run examples/monte_carlo.py --paths 1000000
"""

import argparse
import math

import numpy as np

SPOT, RATE, VOLATILITY, YEARS, BARRIER = 100.0, 0.03, 0.25, 1.0, 150.0


def simulate(paths, steps, seed):
    """Each path's last price, mean price and highest price. The paths come in mirrored pairs."""
    random, dt = np.random.default_rng(seed), YEARS / steps
    price, total = np.full((2, paths // 2), SPOT), np.zeros((2, paths // 2))
    highest, mirror = price.copy(), np.array([[1.0], [-1.0]])
    for _ in range(steps):
        shock = mirror * random.standard_normal(paths // 2)
        price *= np.exp((RATE - VOLATILITY**2 / 2) * dt + VOLATILITY * math.sqrt(dt) * shock)
        total += price
        highest = np.maximum(highest, price)
    return price, total / steps, highest


def call_prices(underlying, strikes, alive=True):
    """The price at each strike, and its standard error."""
    payoff = np.maximum(underlying - strikes[:, None, None], 0) * alive * math.exp(-RATE * YEARS)
    pairs = payoff.mean(axis=1)
    return pairs.mean(axis=1), pairs.std(axis=1) / math.sqrt(pairs.shape[1])


def black_scholes(strike):
    spread = VOLATILITY * math.sqrt(YEARS)
    d = (math.log(SPOT / strike) + RATE * YEARS) / spread + spread / 2
    above, exercised = (math.erfc(-x / math.sqrt(2)) / 2 for x in (d, d - spread))
    return SPOT * above - strike * math.exp(-RATE * YEARS) * exercised


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--paths", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=52)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.paths < 4 or args.steps < 1:
        parser.error("there must be at least 4 paths and 1 step")

    last, mean, highest = simulate(args.paths, args.steps, args.seed)
    strikes = np.linspace(70, 130, 61)
    columns = [call_prices(last, strikes), call_prices(mean, strikes), call_prices(last, strikes, highest < BARRIER)]
    print(f"{'strike':>6}{'formula':>10}{'European':>18}{'Asian':>18}{'knock-out':>18}")
    for row in range(0, len(strikes), 10):
        cells = "".join(f"{prices[row]:10.3f} ±{errors[row]:6.3f}" for prices, errors in columns)
        print(f"{strikes[row]:6.0f}{black_scholes(strikes[row]):10.3f}{cells}")


if __name__ == "__main__":
    main()
