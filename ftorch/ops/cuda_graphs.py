"""Replay of functions with static shapes as CUDA graphs, which cost one launch however many kernels they hold."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor


class CapturedCall[Result]:
    """A CUDA graph of `function(*inputs)`, with its own copies of the inputs."""

    def __init__(self, function: Callable[..., Result], inputs: Sequence[Tensor]) -> None:
        # Tensors that are made in inference mode could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device_of(inputs[0]):
            self.inputs, self.graph, stream = (
                [value.clone() for value in inputs],
                torch.cuda.CUDAGraph(),
                torch.cuda.Stream(),
            )
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries allocate a workspace for each stream, which a capture forbids
                function(*self.inputs)
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.result = function(*self.inputs)

    def __call__(self, *inputs: Tensor) -> Result:
        """Replay the graph. The next call overwrites the result's tensors."""
        for buffer, value in zip(self.inputs, inputs, strict=True):
            buffer.copy_(value)
        self.graph.replay()
        return self.result


class GraphCache:
    """The CUDA graphs of the most recent kinds of call. A copy of it is empty.

    Args:
        max_size: The number of graphs that are kept. Each holds the memory that its call needs.
    """

    def __init__(self, max_size: int = 4) -> None:
        self.max_size, self._lock = max_size, threading.Lock()
        self._calls: OrderedDict[Hashable, CapturedCall | None] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.max_size,)

    def run[Result](self, key: Hashable, function: Callable[..., Result], *inputs: Tensor) -> Result:
        """`function(*inputs)`: eagerly the first time, since a capture costs several calls, and then as a graph.

        Args:
            key: Equal only for functions that launch the same kernels on the same memory, apart from the inputs.
            function: Has no host synchronization. Its result must keep alive every other tensor that it reads, unless
                `key` holds that tensor's address.
            inputs: On one device. Off CUDA, every call is eager.
        """
        if (stream := _get_stream(inputs[0])) is None:
            return function(*inputs)
        # Threads and streams must not share a graph's buffers.
        key = key, threading.get_ident(), stream, *((value.shape, value.dtype) for value in inputs)
        with self._lock:
            is_repeated, call = key in self._calls, self._calls.pop(key, None)
            while len(self._calls) >= self.max_size:
                self._calls.popitem(last=False)
            self._calls[key] = call = call or (CapturedCall(function, inputs) if is_repeated else None)
        return (call or function)(*inputs)

    def clear(self) -> None:
        """Release every graph's memory."""
        with self._lock:
            self._calls.clear()


def _get_stream(tensor: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.device.type == "cuda" else None
