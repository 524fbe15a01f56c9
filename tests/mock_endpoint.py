"""A mock OpenAI-compatible chat endpoint on loopback."""

import json

from tests.mock_server import MockServer, make_response

COMPLETIONS_PATH = "/v1/chat/completions"


def make_completion_response(text, finish_reason="stop"):
    """Return a chat completion response of `text`, with 100 prompt tokens (25 cached) and 7 reply tokens."""
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 25}}
    return make_response({"choices": [choice], "usage": usage})


class MockChatEndpoint(MockServer):
    """Serves chat completions. `generate_reply` maps a request body to the reply's text or to a complete response."""

    def __init__(self, generate_reply):
        super().__init__()
        self._generate_reply = generate_reply
        self.policy = {"model": "far", "endpoint": f"{self.url}/v1"}
        """The settings of a policy on this endpoint."""
        self.set_route(COMPLETIONS_PATH, self._handle_completion_request)

    @property
    def request_bodies(self):
        return [json.loads(body) for _, _, body, _ in self.request_log]

    def _handle_completion_request(self, handler):
        reply = self._generate_reply(json.loads(handler.body))
        send_response = make_completion_response(reply) if isinstance(reply, str) else reply
        send_response(handler)


def get_last_message(body):
    """Return the content of the last message in a request body."""
    return body["messages"][-1]["content"]
