"""Submits, follows and stops jobs through the Ray Jobs API."""

import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
import ray
from ray.job_submission import JobSubmissionClient

from cluster.jobs.working_directory import JOB_CONFIG_FILE, build_working_directory
from cluster.runtime.connection import silence_job_client_logs
from marl.config import Config
from marl.errors import UserError
from marl.reporting.driver_log import SECRET_NAMES_VARIABLE
from marl.system.event_loop import run_blocking

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
STOP_TIMEOUT_SECONDS = 600
"""The time that a stopped job has to save a checkpoint. Ray's default is 3 s."""


@dataclass(frozen=True)
class Job:
    """A submitted job on the cluster whose Jobs API is at `address`."""

    id: str
    address: str

    def state(self) -> str:
        """Return PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED."""
        return str(self._fetch_info().status.value)

    def logs(self) -> str:
        """Return the job's output so far."""
        with open_jobs_client(self.address) as client:
            return str(client.get_job_logs(self.id))

    def wait(self, show: Callable[[str], Any] | None = None) -> int:
        """Wait for the job to end, and return its exit code. `show` receives its output, from the beginning."""
        self._fetch_info()  # Raise for an unknown job here, without the hint below that it may still be running.
        try:
            if show:
                run_blocking(self._stream_logs(show))
            info = self._fetch_info()
            while not info.status.is_terminal():
                time.sleep(0.5)
                info = self._fetch_info()
        except UserError as error:
            follow_command = f"marl submit --address {self.address} --follow {self.id}"
            raise UserError(f"{error} The job may still be running. To follow it: {follow_command}") from None
        if info.status.value == "FAILED" and not info.driver_exit_code:
            raise UserError(f"The job {self.id} failed. {info.message}")
        return 143 if info.status.value == "STOPPED" else int(info.driver_exit_code or 0)

    def stop(self) -> None:
        """Stop the job, and wait until it has saved a checkpoint and exited."""
        with open_jobs_client(self.address) as client:
            client.stop_job(self.id)
        self.wait()

    async def _stream_logs(self, on_output: Callable[[str], Any]) -> None:
        with open_jobs_client(self.address) as client:
            async for text in client.tail_job_logs(self.id):
                on_output(text)

    def _fetch_info(self) -> Any:
        with open_jobs_client(self.address) as client:
            return client.get_job_info(self.id)


def resolve_jobs_address(address: str | None) -> str:
    """Return the Jobs API's URL from `address`, RAY_API_SERVER_ADDRESS, RAY_ADDRESS or the default, in that order."""
    if not address:
        candidates = (os.environ.get(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"))
        address = next((candidate for candidate in candidates if candidate.startswith("http")), DEFAULT_ADDRESS)
    return address if "://" in address else f"http://{address}"


def submit_job(config: Config, address: str, secrets: Iterable[str], include: Iterable[str | Path]) -> Job:
    """Submit a training job. `secrets` names environment variables to pass, and `include` extra paths to upload."""
    environment = {name: _read_secret(name) for name in secrets}
    environment[SECRET_NAMES_VARIABLE] = ",".join(environment)
    environment.setdefault("RAY_JOB_STOP_WAIT_TIME_S", str(STOP_TIMEOUT_SECONDS))
    with tempfile.TemporaryDirectory(prefix="marl-job-") as working_directory:
        build_working_directory(config, include, Path(working_directory))
        with open_jobs_client(address) as client:
            job_id = client.submit_job(
                entrypoint=f"python -m cluster.jobs.entrypoint {JOB_CONFIG_FILE}",
                runtime_env={"working_dir": working_directory, "env_vars": environment},
                metadata={"marl_run": str(config.run.dir)},
            )
    return Job(job_id, address)


def list_jobs(address: str) -> list[dict[str, Any]]:
    """Return the `id`, `state` and `run` of each training job on the cluster, oldest first."""
    with open_jobs_client(address) as client:
        jobs = [job for job in client.list_jobs() if "marl_run" in (job.metadata or {})]
    jobs.sort(key=lambda job: job.start_time or 0)
    return [{"id": job.submission_id, "state": job.status.value, "run": job.metadata["marl_run"]} for job in jobs]


def run_remote_command(address: str, command: str) -> str:
    """Run a short `marl` command on the cluster, which has the run directory, and return its last line of output."""
    with open_jobs_client(address) as client:
        job = Job(client.submit_job(entrypoint=f"python -m marl {command}"), address)
        exit_code = job.wait()
        last_line = job.logs().strip().rpartition("\n")[2]
        client.delete_job(job.id)
    if exit_code:
        raise UserError(last_line.removeprefix("marl: "))
    return last_line


@contextlib.contextmanager
def open_jobs_client(address: str) -> Iterator[Any]:
    """Yield a Jobs API client, which sends Ray's token automatically. Its errors in the block become UserError."""
    silence_job_client_logs()
    try:
        # Without this variable, RAY_ADDRESS would take precedence over the argument.
        with mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=address):
            client = JobSubmissionClient(address)
        yield client
    except ray.exceptions.AuthenticationError:
        hint = "Put it in RAY_AUTH_TOKEN or ~/.ray/auth_token. If the cluster has none, set RAY_AUTH_MODE=disabled."
        raise UserError(f"The cluster at {address} requires a valid token. {hint}") from None
    except (OSError, aiohttp.ClientError):
        raise UserError(f"Cannot reach Ray's Jobs API at {address}. Set its address with --address.") from None
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[-1]
        raise UserError(f"The cluster at {address} rejected the request: {reason}") from None


def _read_secret(name: str) -> str:
    """Return the environment variable `name`, or raise UserError if it cannot be passed to a job unchanged."""
    if not re.fullmatch(r"\w+", name):  # `name` may be the secret itself, so the message omits it.
        raise UserError("--secret takes the name of an environment variable, and not its value.")
    if name not in os.environ:
        raise UserError(f"--secret names the environment variable {name}, which is not set. Set it before submitting.")
    value = os.environ[name]
    if os.path.expandvars(value) != value or re.search(r"\$\{\w+\}", value):
        raise UserError(f"Ray would expand the $ in {name}'s value as a variable. Set {name} on the nodes instead.")
    return value
