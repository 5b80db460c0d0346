"""`perdure demo`: a chat page whose button kills the server, and a harness for testing recovery."""

import os
import signal
from importlib.resources import files

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from perdure.adapters.asgi.app import App
from perdure.adapters.demo.agent import demo_agent
from perdure.adapters.demo.harness import Harness, harness_agent
from perdure.adapters.demo.turns import Turns
from perdure.adapters.models import Model

_PAGE = files(__name__) / "page"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
}


def demo_app(store: str, model: Model | None) -> App:
    app = App([demo_agent(model), harness_agent(model)], store, hosts=(), grace=5.0)
    harness = Harness(app.runtime)
    app.router.routes += [
        Route("/", _page),
        *(Route(f"/{file.name}", _page) for file in _PAGE.iterdir() if file.name.endswith(tuple(_MEDIA_TYPES))),
        Route("/turns", Turns(app.runtime).answer),
        Route("/kill", _kill, methods=["POST"]),
        Route("/pid", _pid),
        Route("/start", harness.start, methods=["POST"]),
        Route("/status", harness.status),
    ]
    return app


async def _page(request: Request) -> Response:
    name = request.scope["path"].removeprefix("/") or "index.html"
    _, suffix = os.path.splitext(name)
    return Response((_PAGE / name).read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[suffix])


async def _pid(_: Request) -> Response:
    return Response(str(os.getpid()), headers=_HEADERS, media_type="text/plain")


async def _kill(_: Request) -> Response:
    """Answers first: a browser repeats a request that dies unanswered, which would kill the next process too."""

    async def die() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    return Response(status_code=202, background=BackgroundTask(die))
