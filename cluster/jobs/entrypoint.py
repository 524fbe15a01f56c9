"""The entrypoint of a submitted job. It runs `marl train`, and restarts it if a signal kills it.

Usage: python -m cluster.jobs.entrypoint CONFIG_FILE
"""

import signal
import subprocess
import sys
from typing import Any

from cluster.runtime.failures import RestartLimiter
from marl.config import load_config
from marl.runs.run_directory import RunDirectory


def main(config_path: str) -> int:
    """Train with the config at `config_path`, and return the driver's last exit code."""
    run = RunDirectory(str(load_config(config_path).run.dir))
    restart_limiter = RestartLimiter(run.get_checkpoint_step)
    is_stopping = False

    def handle_stop_signal(*_: Any) -> None:
        """Disable restarts. Ray also signals the driver, which saves a checkpoint before it exits."""
        nonlocal is_stopping
        is_stopping = True

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, handle_stop_signal)
    while True:
        return_code = subprocess.call([sys.executable, "-m", "marl", "train", config_path])
        if return_code >= 0:
            return return_code
        fatal_signal = -return_code
        if is_stopping or restart_limiter.record_failure():
            return 128 + fatal_signal
        print(f"The driver was killed by {signal.Signals(fatal_signal).name}. Starting it again.", flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
