"""Four 1080p RGB cameras send 30 frames a second to three readers, one of them slow.

A frame is written once, and every reader gets a view of it. A camera never waits: each frame
replaces the last if that is still unread, so a slow reader gets the newest and holds nobody up.
"""

import argparse
import multiprocessing
import time

import pinwire

CAMERAS, RATE = 4, 30
PAUSES = (0, 0, 0.05)  # seconds that each reader spends on a frame


def shade(camera, number):
    return (CAMERAS * number + camera) % 251


class Camera:
    def __init__(self, camera, conns, shape):
        self.camera, self.conns = camera, conns
        # A reader holds its frame and the last. Three more may be on their way to it.
        self.pool = pinwire.Pool(shape, "uint8", count=len(conns) * 5 + 1)

    def publish(self, number):
        image = self.pool.get()
        image.fill(shade(self.camera, number))  # stands in for the sensor
        frame = {"camera": self.camera, "number": number, "image": image}
        for conn in list(self.conns):
            try:
                conn.send(frame, copy=False, replace=True)
            except BrokenPipeError:  # it has closed, or died
                self.conns.remove(conn)


def frames(conns):
    """Yields the frames of all cameras as they come, until every camera has closed."""
    while conns:
        for conn in pinwire.wait(conns):
            try:
                yield conn.recv()
            except pinwire.PeerClosedError:
                conns.remove(conn)


def film(index, conns, shape, count):
    camera = Camera(index, conns, shape)
    start = time.monotonic()
    for number in range(count):
        time.sleep(max(0, start + number / RATE - time.monotonic()))
        camera.publish(number)
    for conn in conns:
        conn.close()


def watch(conns, pause, results):
    latest, seen = [-1] * CAMERAS, 0
    for frame in frames(conns):
        time.sleep(pause)  # the frame must stay as it is while this reader holds it
        camera, number, image = frame["camera"], frame["number"], frame["image"]
        assert image.min() == image.max() == shade(camera, number)
        assert number > latest[camera]
        latest[camera], seen = number, seen + 1
    assert len(set(latest)) == 1, "the last frame of each camera always arrives"
    with results:
        results.send(seen)


def start(target, *arguments):
    process = multiprocessing.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def main(shape, count):
    cables = [[pinwire.pair() for _ in PAUSES] for _ in range(CAMERAS)]
    reports = [pinwire.pair() for _ in PAUSES]
    processes = [
        start(watch, [row[reader][1] for row in cables], pause, reports[reader][1])
        for reader, pause in enumerate(PAUSES)
    ] + [
        start(film, camera, [near for near, _ in row], shape, count)
        for camera, row in enumerate(cables)
    ]
    # These copies would hide the death of a process that had not yet used its own.
    for near, far in [pair for row in cables for pair in row]:
        near.close()
        far.close()
    for _, far in reports:
        far.close()

    *quick, slow = [near.recv() for near, _ in reports]
    for process in processes:
        process.join()
        assert process.exitcode == 0
    assert 0 < slow < min(quick), "the slow reader must not hold the others back"
    print(f"Of {CAMERAS * count} frames, the quick readers checked {quick} and the slow one {slow}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="film small frames, for 1 s")
    if parser.parse_args().small:
        main(shape=(270, 480, 3), count=RATE)
    else:
        main(shape=(1080, 1920, 3), count=5 * RATE)
