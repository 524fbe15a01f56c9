"""Extract text from downloaded documents in subprocesses, since an untrusted PDF can use unbounded time and memory."""

import asyncio
import contextlib
import json
import os
import queue
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from marl.data.readers.documents import DocumentType, extract_document
from marl.errors import BadCall, Outage, UserError
from marl.system.cpu import get_cpu_count
from marl.text.unicode import replace_surrogates

WORKER_MEMORY_BYTES = 2 * 2**30
MAX_WORKERS = 8
MAX_TITLE_CHARS = 300


class TextExtractor:
    """A pool of worker processes that start on demand and are reused. A worker that times out terminates itself."""

    def __init__(self) -> None:
        self._thread_pool = ThreadPoolExecutor(min(get_cpu_count(), MAX_WORKERS), "extraction")
        self._idle_workers: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    async def extract_text(
        self, data: bytes, document_type: DocumentType, charset: str | None, max_chars: int, timeout_seconds: float
    ) -> list[str]:
        """Return `[title, text]`, with at most `max_chars` of text. Raise `BadCall` if the document is unreadable."""
        header = json.dumps([len(data), document_type, charset, max_chars, timeout_seconds]).encode()
        return await asyncio.wrap_future(self._thread_pool.submit(self._send_request, header + b"\n" + data))

    def close(self) -> None:
        """Cancel queued requests, wait for running ones, and kill the workers."""
        self._thread_pool.shutdown(cancel_futures=True)
        while not self._idle_workers.empty():
            _kill_worker(self._idle_workers.get())

    def _send_request(self, request: bytes) -> list[str]:
        """Send `request` to an idle or new worker, and block until it responds."""
        try:
            worker = self._idle_workers.get_nowait()
        except queue.Empty:
            worker = _start_worker()
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(request)
            worker.stdin.flush()
        except BrokenPipeError:
            _kill_worker(worker)
            raise Outage("A text extraction process exited unexpectedly.") from None
        line = worker.stdout.readline()
        if not line:
            _kill_worker(worker)
            raise BadCall("The document is too large or too complex to read.")
        self._idle_workers.put(worker)
        response = json.loads(line)
        if isinstance(response, str):
            raise BadCall(f"The document is unreadable: {response}.")
        return response


def _start_worker() -> subprocess.Popen[bytes]:
    """Start a worker process and wait until it is ready."""
    worker = subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", f"from {__name__} import run_worker; run_worker()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Only the parent should receive Ctrl-C.
    )
    assert worker.stdout
    if not worker.stdout.readline():
        _kill_worker(worker)
        raise Outage("The text extraction process failed to start. See its error on stderr.")
    return worker


def _kill_worker(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()


def run_worker() -> None:
    """Serve requests from stdin until it closes.

    A request is a JSON header line followed by the document's bytes. A response is one JSON line: `[title, text]`,
    or an error message.
    """
    response_stream = sys.stdout
    sys.stdout = sys.stderr  # Output from libraries must not corrupt the responses.
    extract_document(b"<html><body><p>The first page loads the library.</p></body></html>", "html")
    with contextlib.suppress(ValueError):  # macOS rejects this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (WORKER_MEMORY_BYTES, WORKER_MEMORY_BYTES))
    print("ready", file=response_stream, flush=True)
    while header := sys.stdin.buffer.readline():
        byte_count, document_type, charset, max_chars, timeout_seconds = json.loads(header)
        data = sys.stdin.buffer.read(byte_count)
        signal.setitimer(signal.ITIMER_REAL, timeout_seconds)  # SIGALRM terminates the process.
        response = _handle_request(data, document_type, charset, max_chars)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(response), file=response_stream, flush=True)


def _handle_request(data: bytes, document_type: DocumentType, charset: str | None, max_chars: int) -> list[str] | str:
    """Return the truncated `[title, text]` of a document, or an error message."""
    if charset and document_type != "pdf":
        with contextlib.suppress(LookupError, ValueError):
            data = replace_surrogates(data.decode(charset, errors="replace")).encode()
    try:
        title, text = extract_document(data, document_type)
    except UserError as error:
        return str(error)
    return [title[:MAX_TITLE_CHARS], text[:max_chars]]
