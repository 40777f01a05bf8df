"""How the ranks of an emulated communicator reach each other: a Unix socket between each two."""

import select
import socket
import time
from contextlib import suppress

_LENGTH_BYTES = 8


class Interrupted(Exception):
    pass


class Sockets:
    """Only `interrupt` and a deadline end a wait. As with NCCL's kernels, a peer's death does not."""

    def __init__(self):
        self._peers = {}
        self._interruption, self._interrupter = socket.socketpair()
        self.is_interrupted = self.has_lost_a_peer = False

    def interrupt(self):
        """From any thread."""
        self.is_interrupted = True
        self._interrupter.close()

    def connect(self, store, rank, size, seconds):
        """Returns when every rank has called this. Only the deadline ends that wait."""
        deadline = time.monotonic() + seconds
        # A store may outlive a group, and still hold the addresses of the last one.
        attempt = store.add(f"attempts/{rank}", 1)
        keys = [f"address/{attempt}/{peer}" for peer in range(size)]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # Linux picks a name, which is not a file.
            listener.listen(size)
            store.set(keys[rank], listener.getsockname().hex())

            def wait_until(is_ready):
                while not is_ready():
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    time.sleep(0.001)

            wait_until(lambda: store.check(keys))
            for peer in range(rank):
                self._peers[peer] = socket.socket(socket.AF_UNIX)
                if self._peers[peer].connect_ex(bytes.fromhex(store.get(keys[peer]).decode())):
                    wait_until(lambda: False)  # It has died.
                self._peers[peer].send(bytes([rank]), socket.MSG_NOSIGNAL)
            for _ in range(rank + 1, size):
                wait_until(lambda: select.select([listener], [], [], 0)[0])
                peer, _ = listener.accept()
                self._peers[peer.recv(1)[0]] = peer
        for peer in self._peers.values():
            peer.setblocking(False)

    def trade(self, sends, sources, seconds):
        """Send each `(peer, message)`, and return the next message from each of `sources`, all at the same time."""
        unsent = {}
        for peer, message in sends:
            unsent.setdefault(peer, bytearray()).extend(len(message).to_bytes(_LENGTH_BYTES) + message)
        inboxes = {peer: _Inbox(sources.count(peer)) for peer in sources}
        deadline, dead = time.monotonic() + seconds, set()
        while waiting := {
            peer for peer in self._peers if unsent.get(peer) or (peer in inboxes and inboxes[peer].lacks)
        }:
            poll = select.poll()
            poll.register(self._interruption, select.POLLIN)
            for peer in waiting - dead:
                reads = peer in inboxes and inboxes[peer].lacks
                poll.register(self._peers[peer], select.POLLIN * bool(reads) | select.POLLOUT * bool(unsent.get(peer)))
            if not poll.poll(min(max(0, deadline - time.monotonic()), 10**6) * 1000):
                raise TimeoutError(f"ranks {sorted(waiting)} of the group never came")
            if self.is_interrupted:
                raise Interrupted
            for peer in waiting - dead:
                try:
                    _advance(self._peers[peer], unsent.get(peer), inboxes.get(peer))
                except ConnectionError:
                    dead.add(peer)
                    self.has_lost_a_peer = True
        return [inboxes[peer].messages.pop(0) for peer in sources]

    def __del__(self):
        for each in (self._interruption, self._interrupter, *self._peers.values()):
            each.close()


class _Inbox:
    """Takes `count` messages off a socket, each after its length, and not a byte more."""

    def __init__(self, count):
        self.messages, self.lacks = [], _LENGTH_BYTES
        self._count, self._bytes, self._has_length = count, bytearray(), False

    def add(self, data):
        self._bytes += data
        self.lacks -= len(data)
        while not self.lacks and len(self.messages) < self._count:
            if self._has_length:
                self.messages.append(bytes(self._bytes))
                self.lacks = _LENGTH_BYTES if len(self.messages) < self._count else 0
            else:
                self.lacks = int.from_bytes(self._bytes)
            self._bytes, self._has_length = bytearray(), not self._has_length


def _advance(peer, unsent, inbox):
    """Send and receive as much as the socket will take and give."""
    with suppress(BlockingIOError):
        while inbox and inbox.lacks:
            if not (data := peer.recv(inbox.lacks)):
                raise ConnectionResetError
            inbox.add(data)
    with suppress(BlockingIOError):
        while unsent:
            del unsent[: peer.send(unsent, socket.MSG_NOSIGNAL)]
