"""Messages for the user."""

import functools
import logging


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("jaxlm").warning(message)


@functools.cache
def inform_once(message: str) -> None:
    logging.getLogger("jaxlm").info(message)
