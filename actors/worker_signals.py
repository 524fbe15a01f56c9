"""Keeps Ray's workers alive through SIGTERM and SIGHUP, so that the driver can save a checkpoint.

systemd and Slurm signal every process of a command at once. The driver stops the workers when it is done.
"""

import os
import signal
import sysconfig
from pathlib import Path

from ray._private import ray_constants, utils

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def build_hook_environment() -> dict[str, str]:
    """Return the environment variables with which a Ray node runs `ignore_stop_signals` in each of its workers."""
    environment = {ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.{ignore_stop_signals.__name__}"}
    source_root = str(Path(__file__).parents[1])
    if source_root != sysconfig.get_path("purelib"):  # The hook runs before a worker has the driver's import path.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), source_root]))
    return environment


def ignore_stop_signals() -> None:
    """Make this worker ignore `STOP_SIGNALS`, which it has inherited as blocked. Ray calls this in the main thread.

    Subprocesses would inherit a blocked or an ignored signal, and a tool or a reward could then not terminate its own.
    """
    utils.set_sigterm_handler = lambda _: None  # Ray would next install a handler that exits.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
        signal.siginterrupt(signal_number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.register_at_fork(after_in_child=_restore_default_handlers)


def _restore_default_handlers() -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)
