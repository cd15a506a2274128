"""`serve`, through OpenAI's own client on loopback."""

import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import count
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest

from dipaco import api
from dipaco.cli.defaults import parse
from dipaco.serving import app
from dipaco.serving.worker import Worker
from dipaco.workflows import generate
from tests.support.chats import turns
from tests.support.commands import BRIEF
from tests.support.openai_client import client_of
from tests.support.processes import PATIENCE_SECONDS, wait_until

ASKED = {"model": "run", "prompt": "def main(", "max_tokens": 20, "seed": 1}
CHAT = {"model": "run", "messages": turns("def main(")}


@pytest.fixture(scope="module")
def url(trained_run):
    with api.Run(trained_run, "cpu").serve(port=0, max_queue=1) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with client_of(url) as client:
        yield client


@pytest.fixture
def gate(monkeypatch):
    """Holds each reply after its third token until it is opened. `drawn` counts each reply's tokens."""
    gate, sample = SimpleNamespace(open=threading.Event(), drawn=[]), generate.sample

    def held(*arguments):
        gate.drawn.append(0)
        for number, token in zip(count(1), sample(*arguments)):
            assert number <= 3 or gate.open.wait(PATIENCE_SECONDS)
            gate.drawn[-1] = number
            yield token

    monkeypatch.setattr(generate, "sample", held)
    yield gate
    gate.open.set()


@pytest.fixture
def calls(monkeypatch):
    """The jobs that the worker has taken, and those that it has dropped."""
    calls = SimpleNamespace(submit=[], drop=[])
    for name, jobs in vars(calls).items():

        def recorded(self, job, *rest, real=getattr(Worker, name), jobs=jobs):  # noqa: B008
            real(self, job, *rest)
            jobs.append(job)

        monkeypatch.setattr(Worker, name, recorded)
    return calls


def sent(url, body, path="/completions", method="POST", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_SECONDS)
    connection.request(method, f"/v1{path}", json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def answer_to(*arguments, **headers):
    with (connection := sent(*arguments, **headers)).getresponse() as response:
        answer = response.status, json.load(response)
    connection.close()
    return answer


def test_the_models_are_the_routed_one_and_each_path(client):
    assert [each.id for each in client.models.list()] == ["run", "run:0,0", "run:0,1", "run:1,0", "run:1,1"]
    model = client.models.retrieve("run:1,0")
    assert (model.context_length, model.continues_text, model.trained_tokens) == (64, True, 10240)
    with pytest.raises(openai.NotFoundError, match="no model `run:2,0`"):
        client.models.retrieve("run:2,0")


@pytest.mark.parametrize("path", [None, "0,1", "1,0"])
def test_a_completion_is_what_the_path_writes_whole_or_streamed(client, trained_run, path):
    reply = api.Run(trained_run).chat(tokens=20, sampling=api.Sampling(top_k=0, seed=1), path=path).send("def main(")
    asked = ASKED | {"model": f"run:{path}" if path else "run"}
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].text == "".join(each.choices[0].text for each in chunks) == reply.read()
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length" and len(chunks) > 10
    assert whole.paths == reply.paths and whole.usage == last.usage and not last.choices
    usage = whole.usage
    assert usage.prompt_tokens == reply.prompt_tokens == usage.total_tokens - 20
    assert usage.completion_tokens == 20


def test_a_base_model_continues_a_chats_messages(client):
    text = client.completions.create(**ASKED).choices[0].text
    parts = [{"role": "user", "content": [{"type": "text", "text": "def main("}]}]
    with client.chat.completions.stream(model="run", messages=parts, max_completion_tokens=20, seed=1) as stream:
        assert stream.until_done().current_completion_snapshot.choices[0].message.content == text
    answer = client.chat.completions.create(**CHAT, max_tokens=20, seed=1, n=1, tools=[], logprobs=False)
    message = answer.choices[0].message
    assert (message.role, message.content) == ("assistant", text)
    history = [*parts, message.model_dump(), *turns("x")]
    assert client.chat.completions.create(model="run", messages=history, max_tokens=1).usage.prompt_tokens > 20


def test_a_stop_string_ends_the_text_and_the_work(client):
    text = client.completions.create(**ASKED).choices[0].text
    stop = text[10:16]
    whole = client.completions.create(**ASKED, stop=stop)
    chunks = list(client.completions.create(**ASKED, stop=["no such text", stop], stream=True))
    assert whole.choices[0].text == "".join(each.choices[0].text for each in chunks) == text[: text.index(stop)]
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens < 20


