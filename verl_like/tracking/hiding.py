"""Keeping secrets out of what a run says. The error of a failed request, for one, often quotes its API key."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from verl_like.config.secrets import Secrets
from verl_like.errors import RunError


@contextmanager
def hiding(secrets: Secrets) -> Iterator[None]:
    """Covers this package's log messages, and the message of a `RunError` that leaves the block."""
    make_record = logging.getLogRecordFactory()

    def make_record_without_secrets(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.name and record.name.startswith("verl_like"):
            record.msg = secrets.hidden_in(record.getMessage())
            record.args = ()
        return record

    logging.setLogRecordFactory(make_record_without_secrets)
    try:
        yield
    except RunError as error:
        error.args = (secrets.hidden_in(str(error)),)
        raise
    finally:
        logging.setLogRecordFactory(make_record)
