"""What the commands share: a short log, and an error in place of a traceback."""

import logging
import sys
from contextlib import contextmanager
from typing import Iterator

from allennlp.common.checks import ConfigurationError


@contextmanager
def quietly(command: str) -> Iterator[None]:
    logging.disable(logging.INFO)  # warnings matter here; the echo of the config does not
    try:
        yield
    except (ConfigurationError, FileNotFoundError) as error:
        sys.exit(f"allennlp {command}: {error}")
    finally:
        logging.disable(logging.NOTSET)
