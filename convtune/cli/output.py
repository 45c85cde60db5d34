"""Keeps stdout for the one JSON document, when one was asked for."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def json_output(is_asked: bool) -> Iterator[Callable[[Any], None]]:
    """Yields the function that prints the document. All else goes to stderr meanwhile.

    The file descriptor is redirected, so that holds for a plug-in's C code too.
    """
    if not is_asked:
        yield lambda document: None
        return
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(2, 1)
        try:
            yield lambda document: print(json.dumps(document, indent=2), file=stdout, flush=True)
        finally:
            sys.stdout.flush()
            os.dup2(stdout.fileno(), 1)
