"""Run Python code under bubblewrap: a new process for each call, with resource limits and no network or host files."""

import asyncio
import contextlib
import os
import shlex
import shutil
import site
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from marl.errors import Outage, UserError
from marl.system.cpu import get_cpu_count
from marl.system.memfd import create_memfd
from marl.text.unicode import replace_surrogates
from marl.tools.sandbox.monitor import ExecutionResult, monitor_process
from marl.tools.sandbox.seccomp import build_memory_filter

MIB = 2**20
NOBODY_ID = 65534
"""The user and group ID of `nobody`."""
MAX_PROCESSES = 16
"""Threads count as processes."""
SCRATCH_BYTES = 64 * MIB
SYSTEM_PATHS = (
    "/bin",
    "/lib",
    "/lib64",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/etc/ld.so.cache",
    "/etc/alternatives",
)
"""Host paths that are mounted read-only in the sandbox."""
SCRIPT_PATH = "/main.py"
STARTUP_TIMEOUT_SECONDS = 30


class Sandbox:
    """Run one program per CPU core at a time. Other programs queue, and their timeout starts when they do.

    Args:
        timeout_seconds: The time limit of a program.
        memory_mib: The limit on the memory of all its processes together, and on the address space of each.
        max_output_bytes: The limit on its standard output and standard error together.

    Raises:
        UserError: If this machine cannot run the sandbox.
    """

    def __init__(self, timeout_seconds: float = 10, memory_mib: int = 1024, max_output_bytes: int = 4 * MIB) -> None:
        bwrap_path = shutil.which("bwrap") if sys.platform == "linux" else None
        if not bwrap_path:
            raise UserError("Running a model's code needs Linux and bubblewrap: apt-get install bubblewrap.")
        self._timeout_seconds = timeout_seconds
        self._max_output_bytes = max_output_bytes
        self._max_memory_bytes = memory_mib * MIB
        self._python_path = Path(sys.executable).resolve()
        launcher, mount_sources = _build_unprivileged_launcher(_list_python_directories(self._python_path))
        isolation_flags = _build_isolation_flags(mount_sources, _supports_tmpfs_size(bwrap_path))
        self._bwrap_command = [*launcher, bwrap_path, *isolation_flags]
        limits = f"--as={memory_mib * MIB} --nproc={MAX_PROCESSES} --fsize={SCRATCH_BYTES} --nofile=64 --core=0"
        # choom makes the kernel kill these processes first when the machine runs out of memory.
        self._python_command = ["choom", "-n", "1000", "--", "prlimit", *limits.split()]
        self._python_command += [str(self._python_path), "-u", SCRIPT_PATH]
        self._thread_pool = ThreadPoolExecutor(get_cpu_count(), "sandbox")
        self._validate_startup()

    async def run(self, code: str, stdin: str = "", as_first_process: bool = False) -> ExecutionResult:
        """Run `code` and return its result, also if it fails. Raise `Outage` only if the sandbox fails to start.

        With `as_first_process`, no process of bubblewrap's is in the sandbox. The children of `code` could otherwise
        read its stdin, and change its exit code, through that process.
        """
        flags = ["--as-pid-1"] if as_first_process else []
        future = self._thread_pool.submit(self._run_code, code, stdin, self._timeout_seconds, flags)
        return await asyncio.wrap_future(future)

    def _validate_startup(self) -> None:
        """Raise `UserError` if an empty program does not run."""
        hint = "It needs user namespaces: see docs/tools.md."
        try:
            result = self._run_code("", "", STARTUP_TIMEOUT_SECONDS, [])
        except Outage as outage:
            raise UserError(f"{outage} {hint}") from None
        if result.exit_code:
            raise UserError(f"Python failed to start in the sandbox: {_get_last_line(result.output)}. {hint}")

    def _run_code(self, code: str, stdin: str, timeout_seconds: float, flags: list[str]) -> ExecutionResult:
        """Run `code` in a new sandbox and block until it exits."""
        try:
            with (
                _open_memory_file(code) as script_file,
                _open_memory_file(stdin) as stdin_file,
                _open_memory_file("") as status_file,
                _open_memory_file(build_memory_filter()) as seccomp_file,
            ):
                file_flags = ["--file", str(script_file.fileno()), SCRIPT_PATH]
                file_flags += ["--json-status-fd", str(status_file.fileno())]
                file_flags += ["--seccomp", str(seccomp_file.fileno())]
                with subprocess.Popen(
                    [*self._bwrap_command, *flags, *file_flags, "--remount-ro", "/", "--", *self._python_command],
                    stdin=stdin_file,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=(script_file.fileno(), status_file.fileno(), seccomp_file.fileno()),
                    env=_build_environment(self._python_path),
                    cwd="/",
                    start_new_session=True,
                ) as process:
                    _transfer_output_pipes(process)
                    result = monitor_process(process, timeout_seconds, self._max_output_bytes, self._max_memory_bytes)
                status_file.seek(0)
                has_started = result.exit_code < 0 or b"exit-code" in status_file.read()
        except OSError as error:
            raise Outage(f"The sandbox failed to start: {error}.") from None
        if not has_started:
            raise Outage(f"The sandbox failed to start: {_get_last_line(result.output)}.")
        return result


