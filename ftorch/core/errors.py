"""The errors that a command reports in one line, without a traceback."""

import sys

INPUT_ERRORS = (ValueError, OSError, ImportError)

# PyTorch's CPU allocator, C++ extensions and OpenCV raise their general error types when an allocation fails.
_ALLOCATION_MESSAGES = ("out of memory", "allocate memory", "not enough memory", "bad_alloc", "Insufficient memory")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a failed allocation, on any device.

    >>> is_out_of_memory(MemoryError()), is_out_of_memory(RuntimeError("size mismatch"))
    (True, False)
    """
    if isinstance(error, INPUT_ERRORS):
        return False
    return isinstance(error, MemoryError) or any(message in str(error) for message in _ALLOCATION_MESSAGES)


def is_reportable(error: BaseException) -> bool:
    """Whether `error` is caused by the input or the machine, and not by a bug."""
    return isinstance(error, INPUT_ERRORS) or is_out_of_memory(error)


def report_error(error: BaseException, source: object = None) -> None:
    """Print one line on stderr that names the file and the cause. `source` is named if the error does not name it."""
    if is_out_of_memory(error):
        message = "out of memory; use a smaller input, or a device with more memory"
    elif isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = " ".join(str(error).splitlines())
    prefix = "" if source is None or message.startswith(str(source)) else f"{source}: "
    print(f"ftorch: {prefix}{message}", file=sys.stderr)
