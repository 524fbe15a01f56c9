"""The log file of a training run's driver: its messages, with timestamps and without secrets."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from marl.config import Config
from marl.config.credentials import REFERENCE_PATTERN, is_credential
from marl.config.settings import map_strings
from marl.errors import UserError
from marl.reporting.console import Console, escape_control_characters, logger

DRIVER_LOG_FILE = "driver.log"
REDACTED = "[redacted]"
SECRET_VARIABLE_PATTERN = re.compile(r"(.*_)?((API)?KEY|TOKEN|SECRET|PASSWORD)", re.IGNORECASE)
SECRET_NAMES_VARIABLE = "MARL_SECRET_NAMES"
"""Holds the comma-separated names of the environment variables that `marl submit --secret` passed to a job."""
URL_CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^/\s]+(?=@)")
URL_QUERY_PATTERN = re.compile(r"(://[^\s?]+\?)\S+")
TRUNCATED_SECRET_LENGTH = 12
"""A message may have been truncated inside a secret, so a prefix of this length is redacted too."""
MIN_SECRET_LENGTH = 6
"""Shorter values, such as `1` or `false`, are not redacted, because they would match unrelated text."""


@contextlib.contextmanager
def open_driver_log(log_directory: Path, config: Config, console: Console) -> Iterator[None]:
    """Activate `console`, and append its messages to `driver.log` during the block, even if it is quiet.

    The file also receives debug messages, and the exception that ends the block. The secrets in `config` and in the
    environment are redacted.
    """
    handler = _RedactingFileHandler(log_directory / DRIVER_LOG_FILE, _find_secrets(config))
    handler.addFilter(lambda _: console.is_active)  # Another thread may be running another command.
    with console.activate():
        logger.addHandler(handler)
        try:
            yield
        except BaseException as error:
            is_bug = isinstance(error, Exception) and not isinstance(error, UserError)
            logger.debug("The driver stopped. %s: %s", type(error).__name__, error, exc_info=is_bug)
            raise
        finally:
            logger.removeHandler(handler)
            handler.close()


class _RedactingFileHandler(logging.Handler):
    """Appends each record to `path`, without `secrets` and without the credentials and queries in URLs."""

    def __init__(self, path: Path, secrets: set[str]) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path = path
        self._secrets = sorted(secrets, key=len, reverse=True)  # Longest first, since one may contain another.

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        for secret in self._secrets:
            text = text.replace(secret, REDACTED)
            text = re.sub(rf"{re.escape(secret[:TRUNCATED_SECRET_LENGTH])}\S*", REDACTED, text)
        text = URL_CREDENTIALS_PATTERN.sub(REDACTED, text)
        text = URL_QUERY_PATTERN.sub(rf"\1{REDACTED}", text)
        # A failed log write must not stop training, or hide the error that is being logged.
        with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(escape_control_characters(text) + "\n")


def _find_secrets(config: Config) -> set[str]:
    """Return the secrets in `config`, and in the environment variables that are declared or named as secrets."""
    values = [value for name, value in os.environ.items() if SECRET_VARIABLE_PATTERN.fullmatch(name)]
    values += [os.environ.get(name, "") for name in os.environ.get(SECRET_NAMES_VARIABLE, "").split(",")]

    def collect_secrets(key: str, text: str) -> None:
        variables = [text] if key.endswith((".key_env", ".env")) else REFERENCE_PATTERN.findall(text)
        values.extend(os.environ.get(variable, "") for variable in variables)
        if is_credential(key, text):
            values.append(text)

    map_strings(config.model_dump(mode="json"), collect_secrets)
    return {value.strip() for value in values if len(value.strip()) >= MIN_SECRET_LENGTH}