def _transfer_output_pipes(process: subprocess.Popen[bytes]) -> None:
    """Under root, make `nobody` the owner of the pipes, or the program could not open /dev/stdout."""
    assert process.stdout and process.stderr
    if os.geteuid() == 0:
        for stream in (process.stdout, process.stderr):
            os.fchown(stream.fileno(), NOBODY_ID, NOBODY_ID)


def _list_site_packages() -> list[str]:
    """Return the accessible site-packages directories, with the user's first if it is enabled."""
    user_directories = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [directory for directory in (*user_directories, *site.getsitepackages()) if os.access(directory, os.X_OK)]


def _list_python_directories(python_path: Path) -> list[Path]:
    """Return the directories to mount for the interpreter and its libraries, without nested or system directories.

    The whole installation prefix is not mounted, because it may contain a project or a pip.conf.
    """
    library_directories = [python_path.parent.parent / name for name in ("lib", "lib64")]
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    directories = {python_path.parent, *library_directories, stdlib_directory, *map(Path, _list_site_packages())}
    system_paths = set(map(Path, SYSTEM_PATHS))
    mounted_paths = directories | system_paths
    return sorted(
        path for path in directories - system_paths if path.is_dir() and not mounted_paths & set(path.parents)
    )


def _build_unprivileged_launcher(directories: list[Path]) -> tuple[list[str], dict[Path, str]]:
    """Return a command prefix that drops root privileges, and the path at which bubblewrap then finds each directory.

    The kernel does not enforce process limits for root. For any other user, the prefix is empty.
    """
    mount_sources = {directory: str(directory.resolve()) for directory in directories}
    if os.geteuid() != 0:
        return [], mount_sources
    launcher = ["setpriv", f"--reuid={NOBODY_ID}", f"--regid={NOBODY_ID}", "--clear-groups"]
    private_directories = [directory for directory in directories if not _is_world_reachable(directory)]
    if not private_directories:
        return launcher, mount_sources
    # Bind directories such as those under /root to paths that `nobody` can reach, in a private mount namespace.
    commands = ["mount -n -t tmpfs tmpfs /run"]
    for index, directory in enumerate(private_directories):
        mount_sources[directory] = f"/run/{index}"
        commands.append(f"mount -n --bind -o X-mount.mkdir {shlex.quote(str(directory))} {mount_sources[directory]}")
    script = " && ".join([*commands, 'exec "$@"'])
    return ["unshare", "--mount", "sh", "-c", script, "sh", *launcher], mount_sources


def _is_world_reachable(directory: Path) -> bool:
    """Return whether every user may traverse all parents of `directory`."""
    return all(parent.stat().st_mode & stat.S_IXOTH for parent in directory.resolve().parents)


def _supports_tmpfs_size(bwrap_path: str) -> bool:
    """Return whether bubblewrap is 0.8 or later. Ubuntu 22.04 has 0.6, which cannot limit the size of a tmpfs."""
    return b"--disable-userns" in subprocess.run([bwrap_path, "--help"], capture_output=True, check=False).stdout


def _build_isolation_flags(mount_sources: dict[Path, str], supports_tmpfs_size: bool) -> list[str]:
    """Return bubblewrap's namespace and mount flags. Scratch space is writable only if its size can be limited."""
    flags = "--unshare-all --unshare-user --die-with-parent --hostname sandbox --proc /proc --dev /dev --dir /tmp"
    if supports_tmpfs_size:
        flags += f" --disable-userns --size {SCRATCH_BYTES} --tmpfs /dev/shm --size {SCRATCH_BYTES} --tmpfs /tmp"
    mount_flags = []
    for path in SYSTEM_PATHS:
        mount_flags += ["--ro-bind-try", path, path]
    for directory, source in mount_sources.items():
        mount_flags += ["--ro-bind", source, str(directory)]
    return [*flags.split(), *mount_flags, "--remount-ro", "/dev", "--chdir", "/tmp"]


def _build_environment(python_path: Path) -> dict[str, str]:
    """Return the sandbox's environment variables. None are inherited from this process."""
    return {
        "PATH": f"{python_path.parent}:/usr/bin:/bin",
        "HOME": "/tmp",
        "PYTHONPATH": os.pathsep.join([sysconfig.get_path("stdlib"), *_list_site_packages()]),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        # One thread or malloc arena per core would exhaust the process and memory limits.
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"),
    }


@contextlib.contextmanager
def _open_memory_file(content: str | bytes) -> Iterator[IO[bytes]]:
    """Yield an anonymous in-memory file that contains `content`, positioned at its start."""
    with os.fdopen(create_memfd("sandbox"), "w+b") as file:
        file.write(replace_surrogates(content).encode() if isinstance(content, str) else content)
        file.seek(0)
        yield file


def _get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].rstrip(".")
