"""A Unix socket that only this process can connect to, and that leaves no file behind."""

import os
import socket
import tempfile


class PrivateListener:
    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        """The server's process gets this. Close it once that has started, so that a dead server refuses connections."""
        with tempfile.TemporaryDirectory() as folder:
            # Through a descriptor, as the path of a socket may have only 107 bytes.
            place = os.open(folder, os.O_PATH)
            try:
                self.socket.bind(f"/proc/self/fd/{place}/socket")
                self._file = os.open("socket", os.O_PATH, dir_fd=place)
            finally:
                os.close(place)
        self.socket.listen(socket.SOMAXCONN)
        self.path = f"/proc/self/fd/{self._file}"

    def close(self) -> None:
        self.socket.close()
        os.close(self._file)
