"""The routes behind a sidebar: lists, details, pages of history, versions, forks, usage and erasing."""

from attrs import asdict
from msgspec import UNSET, Struct, UnsetType
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from perdure.adapters.asgi.door import Door
from perdure.adapters.asgi.http import count_in, json_response, not_found, read_body
from perdure.adapters.chat import Chat
from perdure.adapters.directory import PartlyErased, Totals
from perdure.adapters.hooks import Action, HistoryEntry
from perdure.core.text import Json, dumps
from perdure.core.wire.checks import check_id, parse
from perdure.storage import Overview, Recency

PAGE = 50
LONGEST_PAGE = 1000
YEAR_10000 = 253_402_300_800


class _Update(Struct, forbid_unknown_fields=True):
    title: str | UnsetType | None = UNSET
    metadata: Json | UnsetType = UNSET


class _Switch(Struct, rename="camel", forbid_unknown_fields=True):
    message_id: str
    version: int | None = None


class _Fork(Struct, forbid_unknown_fields=True):
    name: str
    at: str | None = None


class ConversationRoutes:
    def __init__(self, door: Door) -> None:
        self._door = door
        self._runtime = door.runtime

    def table(self) -> list[BaseRoute]:
        # A name may hold `/`. Each method has a suffix on all of its routes or on none, so no path has two meanings.
        one = "/api/{agent}/conversations/{conversation:path}"
        return [
            Route("/api/{agent}/conversations", self._list),
            Route(f"{one}/messages", self._messages),
            Route(f"{one}/versions", self._versions),
            Route(f"{one}/switch", self._switch, methods=["POST"]),
            Route(f"{one}/fork", self._fork, methods=["POST"]),
            Route(one, self._update, methods=["PATCH"]),
            Route(one, self._delete, methods=["DELETE"]),
            Route("/api/{agent}/usage", self._usage),
            Route("/api/{agent}/owner", self._erase, methods=["DELETE"]),
        ]

    # One conversation

    async def _chat(self, request: Request, action: Action) -> Chat:
        visit = await self._door.to_conversation(request, action)
        return Chat(self._runtime.node, visit.key, visit.user)

    async def _messages(self, request: Request) -> Response:
        chat = await self._chat(request, "read")
        limit = count_in(request, "limit", LONGEST_PAGE) or PAGE
        with not_found():
            found = await chat.history(before=request.query_params.get("before"), limit=limit + 1)
        details = await chat.details()
        page = found[-limit:]
        answer = {
            "title": details.title,
            "metadata": details.metadata,
            "messages": [entry.message for entry in page],
            "about": {entry.message["id"]: _about(entry) for entry in page},
            "next": page[0].message["id"] if len(found) > limit else None,
        }
        return json_response(dumps(answer))

    async def _versions(self, request: Request) -> Response:
        chat = await self._chat(request, "read")
        with not_found():
            found = await chat.versions(check_id(request.query_params.get("messageId", ""), "`messageId`"))
        return json_response(dumps({"versions": [{"message": entry.message} | _about(entry) for entry in found]}))

    async def _switch(self, request: Request) -> Response:
        chat = await self._chat(request, "update")
        switch = parse(await read_body(request), _Switch, "request body")
        if switch.version is not None and switch.version < 1:
            raise HTTPException(400, f"Versions are counted from 1, so there is no version {switch.version}.")
        await chat.switch(switch.message_id, version=switch.version)
        return Response(status_code=204)

    async def _fork(self, request: Request) -> Response:
        chat = await self._chat(request, "read")
        fork = parse(await read_body(request), _Fork, "request body")
        await self._door.to_conversation(request, "update", fork.name)
        with not_found():
            await chat.fork(fork.name, at=fork.at)
        return Response(status_code=204)

    async def _update(self, request: Request) -> Response:
        chat = await self._chat(request, "update")
        update = parse(await read_body(request), _Update, "request body")
        await chat.update(title=update.title, metadata=update.metadata)
        return Response(status_code=204)

    async def _delete(self, request: Request) -> Response:
        chat = await self._chat(request, "delete")
        await chat.delete()
        return Response(status_code=204)

    # All of one user's

    async def _list(self, request: Request) -> Response:
        owner = await self._door.to_own_data(request, "list")
        limit = count_in(request, "limit", LONGEST_PAGE) or PAGE
        after = _recency(request.query_params.get("after"))
        found = await self._runtime.node.process.store.recent(self._door.agent(request).name, owner, after, limit + 1)
        page = found[:limit]
        next_page = f"{page[-1].updated_at!r}_{page[-1].name.encode().hex()}" if len(found) > limit else None
        return json_response(dumps({"conversations": [_overview(one) for one in page], "next": next_page}))

    async def _usage(self, request: Request) -> Response:
        owner = await self._door.to_own_data(request, "usage")
        since = _time_in(request, "since")
        until = _time_in(request, "until")
        totals = await self._runtime.usage(self._door.agent(request), owner=owner or UNSET, since=since, until=until)
        by_model = {model: _counts(sums) for model, sums in totals.by_model.items()}
        return json_response(dumps(_counts(totals) | {"byModel": by_model}))

    async def _erase(self, request: Request) -> Response:
        owner = await self._door.to_own_data(request, "erase")
        assert owner
        try:
            await self._runtime.erase(owner)
        except PartlyErased:
            raise HTTPException(409, "Conversations with agents that this server lacks were not erased.") from None
        return Response(status_code=204)


def _about(entry: HistoryEntry) -> Json:
    return {"createdAt": entry.created_at, "version": entry.version, "versions": entry.versions}


def _overview(one: Overview) -> Json:
    return {
        "name": one.name,
        "title": one.title,
        "metadata": one.metadata,
        "status": one.status,
        "updatedAt": one.updated_at,
    }


def _counts(totals: Totals) -> Json:
    return {_camel(name): count for name, count in asdict(totals, recurse=False).items() if name != "by_model"}


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def _recency(cursor: str | None) -> Recency | None:
    if cursor is None:
        return None
    time, _, name = cursor.partition("_")
    try:
        return Recency(_time(time), check_id(bytes.fromhex(name).decode(), "name"))
    except ValueError:
        raise HTTPException(400, f"`after` must be the `next` of an earlier page, not {cursor[:40]!r}.") from None


def _time_in(request: Request, name: str) -> float | None:
    text = request.query_params.get(name)
    try:
        return None if text is None else _time(text)
    except ValueError:
        raise HTTPException(400, f"`{name}` must be a time in Unix seconds, not {str(text)[:40]!r}.") from None


def _time(text: str) -> float:
    seconds = float(text)
    if not 0 <= seconds < YEAR_10000:
        raise ValueError(text)
    return seconds
