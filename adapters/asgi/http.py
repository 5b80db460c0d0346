"""What the routes share of HTTP: reading a body or a count from a request, and answering in JSON."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from perdure.adapters.asgi.intake import SMALL_BYTES, Upload
from perdure.core.wire.sizes import MAX_REQUEST_BYTES, TOO_LARGE


def json_response(body: bytes, status: int = 200) -> Response:
    return Response(
        body, status, {"cache-control": "no-store", "x-content-type-options": "nosniff"}, "application/json"
    )


def count_in(request: HTTPConnection, name: str, most: int = 10**9) -> int | None:
    text = request.query_params.get(name)
    if text is None:
        return None
    if not (text.isdecimal() and len(text) <= len(str(most)) and 1 <= int(text) <= most):
        raise HTTPException(400, f"`{name}` must be a whole number from 1 to {most}, not {text[:40]!r}.")
    return int(text)


@contextmanager
def not_found() -> Iterator[None]:
    """Answer 404 if the request names a message that is not there."""
    try:
        yield
    except (KeyError, IndexError):
        raise  # these are faults of ours
    except LookupError as error:
        raise HTTPException(404, str(error)) from None


async def read_body(request: Request, upload: Upload | None = None) -> bytes:
    """Only a send may be large. Its bytes count towards `upload` as they arrive."""
    encoding = request.headers.get("content-encoding", "identity")
    if encoding.lower() != "identity":
        reason = f"A body with the Content-Encoding {encoding[:40]!r} cannot be read. Send it uncompressed."
        raise HTTPException(415, reason, {"accept-encoding": "identity"})
    most = MAX_REQUEST_BYTES if upload else SMALL_BYTES
    too_large = HTTPException(413, TOO_LARGE if upload else f"This route's body is limited to {most} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most:
        raise too_large
    body = BytesIO()
    async for part in request.stream():
        body.write(part)
        if body.tell() > most:
            raise too_large
        if upload:
            upload.add(len(part))
    return body.getvalue()
