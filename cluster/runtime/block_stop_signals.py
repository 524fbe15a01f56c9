"""Runs `ray start` so that the node survives SIGTERM and SIGHUP, while the driver saves. SIGKILL ends the node.

Usage: python -m cluster.runtime.block_stop_signals ray start --block ...
"""

import os
import signal
import sys

from actors.worker_signals import STOP_SIGNALS, build_hook_environment

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # The command and its descendants inherit the mask.
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | build_hook_environment())
