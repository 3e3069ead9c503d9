"""Talk to a runner that stays alive: send it frames, and wait for their results."""

import os
import select
import time

from npuseal.errors import RefusedError
from npuseal.sandbox import Channel


def exchange(channel: Channel, request: bytes, size: int, seconds: float) -> bytes:
    """It reads while it writes, as the runner stops taking frames once its results are not taken."""
    deadline, unsent, reply = time.monotonic() + seconds, memoryview(request), bytearray()
    try:
        os.set_blocking(channel.requests, False)
        while unsent or len(reply) < size:
            wanted = {channel.replies: select.POLLIN}  # the two may be one socket
            wanted[channel.requests] = wanted.get(channel.requests, 0) | (select.POLLOUT if unsent else 0)
            poller = select.poll()
            for descriptor in filter(wanted.__getitem__, wanted):
                poller.register(descriptor, wanted[descriptor])
            if not (ready := dict(poller.poll(max(0, deadline - time.monotonic()) * 1000))):
                raise RefusedError(f"the runner gave {len(reply):,} of {size:,} bytes in {seconds:g} s")
            if unsent and ready.get(channel.requests, 0) & (select.POLLOUT | select.POLLERR):
                unsent = unsent[os.write(channel.requests, unsent) :]
            if ready.get(channel.replies, 0) & ~select.POLLOUT:
                if not (chunk := os.read(channel.replies, size + 1 - len(reply))):
                    raise RefusedError(f"the runner ended after {len(reply):,} of {size:,} bytes")
                reply += chunk
                if len(reply) > size:
                    raise RefusedError(f"the runner gave more than {size:,} bytes")
    except OSError as error:
        raise RefusedError(f"the runner is gone: {error.strerror}") from None
    return bytes(reply)
