"""Saved answers count only for the suspect that gave them, and save its queries."""

import itertools
import json
import os
import shutil

import pytest
from answering import STORED, classifier, examples, served, written_by
from support import cli

import fedseal
from fedseal import CannotCheck
from fedseal.suspects.transcripts.answer_kinds import SCORES, TEXTS
from fedseal.suspects.transcripts.transcript import Transcript


class Tracer:
    """A copy of a stored keeper, with what it takes to trace one kind of answer."""

    def __init__(self, kind, folder):
        is_text = kind == "text"
        self.keys = folder / "keys"
        shutil.copytree(STORED / ("language-keys" if is_text else "classifier-keys"), self.keys)
        self.route = "/v1" if is_text else "/v2/models/m"
        self.file = folder / ("replies.jsonl" if is_text else "scores")
        self.model = STORED / "language-south" if is_text else classifier()
        self.options = {} if is_text else {"examples": examples()}
        self.stop, self.cap = (16, 24) if is_text else (96, 125)

    def trace(self, suspect, **more):
        options = self.options | {"model": self.model, "queries": self.cap} | more
        return fedseal.trace(suspect, self.keys, **options)

    def ask(self, server, **more):
        return self.trace(server.root + self.route, **more)

    def interrupt(self, server, **more):
        server.limit = self.stop
        with pytest.raises(CannotCheck, match="403"):
            self.ask(server, **more)
        server.limit, server.asked = None, 0

    def copy_stored(self, version):
        for stored in (STORED.parents[1] / version / "answers").glob(f"{self.file.name}*"):
            copy = shutil.copytree if stored.is_dir() else shutil.copy
            copy(stored, self.file.with_name(stored.name))


@pytest.fixture(params=["text", "scores"])
def tracer(request, tmp_path):
    return Tracer(request.param, tmp_path)


@pytest.fixture
def text(tmp_path):
    return Tracer("text", tmp_path)


