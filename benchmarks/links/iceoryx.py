"""iceoryx2: a publisher each way, and a receiver that polls."""

import ctypes
import os

import iceoryx2 as iox
import numpy as np

from benchmarks.links.base import Link


class Iceoryx(Link):
    def open(self):
        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        self._ports = {}

    def close(self):
        self._ports.clear()  # which removes their files from /dev/shm
        del self.node

    def hand_over(self, size, count):
        publisher, subscriber = self._ports_for(size)
        loan, receive = publisher.loan_slice_uninit, subscriber.receive
        if self.first:
            for _ in range(count):
                loan(size).assume_init().send()
                while receive() is None:
                    pass
        else:
            for _ in range(count):
                while receive() is None:
                    pass
                loan(size).assume_init().send()

    def swap_shared(self, size, write, read):
        publisher, subscriber = self._ports_for(size)
        sample = publisher.loan_slice_uninit(size)
        write(np.frombuffer(sample.payload().as_memory_view(), np.uint8))
        sample.assume_init().send()
        self.barrier()
        sample = subscriber.receive()
        read(np.frombuffer(sample.payload().as_memory_view(), np.uint8))

    def _service(self, size, rank):
        name = iox.ServiceName.new(f"{os.path.basename(self.folder)}/{size}/{rank}")
        builder = self.node.service_builder(name).publish_subscribe(iox.Slice[ctypes.c_uint8])
        builder = builder.max_publishers(1).max_subscribers(1).history_size(0)
        builder = builder.subscriber_max_buffer_size(1).subscriber_max_borrowed_samples(1)
        return builder.open_or_create()

    def _ports_for(self, size):
        if size not in self._ports:
            builder = self._service(size, self.rank).publisher_builder()
            publisher = builder.initial_max_slice_len(size).max_loaned_samples(1).create()
            self.barrier()
            subscriber = self._service(size, 1 - self.rank).subscriber_builder().create()
            self.barrier()
            self._ports[size] = publisher, subscriber
        return self._ports[size]
