from pinwire._devices.backend import Backend

class Engine:
    @property
    def backend(self) -> Backend: ...
