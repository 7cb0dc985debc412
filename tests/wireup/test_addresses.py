"""The two forms of `shm://`, and what is wrong with other addresses."""

import errno
import fcntl
import os
import socket

import pytest
from support.peers import PATIENCE, in_thread, unique_address

import pinwire


def talks(listener, address=None):
    with pinwire.connect(address or listener.address) as client, listener.accept(0) as server:
        client.send(b"hello")
        return server.recv(timeout=PATIENCE) == b"hello" and server.transport == "shm"


@pytest.fixture(params=["name", "file", "deep file"])
def address(request, tmp_path):
    if request.param == "name":
        return unique_address()
    folder = tmp_path / ("deep" * 30 if request.param == "deep file" else "")
    folder.mkdir(exist_ok=True)
    return f"shm://{folder}/socket"


def test_an_address_is_free_again_after_close(address, tmp_path):
    for _ in range(2):
        with pinwire.listen(address) as listener:
            assert listener.address == address
            assert talks(listener)
    assert list(tmp_path.rglob("socket")) == []


def test_a_live_listener_keeps_its_address(address):
    with pinwire.listen(address) as listener:
        with pytest.raises(OSError, match="another listener") as caught:
            pinwire.listen(address)
        assert caught.value.errno == errno.EADDRINUSE
        assert address in str(caught.value)
        assert talks(listener)
        assert pinwire.wait([listener], 0) == []


def test_a_stopped_listener_keeps_its_address_and_a_dead_one_does_not(wire, address):
    def serve(conn):
        with pinwire.listen(address):
            conn.send(b"up")
            conn.recv()

    conn, child = wire.spawn(serve)
    conn.recv()
    child.stop()
    with pytest.raises(OSError, match="another listener"):
        pinwire.listen(address)
    child.kill()
    with pinwire.listen(address) as listener:
        assert talks(listener)


def test_one_of_several_listeners_replaces_a_dead_file(tmp_path):
    for _ in range(10):
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(f"{tmp_path}/s")
        tries = [in_thread(pinwire.listen, f"shm://{tmp_path}/s") for _ in range(4)]
        [winner] = [call.result() for call in tries if call.exception(PATIENCE) is None]
        with winner:
            assert talks(winner)


def test_a_lock_that_someone_keeps_on_the_folder_does_not_stall_listen(
    tmp_path, cleanup, monkeypatch
):
    monkeypatch.setattr("pinwire._wireup.unix_address._LOCK_TIMEOUT", 0.02)
    folder = os.open(tmp_path, os.O_RDONLY)
    cleanup.callback(os.close, folder)
    fcntl.flock(folder, fcntl.LOCK_SH)
    with pinwire.listen(f"shm://{tmp_path}/s") as listener:
        assert talks(listener)


def test_close_leaves_the_file_of_a_successor(tmp_path):
    with pinwire.listen(f"shm://{tmp_path}/s") as first:
        (tmp_path / "s").unlink()
        with pinwire.listen(first.address) as second:
            first.close()
            assert talks(second)


def test_something_that_is_not_a_socket_is_never_replaced(tmp_path):
    (tmp_path / "file").write_text("precious")
    (tmp_path / "link").symlink_to("file")
    (tmp_path / "folder").mkdir()
    for name in ("file", "link", "folder"):
        with pytest.raises(FileExistsError, match="not a socket"):
            pinwire.listen(f"shm://{tmp_path}/{name}")
    assert (tmp_path / "link").read_text() == "precious"


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileNotFoundError, match="missing/s"):
        pinwire.listen(f"shm://{tmp_path}/missing/s")
    for call in (pinwire.listen, pinwire.connect):
        with pytest.raises(NotADirectoryError, match="file/s"):
            call(f"shm://{tmp_path}/file/s")


@pytest.mark.parametrize("suffix", ["/a/b", " é 名", ":80?x#y%20", "n" * 61])
def test_a_name_is_taken_as_it_is_written(suffix):
    address = unique_address() + suffix
    with pinwire.listen(address) as listener:
        assert talks(listener, " SHM" + address[3:] + "\n")
        with pinwire.listen(address.upper()) as other:
            assert talks(other)


@pytest.mark.parametrize("call", [pinwire.listen, pinwire.connect])
@pytest.mark.parametrize(
    ("address", "error", "words"),
    [
        *(
            (text, ValueError, "shm://name")
            for text in (
                "",
                "x",
                "shm:x",
                "shm://",
                "shm:///",
                "shm:///dir/",
                "shm://a\0",
                "ipc://x",
            )
        ),
        ("shm://" + "n" * 99, ValueError, "99 bytes"),
        ("shm:///" + "n" * 200, ValueError, "file name"),
        *((value, TypeError, "str") for value in (None, b"shm://x", 8000, (1, 2))),
        (("127.0.0.1", 65536), ValueError, "port"),
        (("", 1), ValueError, "needs a host"),
    ],
)
def test_a_bad_address_is_refused_at_once(call, address, error, words):
    with pytest.raises(error, match=words):
        call(address)
