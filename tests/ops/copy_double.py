"""A test double for the copy stream, which runs every copy as late as the events allow."""

import contextlib
from unittest import mock

import torch

from recut.ops.host import copies


class LateCopyStream:
    """A copy runs only when something waits for it or for a later one. Until then its target holds rubbish."""

    def __init__(self):
        self.queue, self.done, self.started = [], 0, 0
        self.sizes = set()  # of the transfers, in bytes

    def start(self, pairs):
        for target, _ in pairs:
            if target.is_cuda:
                target.fill_(255)
        # It holds addresses and not tensors, as a real stream does, so it keeps no memory allocated.
        self.queue.append([tuple(map(_unowned, pair)) for pair in pairs])
        self.started += 1
        self.sizes.add(sum(target.nbytes for target, _ in pairs))
        return self.started

    def wait(self, event):
        while self.done < event:
            for target, source in self.queue.pop(0):
                target.copy_(source)
            self.done += 1


def _unowned(tensor):
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)


@contextlib.contextmanager
def late_copies():
    stream = LateCopyStream()
    with mock.patch.object(copies, "copy_stream", lambda device: stream):
        yield stream
