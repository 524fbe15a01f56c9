"""`marl serve`: runs the API in this process, and one Ray Serve application for each version of the team.

Serve's HTTP proxy is disabled. It would answer /-/routes without the API key, buffer request bodies of any size, and
make a call to a replica for every rejected request.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import ray

from cluster.planning.plan import Plan
from marl.config import Source
from marl.errors import UserError
from marl.reporting.console import Console
from serve.api.dispatcher import RequestDispatcher
from serve.api.middleware import read_api_key
from serve.api.routes import create_app
from serve.deployment.applications import DeployedVersion, start_ray_serve
from serve.http_server import SHUTDOWN_TIMEOUT_SECONDS, BackgroundServer, bind_socket, is_loopback, run_uvicorn

FOLLOW_INTERVAL_SECONDS = 2
POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class VersionCandidate:
    """The version that a served path holds at one point in time. Equal candidates need no new deployment."""

    version: str
    signature: Hashable
    """Changes when the path's contents do."""
    open_plan: Callable[[], contextlib.AbstractContextManager[Plan]] = field(compare=False)
    """The plan's temporary files exist until its context exits."""


class Server(BackgroundServer):
    """Serves `source` at `host` and `port`. The constructor returns once all replicas are running.

    `resolve_source` returns the version that a source currently holds.
    """

    def __init__(
        self,
        source: Source,
        resolve_source: Callable[[Source], VersionCandidate],
        host: str,
        port: int,
        console: Console,
    ) -> None:
        super().__init__()
        self._source = source
        self._resolve_source = resolve_source
        self._console = console
        self._update_lock = threading.Lock()
        api_key = read_api_key(required=not is_loopback(host))
        self._candidate = resolve_source(source)
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(bind_socket(host, [port]))
            url_host = f"[{host}]" if ":" in host else host
            self.url = f"http://{url_host}:{listener.getsockname()[1]}"
            self._plan_stack = stack.enter_context(contextlib.ExitStack())
            self._plan = self._plan_stack.enter_context(self._candidate.open_plan())
            self._applications = stack.enter_context(start_ray_serve(self._plan, self._wait_poll_interval))
            self._dispatcher = RequestDispatcher(self._applications.deploy_version(self._candidate.version, self._plan))
            # uvloop accepts only one connection per iteration, which delays the 429 responses under overload.
            self._event_loop = asyncio.SelectorEventLoop()
            app = create_app(self._dispatcher, api_key, self._reload_source)
            stack.enter_context(run_uvicorn(app, listener, self._event_loop))
            stack.callback(self._wait_for_update)
            self._exit_stack = stack.pop_all()

    @property
    def version(self) -> str:
        """The name of the version that receives new requests, such as `first@200`."""
        return self._dispatcher.deployed.version

    def roll_out(self, source: Source | None = None) -> str:
        """Deploy `source`, by default the current contents of the served path, and return the version then served.

        If the new version fails to start, this raises its error and the old version keeps serving.
        """
        with self._update_lock, contextlib.ExitStack() as plan_stack:
            if self._closing.is_set():
                return self.version
            source = source or self._source
            candidate = self._resolve_source(source)
            if candidate != self._candidate:
                plan = plan_stack.enter_context(candidate.open_plan())
                self._replace_version(candidate.version, plan)
                self._source = source
                self._candidate = candidate
                self._plan = plan
                self._plan_stack.close()
                self._plan_stack.push(plan_stack.pop_all())
                self._console.info(f"Serving {self.version}")
            return self.version

    def start_source_polling(self) -> None:
        """Start a thread that deploys each new version at the served path, such as a live run's checkpoints."""
        threading.Thread(target=self._poll_source, daemon=True).start()

    def _poll_source(self) -> None:
        """Reload whenever the served path changes, until the server closes. A version that fails is not retried."""
        last_seen = self._candidate
        while not self._closing.wait(FOLLOW_INTERVAL_SECONDS):
            # Either the path is being replaced at this moment, or the new version failed to start.
            with contextlib.suppress(UserError, OSError):
                candidate = self._resolve_source(self._source)
                if candidate != last_seen:
                    last_seen = candidate
                    self._reload_source()

    def _reload_source(self) -> str:
        """Call `roll_out` for /reload or --follow. Log any failure, and raise it as a one-line UserError."""
        try:
            return self.roll_out()
        except BaseException as error:  # torch raises a BaseException if a checkpoint is deleted while it is read.
            cause = (str(error).strip() or repr(error)).splitlines()[-1]
            message = f"Still serving {self.version}. {cause}"
            self._console.info(message)
            raise UserError(message) from None

    def _replace_version(self, version: str, plan: Plan) -> None:
        """Replace the deployed version: beside the old one if `serve.overlap` allows it, and otherwise after it."""
        previous = self._dispatcher.deployed
        if _can_overlap_versions(plan):
            self._switch_version(self._applications.deploy_version(version, plan))
            self._applications.delete_application(previous.application_name)
            return
        self._switch_version(None)
        self._applications.delete_application(previous.application_name)
        # If the old version also fails to restart, requests go to its deleted handle and fail instead of hanging.
        deployed = previous
        try:
            deployed = self._applications.deploy_version(version, plan)
        except Exception:
            deployed = self._applications.deploy_version(previous.version, self._plan)
            raise
        finally:
            self._switch_version(deployed)

    def _switch_version(self, deployed: DeployedVersion | None) -> None:
        """Run `RequestDispatcher.switch_version` on the API's event loop, and wait for it."""
        future = asyncio.run_coroutine_threadsafe(self._dispatcher.switch_version(deployed), self._event_loop)
        while not future.done():
            self._wait_poll_interval()

    def _wait_poll_interval(self) -> None:
        """Sleep for one poll interval. Raise UserError if the server is closing."""
        if self._closing.wait(POLL_INTERVAL_SECONDS):
            raise UserError("The deployment was aborted because the server is shutting down.")

    def _wait_for_update(self) -> None:
        """Wait for a `roll_out` in progress, which aborts at its next poll once the server is closing."""
        if self._update_lock.acquire(timeout=SHUTDOWN_TIMEOUT_SECONDS):
            self._update_lock.release()


def _can_overlap_versions(plan: Plan) -> bool:
    """Return `serve.overlap`, which defaults to whether the cluster has node roles or enough free GPUs for `plan`."""
    if plan.config.serve.overlap is not None:
        return plan.config.serve.overlap
    return plan.config.cluster.node_roles or ray.available_resources().get("GPU", 0) >= plan.placement.gpu_count
