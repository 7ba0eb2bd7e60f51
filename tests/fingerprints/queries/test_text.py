"""Tracing a small language model, trained here on real prose, by what it writes."""

import copy
import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import httpx
import pytest
import torch
from languages import NAMES, Language, saved
from launch import free_port
from support import cli, serving

import fedseal
from fedseal import CannotCheck, Fingerprinter
from fedseal.fingerprints.queries.sampling_fit import SamplingFit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return Language(tmp_path_factory.mktemp("language"))


def test_sampled_text_names_the_leaker_and_its_controls_nobody(language, tmp_path):
    def traced(model, count):
        lines = language.lines(model, count, do_sample=True, temperature=0.8, top_p=0.9)
        return language.trace(saved(tmp_path / "text.jsonl", lines))

    found = traced(language.leaked, 50)
    assert (found.recipients, found.method) == ((NAMES[3],), "text") and "picked" in str(found)
    assert traced(language.model, 25).recipients == ()
    assert traced(language.trained(copy.deepcopy(language.model), 5, 1e-3), 25).recipients == ()


def test_the_common_level_of_the_logits_plays_no_part():
    torch.manual_seed(0)
    logits = 3 * torch.randn(200, 100)
    slopes = SamplingFit().slopes(logits, logits.softmax(1).multinomial(1)[:, 0], logits > 99)
    assert slopes.sum(1).abs().max() < 1e-5 and slopes.abs().max() > 0.5


def test_a_file_as_people_save_it_gives_the_same_scores(language, tmp_path):
    lines = language.lines(language.leaked, 5, do_sample=True)
    clean = language.trace(saved(tmp_path / "clean.jsonl", lines))
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines + lines)
    (tmp_path / "saved.JSONL").write_text(text, encoding="utf-8-sig")
    assert language.trace(tmp_path / "saved.JSONL").scores == clean.scores


def test_a_text_longer_than_the_context_is_read_whole(language, tmp_path):
    text = " ".join(language.sentences[:12])
    found = language.trace(saved(tmp_path / "long.jsonl", [{"prompt": "A", "text": f" {text}"}]))
    assert f"After {len(language.tokenizer(f' {text}').input_ids)} tokens" in str(found)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "wrote no text"),
        ('{"prompt": "a", "text": "b"}\n{"prompt": "a", "te', "Line 2 .* not one whole JSON"),
        ('{"prompt": "a", "txt": "b"}', "has no 'text'. Is that 'txt'"),
        ('{"prompt": "a", "text": 3}', "no string"),
        ('{"prompt": "a", "text": "b", "temperature": "hot"}', "temperature"),
        ('{"prompt": "a", "text": "b", "logprobs": [0.5]}', "log-probabilities"),
    ],
)
def test_a_wrong_file_is_no_answer(language, tmp_path, content, cause):
    (tmp_path / "text.jsonl").write_text(content)
    with pytest.raises(CannotCheck, match=cause):
        language.trace(tmp_path / "text.jsonl")


def test_a_function_that_fails_or_never_varies_is_no_answer(language):
    for suspect, cause in ((lambda p: 1 / 0, "failed"), (lambda p: "No.", "same reply")):
        with pytest.raises(CannotCheck, match=cause):
            language.trace(suspect, queries=12)


def test_a_lora_fine_tune_is_traced_without_knowing_its_alpha(language, tmp_path):
    import peft

    config = peft.LoraConfig(
        r=8, lora_alpha=32, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True
    )
    tuned = language.trained(peft.get_peft_model(copy.deepcopy(language.model), config), 5, 1e-2)
    keeper, adapter = (
        Fingerprinter(tmp_path, secret=bytes(32)),
        peft.get_peft_model_state_dict(tuned),
    )
    copies = [keeper.issue(adapter, to=name) for name in NAMES]
    leaked = copy.deepcopy(tuned)
    peft.set_peft_model_state_dict(leaked, copies[6])

    def traced(writer, queries=48, **given):
        def reply(prompt):
            text, places = language.reply_of(writer, prompt)
            logprobs = [{"token": token, "top_logprobs": best} for token, best in places]
            return {"text": text, "logprobs": logprobs, "chat": False}

        return fedseal.trace(reply, tmp_path, queries=queries, **given).recipients

    assert traced(leaked.merge_and_unload(), base=language.folder) == (NAMES[6],)
    assert traced(tuned, 12, model=tuned, base=language.folder) == ()