def content(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return b"".join(file.read_bytes() for file in files if file.is_file())


def test_another_suspects_answers_are_refused_and_left_whole(tracer):
    with served("north") as first, served("south") as second:
        assert tracer.ask(first, answers=tracer.file).recipients == ("north",)
        before = content(tracer.file)
        with pytest.raises(CannotCheck, match=f"another suspect, at {first.root}"):
            tracer.ask(second, answers=tracer.file)
        assert second.asked == 0 and content(tracer.file) == before
        assert tracer.ask(second).recipients == ("south",)
        assert f"from {first.root}" in str(tracer.trace(tracer.file))


@pytest.mark.parametrize("coarse", [False, True], ids=["precise", "labels or bare text"])
def test_an_address_that_now_serves_another_copy_is_noticed(tracer, coarse):
    with served("north", coarse=coarse) as server:
        tracer.interrupt(server, answers=tracer.file)
        tracer.interrupt(server)
        (stopped,) = (tracer.keys / "answers").glob(f"*-1{tracer.file.suffix}")
        before, server.copy = content(stopped), "south"
        with pytest.raises(CannotCheck, match="no longer answers"):
            tracer.ask(server, answers=tracer.file)
        found = tracer.ask(server)
    assert "north" not in found.recipients and (coarse or found.recipients == ("south",))
    assert content(stopped) == before and f"-2{tracer.file.suffix}." in str(found)


@pytest.mark.parametrize("coarse", [False, True], ids=["precise", "labels or bare text"])
def test_going_on_saves_the_paid_queries(tracer, coarse):
    with served("north", coarse=coarse) as server:
        tracer.interrupt(server)
        found = tracer.ask(server)
    repeats = tracer.stop // 2 if coarse else 4
    assert server.asked == tracer.cap - tracer.stop + repeats
    assert coarse or found.recipients == ("north",)


def test_another_served_model_is_another_suspect(text):
    with served("north") as server:
        text.interrupt(server, answers=text.file)
        server.name = "second"
        for options in ({}, {"served_model": "third"}):
            with pytest.raises(CannotCheck, match=r"another suspect.*'served'"):
                text.ask(server, answers=text.file, **options)
        assert server.asked == 0
        again = f"{server.root}/v1/completions"
        assert text.trace(again, answers=text.file, served_model="served").recipients == ("north",)


def test_functions_are_told_apart_by_their_answers(text):
    counter = itertools.count()
    text.trace(lambda prompt: written_by("north", prompt), answers=text.file)
    for other in (lambda prompt: written_by("south", prompt), lambda _: f"and {next(counter)}"):
        with pytest.raises(CannotCheck, match="no longer answers"):
            text.trace(other, answers=text.file)


@pytest.mark.parametrize(
    "change",
    [lambda s: (s + 60 * (s == s.amax(1, True))).double().softmax(1), lambda s: s.double() + 1e4],
    ids=["saturated", "far from 0"],
)
def test_scores_that_differ_only_slightly_are_told_apart(tmp_path, change):
    tracer = Tracer("scores", tmp_path)
    north = classifier("north")
    tracer.trace(lambda rows: change(north(rows)), answers=tracer.file, queries=32)
    with pytest.raises(CannotCheck, match="no longer answers"):
        tracer.trace(lambda rows: change(1.05 * north(rows)), answers=tracer.file)


def test_a_claim_is_not_made_from_an_earlier_models_answers(text, tmp_path):
    claim, flags = tmp_path / "leak.claim", ["--model", text.model, "--queries", 48]
    with served("north") as server:
        text.interrupt(server)
        server.copy, url = "south", server.root + text.route
        cli("claim", url, "--keys", text.keys, "--out", claim, *flags)
        found = json.loads(cli("judge", claim, "--suspect", url, "--json", *flags).stdout)
    assert found["recipients"] == ["south"]


def test_no_credential_is_saved(tracer, monkeypatch):
    monkeypatch.setenv("FEDSEAL_TOKEN", "hidden-token")
    with served("north") as server:
        url = f"{server.root}/hidden-path{tracer.route}?key=hidden-query"
        tracer.trace(url.replace("://", "://hidden-user:hidden-password@"))
    assert server.root.encode() in content(tracer.keys) and b"hidden" not in content(tracer.keys)


def test_supplied_prompts_do_not_pass_for_random_ones_later(text):
    prompts = [f"{word} and {word}" for word in ("balaro", "demero", "kiniro", "losoro", "muturo")]
    with served("north") as server:
        text.ask(server, answers=text.file, examples=prompts[:3])
        text.ask(server, answers=text.file, examples=prompts[::-1])
        asked = [json.loads(line)["prompt"] for line in text.file.read_text().splitlines()]
        assert sorted(asked) == prompts
        found = text.ask(server, answers=text.file, queries=48)
    assert found.recipients == ("north",) and not found.conclusive and "picked" in str(found)


@pytest.mark.parametrize("cut", [1, 40], ids=["the line's end", "half a line"])
def test_a_kill_while_writing_loses_no_earlier_reply(text, cut):
    with served("north") as server:
        text.interrupt(server, answers=text.file)
        before = text.file.read_bytes()
        text.file.write_bytes(before[:-cut])
        assert text.ask(server, answers=text.file).recipients == ("north",)
    assert text.file.read_bytes().startswith(before)
    assert len([json.loads(line) for line in text.file.read_text().splitlines()]) == text.cap


def test_two_traces_do_not_write_to_one_place(tracer):
    def start_another(*_):
        tracer.ask(server, answers=tracer.file)

    with served("north") as server, pytest.raises(CannotCheck, match="Another trace"):
        tracer.ask(server, answers=tracer.file, progress=start_another)
    assert tracer.trace(tracer.file).recipients == ("north",)


def test_a_file_of_two_suspects_text_is_refused(text, tmp_path):
    text.copy_stored("v3")
    with served("south") as server:
        text.ask(server, answers=tmp_path / "other.jsonl")
    text.file.write_bytes(text.file.read_bytes() + (tmp_path / "other.jsonl").read_bytes())
    with pytest.raises(CannotCheck, match="mixes the answers of two suspects"):
        text.trace(text.file)


def test_a_path_that_cannot_hold_the_answers_costs_no_query(tracer, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with served("north") as server:
        for path in (tmp_path / "notes.txt", tmp_path / "notes.txt" / tracer.file.name):
            with pytest.raises(fedseal.FedsealError, match=r"notes\.txt"):
                tracer.ask(server, answers=path)
    assert server.asked == 0


def test_answers_are_saved_although_the_keeper_is_read_only(tracer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    access = os.access  # the tests may run as root, who can write anywhere
    monkeypatch.setattr(os, "access", lambda p, *a, **k: p != tracer.keys and access(p, *a, **k))
    with served("north") as server:
        tracer.interrupt(server)
        assert str(tmp_path / "state" / "fedseal" / "answers") in str(tracer.ask(server))
    assert server.asked < tracer.stop and not (tracer.keys / "answers").exists()


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_stored_answers_open_whole(tracer, version):
    tracer.copy_stored(version)
    assert tracer.trace(tracer.file).recipients == ("north",)
    kind = TEXTS if tracer.file.suffix else SCORES
    saved = Transcript(kind, tracer.file)
    assert len(saved) == (11 if kind is TEXTS else 96)
    assert bool(saved.saved_origin) == (version == "v3")


def test_answers_that_name_no_suspect_go_on_only_with_the_one_that_repeats_them(tracer):
    tracer.copy_stored("v2")
    before = content(tracer.file)
    with served("south") as server:
        with pytest.raises(CannotCheck, match="no longer answers"):
            tracer.ask(server, answers=tracer.file)
        server.copy, server.asked = "north", 0
        found = tracer.ask(server, answers=tracer.file)
    assert found.recipients == ("north",) and "picked" not in str(found)
    assert server.asked < tracer.cap - 4 and content(tracer.file).startswith(before)
