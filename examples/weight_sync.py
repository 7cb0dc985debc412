"""Weight sync: after every step, a trainer updates a live transformer in another process.

One `Transfer` on each side moves all 100 million parameters. They are matched by name and
land in the tensors that the server already uses, with no buckets and no second copy of the model.
"""

import argparse
import multiprocessing
import statistics
import time
import zlib

import torch
from torch import nn

import pinwire

FULL = {"words": 20_000, "width": 768, "layers": 12}
SMALL = {"words": 500, "width": 96, "layers": 2}

torch.set_num_threads(1)  # the two processes share this machine's cores


def transformer(words, width, layers):
    embedding, head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
    embedding.weight = head.weight  # tied weights travel once
    blocks = [nn.TransformerEncoderLayer(width, 12, 4 * width, dropout=0) for _ in range(layers)]
    return nn.Sequential(embedding, *blocks, head)


def checksums(model):
    return [zlib.crc32(parameter.detach().numpy()) for parameter in model.parameters()]


def loss_of(model):
    """How badly the model continues one fixed sentence."""
    tokens = torch.arange(9)
    return nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:])


def serve(conn, size):
    model = transformer(**size).requires_grad_(False)  # its own random weights, at first
    update = conn.recv_init(model.state_dict(keep_vars=True))  # the live tensors, not copies
    with conn:
        conn.send("ready")
        while True:
            try:
                update.run()
            except pinwire.PeerClosedError:
                return
            conn.send({"loss": loss_of(model).item(), "checksums": checksums(model)})


def train(conn, size, steps):
    model = transformer(**size)
    update = conn.send_init(model.state_dict(keep_vars=True))
    losses, times = [], []
    assert conn.recv() == "ready"
    for _ in range(steps):
        loss_of(model).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.sub_(parameter.grad, alpha=0.001)
        model.zero_grad()

        start = time.perf_counter()
        update.run()  # returns when the next step may change the weights
        times.append(time.perf_counter() - start)

        report = conn.recv()
        assert report["checksums"] == checksums(model)
        losses.append(report["loss"])

    assert losses[-1] < losses[0], "the server's model must learn"
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    print(
        f"{millions:.1f} million parameters checked after each of {steps} steps, "
        f"{statistics.median(times) * 1e3:.1f} ms a sync; "
        f"the server's loss fell from {losses[0]:.2f} to {losses[-1]:.2f}"
    )


def main(size, steps=5):
    near, far = pinwire.pair()
    server = multiprocessing.Process(target=serve, args=[far, size])
    server.start()
    far.close()
    with near:
        train(near, size, steps)
    server.join()
    assert server.exitcode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a small model")
    main(SMALL if parser.parse_args().small else FULL)
