"""Filters for MMEngine's log output."""

import logging

# MMEngine warns about classes that its own checkpoint hook uses, and about each frozen parameter.
IGNORED_WARNINGS = ("deprecated in future", "is skipped since its requires_grad")


def is_relevant_record(record: logging.LogRecord) -> bool:
    """Filter out the warnings on which a user cannot act.

    Args:
        record: A record of the runner's logger.

    Returns:
        Whether the message contains none of `IGNORED_WARNINGS`.
    """
    message = record.getMessage()
    return not any(text in message for text in IGNORED_WARNINGS)


def is_warning_or_error(record: logging.LogRecord) -> bool:
    """Filter out the environment, the config and the hook list that a runner logs at startup.

    Args:
        record: A record of the runner's logger.

    Returns:
        Whether the record's level is at least `WARNING`.
    """
    return record.levelno >= logging.WARNING
