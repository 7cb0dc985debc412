"""PyTorch's data loader with its import changed: the same batches of 36 MiB, sooner.

A worker stacks each batch straight into shared memory. The trainer gets a view of it, which stays
valid for as long as it is kept. Dropping the view gives the memory back to the worker.
"""

import argparse
import time

import torch

from pinwire.torch import DataLoader


class Images(torch.utils.data.Dataset):
    def __init__(self, shape, stored, length):
        self.images, self.length = torch.rand(stored, *shape), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"image": self.images[index % len(self.images)], "index": index}


def epoch(kind, dataset, batch_size):
    """Returns the order of the samples, every 16th batch, and the batches in a second."""
    generator = torch.Generator().manual_seed(0)
    loader = kind(dataset, batch_size, shuffle=True, num_workers=2, generator=generator)
    order, kept, start = [], [], time.perf_counter()
    for step, batch in enumerate(loader):
        order += batch["index"].tolist()
        corners = dataset.images[:, -1, -1, -1][batch["index"] % len(dataset.images)]
        assert torch.equal(batch["image"][:, -1, -1, -1], corners)
        if step % 16 == 0:
            kept.append(batch["image"])
    return order, kept, len(loader) / (time.perf_counter() - start)


def main(image_shape, batch_size, count):
    torch.set_num_threads(1)
    dataset = Images(image_shape, 2 * batch_size, count * batch_size)
    order, kept, ours = epoch(DataLoader, dataset, batch_size)
    wanted_order, wanted, theirs = epoch(torch.utils.data.DataLoader, dataset, batch_size)

    assert order == wanted_order, "the same seed must give the same order"
    assert all(map(torch.equal, kept, wanted)), "a batch must outlive its worker"
    size = kept[0].nbytes / 2**20
    print(f"{count} batches of {size:g} MiB checked: {ours:.0f} a second, and PyTorch {theirs:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use small images")
    if parser.parse_args().small:
        main(image_shape=(3, 64, 64), batch_size=16, count=50)
    else:
        main(image_shape=(3, 256, 256), batch_size=48, count=200)
