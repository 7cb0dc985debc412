"""A local Dask cluster of two workers. This process is its scheduler and its client."""

from benchmarks.links.base import Link


class Tcp(Link):
    protocol = "tcp"

    def open(self):
        from distributed import Client, LocalCluster

        self._cluster = LocalCluster(
            protocol=self.protocol,
            n_workers=2,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
            local_directory=self.folder,
        )
        self.client = Client(self._cluster)
        self.workers = sorted(self.client.nthreads())

    def close(self):
        self.client.close()
        self._cluster.close()


class Pinwire(Tcp):
    protocol = "pinwire"
