"""The page of `marl serve` in a browser, against a mock of /v1/research."""

import asyncio
import contextlib
import json
import queue
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from serve.api.dispatcher import RequestDispatcher
from serve.api.routes import create_app
from serve.deployment.messages import build_workflow_result
from serve.http_server import bind_socket, run_uvicorn
from serve.pages import build_ask_page
from serve.serialization import serialize_episode, serialize_event
from tests.serve.api.test_routes import create_echo_version
from tests.serve.pages.browser import XSS_PAYLOAD, assert_payload_is_escaped, expect, open_page
from tests.serve.viewer.sample_runs import ROUND_NOTE, make_episode

API_KEY = "a key of sixteen or more characters"


class MockResearchServer(ThreadingHTTPServer):
    """Serves the page, records each POST request, and responds to it with what the test passes to `send_parts`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockResearchHandler)
        self.requests = []
        self.response_parts = queue.Queue()

    def send_parts(self, *parts):
        """Queue parts of a response: first its status, then chunks of its body, and finally None."""
        for part in parts:
            self.response_parts.put(part)


class MockResearchHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        html, headers = build_ask_page()
        self._start_response(200, headers | {"Content-Type": "text/html"})
        self.wfile.write(html.encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self._start_response(self.server.response_parts.get(timeout=60), {"Content-Type": "text/event-stream"})
        while chunk := self.server.response_parts.get(timeout=60):
            self.wfile.write(chunk)

    def _start_response(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture
def server():
    with MockResearchServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.send_parts(None)
        server.shutdown()


@pytest.fixture
def page(browser, server):
    with open_page(browser) as page:
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        yield page


def encode_sse(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\r\n\r\n".encode()


def encode_event(event):
    return encode_sse(serialize_event(event))


def submit_question(page, question):
    page.get_by_label("Question").fill(question)
    page.keyboard.press("Enter")


def test_events_render_as_they_arrive_and_html_is_escaped(page, server):
    episode = make_episode(XSS_PAYLOAD, f"日{XSS_PAYLOAD}", passage=XSS_PAYLOAD)
    first_turn, *middle_turns, last_turn = map(encode_event, episode.turns)
    split_index = last_turn.index("日".encode()) + 1  # This is inside a multi-byte character.
    page.get_by_label("Refine with MARINE").check()
    submit_question(page, XSS_PAYLOAD)
    tool_call = encode_event(episode.calls[0])
    server.send_parts(200, b": ping\n\n", first_turn, tool_call, *middle_turns, last_turn[:split_index])
    expect(page.locator(".role")).to_have_text(["system2", "system1", "system1"])
    expected_body = {"question": XSS_PAYLOAD, "stream": True, "refine": {"method": "marine"}}
    assert server.requests == [("/v1/research", expected_body)]
    passage = asdict(episode.calls[0].result[0])
    sources = [passage | {"id": url} for url in ("javascript:window.ran=1", "https://a.test/")]
    done = {"type": "done", "answer": episode.answer, "sources": sources, "trace": serialize_episode(episode)}
    server.send_parts(last_turn[split_index:], encode_event(ROUND_NOTE), encode_sse(done), None)
    expect(page.locator(".answer")).to_have_text(episode.answer)
    expect(page.locator(".reply").last).to_have_text(f"Answer:{episode.answer}")
    expect(page.locator("ins")).to_have_text("Ulm")
    assert page.eval_on_selector_all("a", "links => links.map(link => link.href)") == ["https://a.test/"]
    assert_payload_is_escaped(page, "p.message", "details.message", ".call", "#sources", ".answer")


def test_scroll_position_is_kept_when_events_arrive(page, server):
    episode = make_episode(passage="A line.\n" * 70)
    submit_question(page, "Why?")
    server.send_parts(200, *map(encode_event, episode.turns[:2]))
    scroll_box = page.locator(".message .scroll").first
    scroll_box.evaluate("box => { box.scrollTop = 50 }")
    server.send_parts(*map(encode_event, episode.turns[2:]))
    expect(page.locator(".event-row")).to_have_count(3)
    assert scroll_box.evaluate("box => box.scrollTop") == 50


def test_errors_are_displayed_and_escape_aborts_the_request(page, server):
    for status, body, expected_message in [
        (429, json.dumps({"error": {"message": "Too busy."}}).encode(), "Too busy."),
        (502, b"<html>", "The server responded with status 502."),
        (200, encode_sse({"type": "error", "message": "The search is down."}), "The search is down."),
        (200, b"data: {", "The connection closed before the answer arrived."),
    ]:
        server.send_parts(status, body, None)
        submit_question(page, "Why?")
        expect(page.locator(".error")).to_have_text(expected_message)
    server.send_parts(200, encode_event(make_episode().turns[0]))
    submit_question(page, "Why?")
    expect(page.locator(".turn")).to_have_count(1)
    with page.expect_event("requestfailed"):
        page.keyboard.press("Escape")
    expect(page.locator("#result")).to_have_text("Stopped.")
    assert server.requests[-1] == ("/v1/research", {"question": "Why?", "stream": True})


def test_empty_question_is_reported_and_a_double_click_asks_once(page, server):
    submit_question(page, " ")
    expect(page.locator(".error")).to_have_text("Type a question first.")
    page.get_by_label("Question").fill("Why?")
    page.get_by_role("button", name="Ask").dblclick()
    server.send_parts(200, encode_event(make_episode().turns[0]))
    expect(page.locator(".turn")).to_have_count(1)
    assert len(server.requests) == 1
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#result")).to_have_text("Stopped.")


def test_real_server_is_used_behind_its_key_and_reported_once_it_has_stopped(browser):
    async def stream_episode(request):
        results.append(build_workflow_result(make_episode(), request, {}))
        yield True, results[-1]

    results = []
    version = create_echo_version()
    version.handle.stream_episode = SimpleNamespace(options=lambda stream: SimpleNamespace(remote=stream_episode))
    app = create_app(RequestDispatcher(version), API_KEY)
    with open_page(browser, http_credentials={"username": "any", "password": API_KEY}) as page:
        with bind_socket("127.0.0.1", [0]) as listener, contextlib.closing(asyncio.new_event_loop()) as loop:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
            with run_uvicorn(app, listener, loop):
                assert httpx.get(url).status_code == 401
                page.goto(url)
                submit_question(page, "Why?")
                expect(page.locator(".answer")).to_have_text("Ulm")
        submit_question(page, "Why?")
        expect(page.locator(".error")).to_contain_text("Check that marl serve is running")
    assert {turn["message"] for turn in results[0].trace["turns"]} == {""}


def test_trace_is_json_serializable_and_omits_token_ids():
    trace = json.loads(json.dumps(serialize_episode(make_episode(notes=(ROUND_NOTE,)))))
    assert [trace[key][0]["type"] for key in ("turns", "calls", "notes")] == ["turn", "call", "note"]
    assert not {"prompt", "tokens", "logprobs"} & trace["turns"][0].keys()
