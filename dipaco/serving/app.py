"""The three endpoints."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from dipaco.run.errors import plain
from dipaco.serving.access import Guard
from dipaco.serving.errors import ApiError
from dipaco.serving.requests import ChatRequest, TextRequest
from dipaco.serving.responses import Completion, Json
from dipaco.serving.worker import Job, Worker
from dipaco.workflows.generate import TEXT_TOKENS, BadPrompt
from dipaco.workflows.live_model import LiveModel, NoSuchPath, Reply

logger = logging.getLogger(__name__)
MAX_BODY_BYTES, MAX_BODY_SECONDS = 1 << 20, 30
COMPLETION_TOKENS = 16  # OpenAI's default
LEFT = 499, "The client has left."


class Endpoints:
    """The routed model has a `name`, and each path is a model too, as in `name:0,1`."""

    def __init__(self, model: LiveModel, worker: Worker, name: str, max_tokens: int) -> None:
        self._model, self._worker, self._name, self._max_tokens = model, worker, name, max_tokens
        self._created = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    def app(self, key: str | None) -> Starlette:
        routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name}", self._show_model),
            Route("/v1/completions", partial(self._complete, TextRequest), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._complete, ChatRequest), methods=["POST"]),
        ]
        handlers = dict.fromkeys([ApiError, HTTPException], _refuse)
        return Starlette(routes=routes, middleware=[Middleware(Guard, key)], exception_handlers=handlers)

    async def _list_models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(self._models().values())})

    async def _show_model(self, request: Request) -> Response:
        return JSONResponse(self._model_named(request.path_params["name"]))

    def _models(self) -> dict[str, Json]:
        snapshot = self._model.follower.latest
        paths = snapshot.folder.topology.paths
        names = sorted(f"{self._name}:{paths[each].name}" for each in snapshot.paths if len(paths) > 1)
        facts = {
            "object": "model",
            "created": self._created,
            "owned_by": "dipaco",
            "context_length": self._model.window,
            "continues_text": not self._model.converses,
            "trained_tokens": snapshot.trained_tokens,
        }
        return {name: {"id": name, **facts} for name in [self._name, *names]}

    def _model_named(self, name: str) -> Json:
        if found := self._models().get(name):
            return found
        raise self._no_model(name)

    def _no_model(self, name: str) -> ApiError:
        message = f"There is no model `{plain(name, 100)}`. Use `{self._name}`, or another from /v1/models."
        return ApiError(404, message, "model_not_found", "model")

    async def _complete(self, kind: type[TextRequest | ChatRequest], request: Request) -> Response:
        asked = kind.parse(await _body_of(request))
        self._model_named(asked.model)
        job = Job(partial(self._start, asked, self._tokens_for(asked)), asked.stream)
        self._worker.submit(job)
        self._watchers.add(watcher := asyncio.create_task(self._watch(request, job, asked.user)))
        watcher.add_done_callback(self._watchers.discard)
        completion, first = Completion(asked, job), await job.next_piece()  # until then, an error has its own status
        if not asked.stream:
            return JSONResponse(completion.whole())
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or a proxy would hold the pieces back
        return StreamingResponse(completion.events(first), headers=headers, media_type="text/event-stream")

    def _tokens_for(self, asked: TextRequest | ChatRequest) -> int:
        given, usual = asked.max_tokens, COMPLETION_TOKENS
        if isinstance(asked, ChatRequest):
            given = given or asked.max_completion_tokens
            usual = self._max_tokens if self._model.converses else TEXT_TOKENS
        if given and given > self._max_tokens:
            name = "max_tokens" if asked.max_tokens else "max_completion_tokens"
            message = f"`{name}` is too large: this server writes at most {self._max_tokens} tokens."
            raise ApiError(400, message, "invalid_value", name)
        return given or min(usual, self._max_tokens)

    def _start(self, asked: TextRequest | ChatRequest, tokens: int, is_wanted: Callable[[], bool]) -> Reply:
        """This runs on the worker's thread."""
        model, field = self._model, "messages" if isinstance(asked, ChatRequest) else "prompt"
        try:
            if len(prompt := model.encode(asked.prompt)) > model.window:
                message = (
                    f"This model's maximum context length is {model.window} tokens, and the prompt has {len(prompt)}. "
                    "Shorten it."
                )
                raise ApiError(400, message, "context_length_exceeded", field)
            path = asked.model[len(self._name) + 1 :] or None
            return model.reply(prompt, tokens, asked.sampling, path, asked.stop, is_wanted)
        except BadPrompt as error:
            raise ApiError(400, str(error), "invalid_value", field) from None
        except NoSuchPath:  # the run has changed while the request waited
            raise self._no_model(asked.model) from None

    async def _watch(self, request: Request, job: Job, user: str) -> None:
        """Drop the job when the client leaves or has all of it, and log a line that has none of its text."""
        began = time.monotonic()
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._worker.drop(job, ApiError(*LEFT))
        if reply := getattr(job, "reply", None):
            logger.info(
                "Path %s read %d tokens and wrote %d in %.1f s%s.",
                *(", then ".join(reply.paths), reply.prompt_tokens, reply.tokens, time.monotonic() - began),
                f", for {plain(user, 64)!r}" if user else "",
            )


async def _body_of(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.", "request_too_large")
    except TimeoutError:
        raise ApiError(408, f"The body took over {MAX_BODY_SECONDS} seconds to arrive.") from None
    except ClientDisconnect:
        raise ApiError(*LEFT) from None
    return bytes(body)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    assert isinstance(error, HTTPException)
    known = "This server has GET /v1/models, POST /v1/completions and POST /v1/chat/completions."
    refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {plain(request.url.path, 100)}. {known}")
    return JSONResponse(refusal.body, error.status_code, error.headers)