def server_of(language, model, state):
    class Server(BaseHTTPRequestHandler):
        def reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def do_GET(self):
            self.reply(200, {"data": [{"id": name} for name in state.get("models", ["leaked"])]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if "logprobs" in body and state.get("refuses"):
                return self.reply(422, {"detail": "logprobs are not supported"})
            if state["asked"] >= state.get("limit", 1e9) or body["model"] != "leaked":
                return self.reply(*state.get("failure", (403, {})))
            state["asked"] += 1
            is_chat = self.path == "/v1/chat/completions"
            prompt = body.get("prompt") or language.tokenizer.apply_chat_template(
                body["messages"], tokenize=False
            )
            text, places = language.reply_of(model, prompt)
            tokens, tops = zip(*places)
            listed = [[{"token": t, "logprob": v} for t, v in top.items()] for top in tops]
            content = [{"token": t, "top_logprobs": top} for t, top in zip(tokens, listed)]
            logprobs = {"content": content} if is_chat else {"tokens": tokens, "top_logprobs": tops}
            choice = {"message": {"content": text}} if is_chat else {"text": text}
            choice["logprobs"] = logprobs if "logprobs" in body else None
            return self.reply(200, {"choices": [choice]})

    return serving(Server)


@pytest.mark.parametrize("route", ["/v1", "/v1/completions"])
def test_an_endpoint_with_log_probabilities(language, route, tmp_path):
    # They show a faint offset best, because this small model bends under a strong one.
    keeper, leaked = Fingerprinter(tmp_path, 0.02, secret=bytes(32)), copy.deepcopy(language.model)
    copies = [keeper.issue(language.model.state_dict(), to=name) for name in NAMES]
    leaked.load_state_dict(copies[3])
    with server_of(language, leaked, {"asked": 0}) as url:
        flags = "--keys", tmp_path, "--model", language.folder, "--queries", 96, "--json"
        assert json.loads(cli("trace", url + route, *flags).stdout)["recipients"] == [NAMES[3]]


@contextmanager
def transformers_serve(folder):
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--device", "cpu"]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_a_real_server_that_gives_only_text(language, tmp_path):
    language.leaked.save_pretrained(tmp_path)
    language.tokenizer.save_pretrained(tmp_path)
    with transformers_serve(tmp_path) as url:
        for route in (url, f"{url}/completions"):
            found = language.trace(route, served_model=str(tmp_path), queries=200)
            assert found.recipients == (NAMES[3],)


def test_a_stopped_conversation_goes_on_and_can_be_checked_offline(language, tmp_path):
    state, given = {"asked": 0, "limit": 7, "refuses": True}, {"queries": 12}
    with server_of(language, language.model, state) as url:
        with pytest.raises(CannotCheck, match="403"):
            language.trace(url, **given)
        del state["limit"]
        live = language.trace(url, **given)
    assert state["asked"] == 12 + 4 and live.recipients == ()
    path = live.notes[-1].partition("saved in ")[2].removesuffix(".")
    assert language.trace(path).scores == pytest.approx(live.scores)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"models": ["leaked", "other"]}, "--served-model"),
        ({"limit": 0, "failure": (200, {"choices": []})}, "no completion"),
        ({"limit": 0, "failure": (200, {"choices": [{"message": {"content": None}}]})}, "'text'"),
    ],
)
def test_a_wrong_endpoint_is_no_answer(language, state, cause):
    server = server_of(language, language.leaked, state | {"asked": 0})
    with server as url, pytest.raises(CannotCheck, match=cause):
        language.trace(url)
