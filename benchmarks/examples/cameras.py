"""The cameras, on pinwire, pyzmq and iceoryx2.

Each library gives `camera(index)`, which returns a function that publishes a frame by its number,
and `reader(index)`, which yields each frame's camera, number and image. Both run in forked
children. The settings are the example's, which iceoryx2's environment cannot import.
"""

import ctypes
import itertools
import math
import multiprocessing
import os
import struct
import time

import numpy as np

from benchmarks.harness.checks import expect

CAMERAS, RATE, PAUSES = 4, 30, (0, 0, 0.05)
QUEUE = 4  # frames that may wait for one of a rival's readers: one for each camera
WARM_UP = 45  # frames: enough to fill the slow reader's queues
LABEL = struct.Struct("qq")
PATIENCE = 30


def _shade(camera, number):
    return (CAMERAS * number + camera) % 251


class Pinwire:
    def __init__(self, link, shape):
        import pinwire
        from examples import cameras

        expect(cameras.CAMERAS == CAMERAS)
        self.example, self.shape = cameras, shape
        self.cables = [[pinwire.pair() for _ in PAUSES] for _ in range(CAMERAS)]

    def camera(self, index):
        conns = [near for near, _ in self.cables[index]]
        return self.example.Camera(index, conns, self.shape).publish

    def reader(self, index):
        for frame in self.example.frames([row[index][1] for row in self.cables]):
            yield frame["camera"], frame["number"], frame["image"]


class Zmq:
    """PUB and SUB, with no copy in Python on either side."""

    def __init__(self, link, shape):
        self.addresses = [f"ipc://{link.path(f'camera{index}')}" for index in range(CAMERAS)]
        self.shape = shape

    def camera(self, index):
        import zmq

        socket = zmq.Context.instance().socket(zmq.PUB)
        socket.sndhwm, socket.sndbuf, socket.linger = QUEUE // 2, math.prod(self.shape), 0
        socket.bind(self.addresses[index])

        def publish(number):
            image = np.empty(self.shape, np.uint8)  # malloc reuses those that have been sent
            image.fill(_shade(index, number))
            socket.send_multipart([LABEL.pack(index, number), image], copy=False)

        return publish

    def reader(self, index):
        import zmq

        socket = zmq.Context.instance().socket(zmq.SUB)
        socket.rcvhwm = QUEUE // 2
        socket.subscribe(b"")
        for address in self.addresses:
            socket.connect(address)
        while True:
            label, image = socket.recv(), socket.recv(copy=False)
            yield *LABEL.unpack(label), np.frombuffer(image, np.uint8).reshape(self.shape)


class Iceoryx:
    """Loaned slices, with the label in front of the image. Readers sleep on an event."""

    def __init__(self, link, shape):
        self.name, self.shape = f"{os.path.basename(link.folder)}/{time.monotonic_ns()}", shape

    def _services(self):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        name = iox.ServiceName.new(self.name)
        frames = node.service_builder(name).publish_subscribe(iox.Slice[ctypes.c_uint8])
        frames = frames.max_publishers(CAMERAS).max_subscribers(len(PAUSES)).history_size(0)
        frames = frames.subscriber_max_buffer_size(QUEUE).subscriber_max_borrowed_samples(2)
        frames = frames.enable_safe_overflow(True).open_or_create()
        return frames, node.service_builder(name).event().open_or_create()

    def _parts(self, sample):
        memory = np.frombuffer(sample.payload().as_memory_view(), np.uint8)
        return memory, memory[LABEL.size :].reshape(self.shape)

    def camera(self, index):
        (frames, events), size = self._services(), LABEL.size + math.prod(self.shape)
        publisher = frames.publisher_builder().initial_max_slice_len(size).create()
        notifier = events.notifier_builder().create()

        def publish(number):
            sample = publisher.loan_slice_uninit(size)
            memory, image = self._parts(sample)
            LABEL.pack_into(memory, 0, index, number)
            image.fill(_shade(index, number))
            sample.assume_init().send()
            notifier.notify()

        return publish

    def reader(self, index):
        frames, events = self._services()
        subscriber = frames.subscriber_builder().create()
        listener = events.listener_builder().create()
        while True:
            while (sample := subscriber.receive()) is not None:
                memory, image = self._parts(sample)
                yield *LABEL.unpack_from(memory), image
            listener.blocking_wait()


def _film(library, index, ready, counts, stop):
    publish = library.camera(index)
    ready.wait(PATIENCE)
    start = time.monotonic()
    for number in itertools.count():
        time.sleep(max(0, start + (number + index / CAMERAS) / RATE - time.monotonic()))
        if stop.value > 1:
            return
        publish(number)
        counts[index] += 1


def _watch(library, index, counts, stop):
    """Checks a pixel of every row, and all of the last frame."""
    for camera, number, image in library.reader(index):
        if PAUSES[index]:
            time.sleep(PAUSES[index])
        last = stop.value
        expect(((image if last else image[:, 0, 0]) == _shade(camera, number)).all())
        counts[CAMERAS + index] += 1
        if last:
            return


def _cpu(process):
    """Of all its threads. The number is that of clock_getcpuclockid, which Python lacks."""
    return time.clock_gettime(~process.pid << 3 | 2)


def film(link, count, library, shape):
    """The CPU time of all seven processes for each frame that reaches the quick readers."""
    context, library = multiprocessing.get_context("fork"), library(link, shape)
    counts, stop = context.RawArray("q", CAMERAS + len(PAUSES)), context.RawValue("q")
    ready = context.Barrier(CAMERAS + 1)  # so that setting up does not eat the warm-up
    readers = [
        context.Process(target=_watch, args=[library, index, counts, stop], daemon=True)
        for index in range(len(PAUSES))
    ]
    cameras = [
        context.Process(target=_film, args=[library, index, ready, counts, stop], daemon=True)
        for index in range(CAMERAS)
    ]

    def totals_at(frame):
        time.sleep(max(0, start + (frame - 0.5 / CAMERAS) / RATE - time.monotonic()))
        return np.array([sum(map(_cpu, readers + cameras)), *counts])

    try:
        for process in readers + cameras:
            process.start()
        ready.wait(PATIENCE)
        start = time.monotonic()
        before = totals_at(WARM_UP)
        cpu, *grown = totals_at(WARM_UP + count) - before
        for processes in readers, cameras:  # a reader needs one more frame to notice
            stop.value += 1
            for process in processes:
                process.join(PATIENCE)
                expect(process.exitcode == 0)
    finally:
        for process in readers + cameras:
            if process.is_alive():
                process.kill()
    *quick, slow = got = [int(frames) for frames in grown[CAMERAS:]]
    # A rival that cannot keep up is still compared, by the frames that it did deliver.
    least = 0.9 * CAMERAS * count if isinstance(library, Pinwire) else 1
    if min(quick) < least or not slow:
        raise AssertionError(f"of {CAMERAS * count} frames, the readers got {got}")
    return {"seconds": float(cpu / np.mean(quick))}