def test_each_way_of_sampling_takes_effect(client):
    def text(**changes):
        return client.completions.create(model="run", prompt="def main(", extra_body=changes).choices[0].text

    likeliest = text(temperature=0)
    assert text(top_p=0) == text(top_k=1) == likeliest != text(seed=-1) == text(seed=-1) and text() != text()
    for penalty in "presence_penalty", "frequency_penalty", "repetition_penalty":
        assert text(temperature=0, **{penalty: 2}) != likeliest


@pytest.mark.parametrize(
    ("changes", "code", "param"),
    [
        ({"n": 2}, "unsupported_parameter", "n"),
        ({"logprobs": 0}, "unsupported_parameter", "logprobs"),
        ({"echo": True}, "unsupported_parameter", "echo"),
        ({"made_up": 1}, "unsupported_parameter", "made_up"),
        ({"prompt": None}, "missing_required_parameter", "prompt"),
        ({"prompt": ""}, "invalid_value", "prompt"),
        ({"prompt": ["a", "b"]}, "invalid_value", "prompt"),
        ({"prompt": "word " * 100, "stream": True}, "context_length_exceeded", "prompt"),
        ({"max_tokens": 4097}, "invalid_value", "max_tokens"),
        ({"temperature": "1"}, "invalid_value", "temperature"),
        ({"stop": [""]}, "invalid_value", "stop[0]"),
        ({"stream_options": {}}, "invalid_value", "stream_options"),
        ({"messages": []}, "invalid_value", "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "invalid_value", "messages[0].role"),
        ({"messages": turns([{"type": "image_url"}])}, "invalid_value", "messages[0].content"),
        ({**CHAT, "tools": [{"type": "function"}]}, "unsupported_parameter", "tools"),
        ({**CHAT, "response_format": {"type": "json_object"}}, "unsupported_parameter", "response_format"),
        ({**CHAT, "max_tokens": 1, "max_completion_tokens": 2}, "invalid_value", None),
    ],
)
def test_what_cannot_be_obeyed_is_refused_with_the_usual_error(client, changes, code, param):
    endpoint, usual = (client.chat.completions, CHAT) if "messages" in changes else (client.completions, ASKED)
    with pytest.raises(openai.BadRequestError) as refusal:
        endpoint.create(**usual, extra_body=changes)
    assert (refusal.value.type, refusal.value.code, refusal.value.param) == ("invalid_request_error", code, param)


def test_a_malformed_large_or_slow_request_gets_an_error_in_json(url, monkeypatch):
    bodies = ["{", "[]", "[" * 100_000, '{"temperature": NaN}', '{"prompt": "\\ud800"}', " " * (app.MAX_BODY_BYTES + 1)]
    answers = [answer_to(url, each) for each in bodies]
    answers += [answer_to(url, ASKED | {"model": "other"}), answer_to(url, ASKED, "/embeddings")]
    answers += [answer_to(url, None, "/completions", "GET")]
    monkeypatch.setattr(app, "MAX_BODY_SECONDS", 0.01)
    answers += [answer_to(url, "{", **{"Content-Length": "2"})]
    assert [status for status, _ in answers] == [400] * 5 + [413, 404, 404, 405, 408]
    assert all(body["error"]["message"] for _, body in answers)


def test_a_failure_is_logged_and_the_client_learns_nothing_of_this_machine(client, monkeypatch, caplog):
    def failing(*_):
        yield 100
        raise OSError(5, "Input/output error", "/home/private")

    monkeypatch.setattr(generate, "sample", failing)
    monkeypatch.setattr(logging.getLogger("dipaco"), "handlers", [caplog.handler])
    with pytest.raises(openai.InternalServerError) as whole:
        client.completions.create(**ASKED)
    with pytest.raises(openai.APIError, match="The model failed") as streamed:
        list(client.completions.create(**ASKED, stream=True))
    assert "private" in caplog.text and "private" not in f"{whole.value}{streamed.value}"


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_work_stops_when_a_client_leaves(url, client, gate, calls, stream):
    running = sent(url, ASKED | {"stream": stream})
    wait_until(lambda: gate.drawn == [3], "the first reply")
    waiting = sent(url, ASKED | {"stream": stream})
    wait_until(lambda: len(calls.submit) == 2, "the second request")
    with pytest.raises(openai.RateLimitError):
        client.completions.create(**ASKED)
    assert client.models.list().data
    for connection, job in zip((waiting, running), calls.submit[::-1], strict=True):
        connection.close()
        wait_until(lambda job=job: job in calls.drop, "the server to notice")
    with ThreadPoolExecutor() as threads:
        third = threads.submit(client.completions.create, **ASKED)
        wait_until(lambda: len(calls.submit) == 3, "the place in the queue to be taken")
        gate.open.set()
        assert third.result().usage.completion_tokens == 20 and gate.drawn == [4, 20]


def test_a_web_page_cannot_use_a_server_without_a_key(url):
    port = urlsplit(url).port
    for headers in {"Origin": "https://example.org"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}:
        assert answer_to(url, ASKED, **headers)[1]["error"]["code"] == "origin_not_allowed"
    for host in f"example.org:{port}", "localhost.example.org", "127.0.0.1.example.org", "":
        assert answer_to(url, ASKED, Host=host)[1]["error"]["code"] == "host_not_allowed"
    for host in f"localhost:{port}", f"[::1]:{port}", "127.0.0.1":
        assert answer_to(url, None, "/models", "GET", Host=host)[0] == 200


def test_a_key_is_needed_for_every_endpoint_and_a_stop_ends_a_stream_with_an_error(trained_run, gate, calls):
    with ThreadPoolExecutor() as threads, api.Run(trained_run).serve(port=0, api_key="secret") as url:
        with pytest.raises(openai.AuthenticationError):
            client_of(url, "secre").completions.create(**ASKED)
        assert answer_to(url, None, "/models", "GET")[0] == answer_to(url, ASKED, Authorization="Bearer é")[0] == 401
        assert answer_to(url, None, "/models", "GET", Authorization="Bearer secret", Host="example.org")[0] == 200
        rest = threads.submit(list, client_of(url, "secret").completions.create(**ASKED, stream=True))
        rest.add_done_callback(lambda _: gate.open.set())
    assert "The server is stopping" in str(rest.exception())


def test_it_refuses_to_start_where_others_reach_it_without_a_good_key(cli, trained_run, url, monkeypatch):
    assert "Address already in use" in cli("serve", trained_run, "--port", urlsplit(url).port, code=1).err
    monkeypatch.delattr(socket, "create_server")  # so that nothing is bound, even if the guard fails
    for words in ["0.0.0.0"], ["::"], ["0"], ["0.0.0.0", "--api-key", "short"]:
        assert "needs a key of 16 characters" in cli("serve", trained_run, "--host", *words, code=1).err
    assert "printable ASCII" in cli("serve", trained_run, "--api-key", "", code=1).err
    assert "no port 70000" in cli("serve", trained_run, "--port", 70_000, code=1).err
    assert "Give --initial-peers too" in cli("serve", trained_run, "--invitation", "word", code=1).err


def test_the_environment_gives_the_key_and_never_starts_a_pull(monkeypatch):
    for name in "API_KEY", "INITIAL_PEERS", "INVITATION":
        monkeypatch.setenv(f"DIPACO_{name}", "given")
    arguments = parse(["serve", "run"])
    assert (arguments.api_key, arguments.initial_peers, arguments.invitation) == ("given", [], None)
    assert parse(["serve", "run", "--initial-peers", "a"]).invitation == "given"


def test_it_follows_a_run_across_a_split_and_leaves_a_request_under_way_alone(make_run, gate):
    run = api.Run(make_run(*BRIEF, "training.tokens_per_path=4096", "growth.at=[0.5]", "seed_model.steps=2"))
    asked = ASKED | {"max_tokens": 80}
    with run.serve(port=0, refresh=0.2) as url, client_of(url) as client:
        assert len(client.models.list().data) == 1
        stream = client.completions.create(**asked, stream=True)
        run.train()
        wait_until(lambda: [each.trained_tokens for each in client.models.list()] == [4096] * 5, "the end", pause=0.2)
        gate.open.set()
        chunks, after = list(stream), client.completions.create(**asked)
    for milestone, text in (0, "".join(each.choices[0].text for each in chunks)), (None, after.choices[0].text):
        chat = run.chat(tokens=80, sampling=api.Sampling(top_k=0, seed=1), milestone=milestone)
        assert text == chat.send(ASKED["prompt"]).read()
    assert len({each.system_fingerprint for each in [*chunks, after]}) == 2
