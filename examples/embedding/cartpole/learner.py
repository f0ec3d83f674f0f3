"""A policy network, and hill climbing on its weights."""

import itertools

import numpy as np

import mgrt
from cartpole.simulator import LONGEST_EPISODE, Mailbox, Simulator

LAYERS = list(itertools.pairwise((4, 32, 32, 1)))
WEIGHT_COUNT = sum(rows * columns for rows, columns in LAYERS)


def matrices(weights):
    """The layers, as views of one vector."""
    for rows, columns in LAYERS:
        yield weights[: rows * columns].reshape((rows, columns))
        weights = weights[rows * columns :]


@mgrt.compile
def policy(weights, state):
    first, second, last = matrices(weights)
    return mgrt.tanh(mgrt.tanh(state @ first) @ second) @ last


def random_starts(rng, count):
    return rng.uniform(-0.05, 0.05, (count, 4)).astype(np.float32)


def learn(threads=1, rounds=400):
    """The best weights found, their mean episode length, and the number of calls of the policy."""
    rng = np.random.default_rng(0)
    best, record, calls = np.zeros(WEIGHT_COUNT, np.float32), 0.0, 0
    mailbox = Mailbox(best)
    simulator = Simulator(policy, mailbox, threads)
    for _ in range(rounds):
        candidate = 0.9 * best + 0.1 * rng.standard_normal(WEIGHT_COUNT, np.float32)
        mailbox.publish(candidate)
        lengths = simulator.run(random_starts(rng, 64))
        calls += int(np.minimum(lengths + 1, LONGEST_EPISODE).sum())
        if lengths.mean() >= record:
            best, record = candidate, float(lengths.mean())
    return best, record, calls
