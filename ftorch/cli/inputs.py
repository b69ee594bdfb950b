"""Reading many input files: prefetching, progress, and skipping the files that fail."""

import errno
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

from tqdm import tqdm

from ftorch.cli.main import NoReadableInputError
from ftorch.core.errors import is_reportable, report_error

_PREFETCH_COUNT = 8
_OUTPUT_ERRNOS = errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG  # these would recur for every input


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, none of which is `None`, while a background thread produces the next."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, items, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, items, None)
            yield item


class InputReader:
    """Reads a command's inputs, and counts those that it had to skip."""

    def __init__(self) -> None:
        self.skipped_count = 0

    @property
    def exit_code(self) -> int:
        return int(self.skipped_count > 0)

    @contextmanager
    def skip_errors(self, source: object = None) -> Iterator[None]:
        """If the block fails on bad input or runs out of memory, report it under the name `source` and continue."""
        try:
            yield
        except Exception as error:
            if not is_reportable(error) or (isinstance(error, OSError) and error.errno in _OUTPUT_ERRNOS):
                raise
            self.skip(error, source)

    def skip(self, error: BaseException, source: object = None) -> None:
        """Report `error`, and count its input as skipped."""
        self.skipped_count += 1
        with tqdm.external_write_mode(file=sys.stderr):
            report_error(error, source)

    def read[Key, Item](self, keys: Sequence[Key], load: Callable[[Key], Item]) -> Iterator[tuple[Key, Item]]:
        """Yield `(key, load(key))` in order, loading in background threads and skipping the keys that fail."""
        initial_skipped_count = self.skipped_count
        with ThreadPoolExecutor(min(_PREFETCH_COUNT, os.cpu_count() or 1)) as pool:
            futures = (pool.submit(load, key) for key in keys)
            pending = deque(islice(futures, _PREFETCH_COUNT))
            for key in tqdm(keys, unit="image", disable=None, leave=False):
                pending.extend(islice(futures, 1))
                items = []
                with self.skip_errors(key):
                    items.append((key, pending.popleft().result()))
                yield from items
        if keys and self.skipped_count - initial_skipped_count >= len(keys):
            raise NoReadableInputError
