"""Server of the bootstrap all-gather. src/bootstrap/env.cpp is the client and documents the protocol."""

import asyncio
import os
import secrets
import socket
import struct
from typing import NoReturn


class RendezvousServer:
    """Listens on an abstract Unix socket. Accepts only processes of this user that send the secret."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._name = f"tokenferry-{secrets.token_hex(16)}"
        self._secret = secrets.token_hex(16)
        self._waiting: dict[int, tuple[bytes, asyncio.StreamWriter]] = {}
        self._exited: set[int] = set()
        self._handlers: set[asyncio.Task[None]] = set()  # the event loop keeps only weak references

    def get_environment(self, rank: int) -> dict[str, str]:
        return {
            "TOKENFERRY_LAUNCHER": self._name,
            "TOKENFERRY_SECRET": self._secret,
            "TOKENFERRY_RANK": str(rank),
            "TOKENFERRY_SIZE": str(self._size),
        }

    def listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        listener.bind(f"\0{self._name}")
        listener.listen(self._size + 16)
        return listener

    async def serve(self, listener: socket.socket) -> NoReturn:
        """Serves until cancelled. Raises OSError if accept() fails, which asyncio.Server retries forever."""
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            handler = asyncio.create_task(self._handle_connection(connection))
            self._handlers.add(handler)
            handler.add_done_callback(self._handlers.remove)

    def record_exit(self, rank: int) -> None:
        self._exited.add(rank)
        self._send_status()

    async def _handle_connection(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        try:
            if struct.unpack("iIi", credentials)[1] != os.geteuid():
                return
            secret, rank_text, length = (await reader.readline()).split()
            rank = int(rank_text)
            if not secrets.compare_digest(secret, self._secret.encode()) or not 0 <= rank < self._size:
                return
            entry = self._waiting[rank] = await reader.readexactly(int(length)), writer
            self._send_status()
            await reader.read()
            if self._waiting.get(rank) is entry:  # it disconnected before the all-gather completed
                del self._waiting[rank]
        except (ValueError, EOFError, ConnectionError):
            pass
        finally:
            writer.close()

    def _send_status(self) -> None:
        """Sends each rank's state to the waiting ranks, followed by the payloads once all have arrived."""
        ranks = range(self._size)
        response = b"".join(
            b"x" if r in self._exited else b"+" if r in self._waiting else b"." for r in ranks
        )
        waiting = self._waiting
        if is_complete := response == b"+" * self._size:
            response += b"".join(waiting[rank][0] for rank in ranks)
            self._waiting = {}
        for _, writer in waiting.values():
            writer.write(response)
            if is_complete:
                writer.close()  # before the rank reconnects, so that it never uses two descriptors here
