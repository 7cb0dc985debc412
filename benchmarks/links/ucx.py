"""UCXX's low-level calls, polled by the caller: its asyncio layer is slower."""

from ucxx._lib import libucxx
from ucxx._lib.arr import Array

from benchmarks.links.base import Link

TAG = libucxx.UCXXTag(0)


class Ucxx(Link):
    def open(self):
        self.context = libucxx.UCXContext(feature_flags=(libucxx.Feature.TAG,))
        self.worker = libucxx.UCXWorker(self.context)
        theirs = libucxx.UCXAddress.create_from_buffer(self.exchange(bytes(self.worker.address)))
        self.endpoint = libucxx.UCXEndpoint.create_from_worker_address(self.worker, theirs, False)

    def send(self, array):
        self._finish(self.endpoint.tag_send(Array(array), TAG))

    def recv_into(self, array):
        self._finish(self.endpoint.tag_recv(Array(array), TAG))

    def echo(self, array, count, lead):
        finish, array = self._finish, Array(array)
        send, recv = self.endpoint.tag_send, self.endpoint.tag_recv
        one, two = (send, recv) if lead else (recv, send)
        for _ in range(count):
            finish(one(array, TAG))
            finish(two(array, TAG))

    def _finish(self, request):
        progress = self.worker.progress_once
        while not request.completed:
            progress()
