"""What is sent to a language model's server, and what is done when it refuses or is slow."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from support import serving

from fedseal import CannotCheck
from fedseal.suspects import connection
from fedseal.suspects.connection import RATE_LIMIT_PAUSES, Connection
from fedseal.suspects.kinds import TextServer
from fedseal.suspects.opening import open_suspect
from fedseal.suspects.text import Completion, completion_of
from fedseal.suspects.text_endpoint import PromptForm, TextEndpoint

UNOFFICIAL = {"repetition_penalty", "repeat_penalty", "dry_multiplier"}


@contextmanager
def endpoint(refusal=lambda body: None, message=None, timeout=30):
    """`refusal` gives a request's status and error, or nothing to let it through."""
    bodies = []

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, error = refusal(bodies[-1]) or (200, None)
            choice = {"message": message or {"content": "Yes."}}
            reply = {"choices": [choice], "usage": {"prompt_tokens": 9}, "error": error}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with serving(Server) as url:
        form = PromptForm(is_chat=True, system="Be brief.", max_tokens=32)
        yield TextEndpoint(Connection(f"{url}/v1", timeout), form, "leaked"), bodies


@pytest.mark.parametrize(
    ("path", "is_text"),
    [
        ("/v2/abc123/openai/v1", True),
        ("/v2/models/abc/openai/v1/chat/completions", True),
        ("/v1?next=/v2/models/net", True),
        ("/v2/models/net/", False),
        ("/team/v2/models/net/versions/3/infer?trace=1", False),
    ],
)
def test_the_protocol_is_told_by_the_end_of_the_path(path, is_text):
    assert isinstance(open_suspect(f"http://127.0.0.1{path}"), TextServer) == is_text


def test_no_setting_is_left_to_the_server():
    with endpoint() as (ask, bodies):
        reply = ask("Why?")
    (body,) = bodies
    assert [message["content"] for message in body["messages"]] == ["Be brief.", "Why?"]
    assert body["repetition_penalty"] == body["repeat_penalty"] == 1 and body["top_logprobs"] == 20
    assert body["temperature"] == body["frequency_penalty"] == body["presence_penalty"] == 0
    assert (reply.system, reply.prompt_tokens, reply.temperature) == ("Be brief.", 9, 0)


def test_only_what_an_error_names_is_given_up():
    def refusal(body):
        if "max_tokens" in body:
            return 400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        if body["top_logprobs"] > 5:
            return 400, "top_logprobs must be at most 5"
        if body["messages"][0]["role"] == "system":
            return 400, "System role not supported"
        return None

    with endpoint(refusal) as (ask, bodies):
        assert ask("Why?").system is None and ask("How?").temperature == 0
    last = bodies[-1]
    assert (len(bodies), last["max_completion_tokens"], last["top_logprobs"]) == (5, 32, 5)
    assert last.keys() >= UNOFFICIAL


def test_a_server_that_does_not_say_why_keeps_its_log_probabilities():
    with endpoint(lambda body: UNOFFICIAL & body.keys() and (422, "Bad.")) as (ask, bodies):
        ask("Why?")
    assert len(bodies) == 2 and bodies[-1]["top_logprobs"] == 20


def test_a_refusal_of_all_settings_or_of_a_later_prompt_is_reported():
    refusing = endpoint(lambda _: (400, "No such model."))
    with refusing as (ask, _), pytest.raises(CannotCheck, match="No such model"):
        ask("Why?")
    with endpoint(lambda body: "Rude" in str(body) and (400, "Filtered.")) as (ask, bodies):
        ask("Why?")
        with pytest.raises(CannotCheck, match="Filtered"):
            ask("Rude words.")
        ask("Why?")
    assert len(bodies) == 3 and bodies[0] == bodies[2]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
def test_reasoning_is_kept(field, content):
    with endpoint(message={field: "Let me see"} | content) as (ask, _):
        reply = ask("Why?")
    assert (reply.reasoning, reply.text) == ("Let me see", "")


def test_a_logged_request_s_settings_for_reasoning_are_not_taken_for_text():
    line = {"prompt": "Why?", "text": "Yes.", "reasoning": {"effort": "low"}}
    assert completion_of(line) == Completion("Why?", "Yes.")


def test_a_saved_reply_is_asked_for_again_as_it_was_then():
    with endpoint() as (ask, bodies):
        ask(Completion("Why?", "Yes.", 0, True))
    assert bodies[0]["max_tokens"] == 16 and len(bodies[0]["messages"]) == 1


def test_a_rate_limit_is_waited_out_for_two_minutes(monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=connection.time.monotonic)
    monkeypatch.setattr(connection, "time", clock)
    monkeypatch.setattr(connection, "RATE_LIMIT_PAUSES", RATE_LIMIT_PAUSES)
    with endpoint(lambda _: sum(pauses) < 61 and (429, "Slow down.")) as (ask, _):
        assert ask("Why?").text == "Yes."
    pauses.clear()
    refusing = endpoint(lambda _: (429, "No credit."))
    with refusing as (ask, _), pytest.raises(CannotCheck, match=r"429.*No credit"):
        ask("Why?")
    assert sum(pauses) == 120


def test_a_request_that_timed_out_is_sent_again():
    asked_again = threading.Event()

    def stall_at_first(_):
        if len(bodies) > 1:
            asked_again.set()
        asked_again.wait()

    with endpoint(stall_at_first, timeout=1) as (ask, bodies):
        assert ask("Why?").text == "Yes." and len(bodies) > 1
