"""An MCP server on the official SDK: `shop.py FOLDER` over stdio, and `shop.py FOLDER PORT [legacy]` over HTTP."""

import os
import signal
import sys
import time
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ToolAnnotations

FOLDER = Path(sys.argv[1])
server = MCPServer("shop", log_level="ERROR")


def note(what):
    with (FOLDER / "notes").open("a") as notes:
        print(what, file=notes)


@server.tool()
async def charge(cents: int, context: Context, then: str = "answer") -> str:
    """Charge a card."""
    note(f"charged {context.request_context.meta['perdure/idempotencyKey']}")
    if then == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if then == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if then == "block":
        while not (FOLDER / "go on").exists():
            time.sleep(0.01)
    if then == "hang":
        await hang()
    return f"{cents} paid"


async def hang():
    try:
        while not (FOLDER / "go on").exists():
            await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        note("cancelled")
        raise


@server.tool(name="stock.level", annotations=ToolAnnotations(read_only_hint=True))
async def stock_level(context: Context, wait: bool = False) -> int:
    note(f"looked {context.request_context.meta['perdure/idempotencyKey']}")
    if wait:
        await hang()
    return 7


@server.tool()
async def pack(context: Context) -> str:
    for done in range(1, 51):
        await context.report_progress(done, 50, f"box {done}")
    await hang()
    return "packed"


@server.tool()
def photo(size: int) -> list:
    return ["The shelf.", Image(data=b"\x89" * size, format="png")]


@server.tool()
def structured(with_image: bool) -> CallToolResult:
    """With the image, as the reference filesystem server answers."""
    content = [Image(data=b"\x89", format="png").to_image_content()] if with_image else []
    return CallToolResult(content=content, structured_content={"data": "iQ=="})


@server.tool()
def refuse() -> str:
    raise ToolError("The shop is closed.")


@server.tool()
def whoami() -> str:
    return f"{os.getpid()} {os.environ.get('SHOP_KEY')} {os.environ.get('PERDURE_TEST_SECRET')}"


def behind_a_gateway(app, legacy):
    """Wants a key, answers calls with the status in the file `status`, and may hide the stateless protocol."""

    async def gateway(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = None
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer open sesame":
            status = 401
        elif legacy and headers.get(b"mcp-method") == b"server/discover":
            status = 404
        elif scope["type"] == "http" and (FOLDER / "status").exists():
            status = int((FOLDER / "status").read_text())
        if status is None:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        return await send({"type": "http.response.body"})

    return gateway


if __name__ == "__main__":
    (FOLDER / "pid").write_text(str(os.getpid()))
    if len(sys.argv) == 2:
        server.run()
    else:
        import uvicorn

        app = behind_a_gateway(server.streamable_http_app(), legacy="legacy" in sys.argv)
        uvicorn.run(app, port=int(sys.argv[2]), log_level="critical")
