"""The driver's logger: what reaches the terminal, the log file and the user's own logging."""

import logging
import threading

import pytest

from marl import UserError
from marl.config import load_config
from marl.reporting.console import Console, logger
from marl.reporting.driver_log import open_driver_log
from marl.system.event_loop import run_blocking
from tests.cluster.user_code import run_in_notebook

CONFIG = load_config("quickstart")


@pytest.mark.parametrize("quiet", [False, True])
def test_quiet_mode_silences_the_terminal_but_not_the_file_also_in_a_notebook(tmp_path, capsys, quiet):
    async def log_messages():
        logger.info("Scaling %s.", "[agent]")
        logger.debug("Only in the file.")

    with open_driver_log(tmp_path, CONFIG, Console(quiet)):
        run_in_notebook(lambda: run_blocking(log_messages()))
    assert capsys.readouterr() == ("", "" if quiet else "Scaling [agent].\n")
    lines = (tmp_path / "driver.log").read_text().splitlines()
    assert [line.split(maxsplit=2)[2] for line in lines] == ["INFO Scaling [agent].", "DEBUG Only in the file."]


def test_the_root_logger_is_not_changed_and_receives_nothing(tmp_path, monkeypatch):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.root, "handlers", [handler])
    initial_level = logging.root.level
    with open_driver_log(tmp_path, CONFIG, Console(quiet=True)):
        logger.warning("Replacing agent-0.")
        assert (logging.root.handlers, logging.root.level, records) == ([handler], initial_level, [])


def test_messages_are_printed_although_the_user_disabled_logging(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(logger.name), "disabled", True)  # as logging.config.dictConfig does
    logging.disable()
    try:
        Console().info("Training.")
    finally:
        logging.disable(logging.NOTSET)
    assert capsys.readouterr().err == "Training.\n"


def test_a_command_in_another_thread_keeps_its_own_console(tmp_path, capsys):
    with open_driver_log(tmp_path, CONFIG, Console(quiet=True)):
        thread = threading.Thread(target=Console().info, args=["Serving."])
        thread.start()
        thread.join()
    assert capsys.readouterr().err == "Serving.\n"
    assert not (tmp_path / "driver.log").exists()


def test_secrets_are_redacted_also_in_the_final_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret-one")
    monkeypatch.setenv("SEARCH_LOGIN", "secret-two")
    monkeypatch.setenv("ENGINE_LOGIN", "secret-three")
    overrides = ["engine.args.api_key=${env:ENGINE_LOGIN}", {"tools.search": {"use": "web", "key_env": "SEARCH_LOGIN"}}]
    with pytest.raises(UserError), open_driver_log(tmp_path, load_config("quickstart", overrides), Console(quiet=True)):
        logger.info("secret-one secret-two https://user:secret-four@example.test/")
        raise UserError("The key secret-three is invalid.")
    log = (tmp_path / "driver.log").read_text()
    assert "secret-" not in log
    assert "UserError: The key [redacted] is invalid." in log


def test_an_unwritable_log_is_ignored(tmp_path, capsys):
    with open_driver_log(tmp_path / "absent", CONFIG, Console()):
        logger.info("Training.")
    assert capsys.readouterr().err == "Training.\n"


def test_submitted_secrets_url_queries_and_truncated_secrets_are_redacted(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASS", "hidden-value-of-the-database")
    monkeypatch.setenv("MARL_SECRET_NAMES", "DB_PASS")
    with open_driver_log(tmp_path, CONFIG, Console(quiet=True)):
        logger.info("hidden-value-of-the-database https://user:a@hidden@example.test/find?key=hidden hidden-value-of")
    expected = "[redacted] https://[redacted]@example.test/find?[redacted] [redacted]\n"
    assert (tmp_path / "driver.log").read_text().endswith(expected)
