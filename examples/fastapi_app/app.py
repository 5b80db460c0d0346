"""A shop's support chat, with login, a sidebar and usage for each user. `uv run examples/fastapi_app/app.py` starts it.

The app knows who is logged in. Perdure does the rest: whose conversation is whose, the lists, and the sums.
"""

import os
from pathlib import Path
from typing import Annotated

import uvicorn
from accounts import LOGIN_SECONDS, Accounts, User
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.requests import HTTPConnection
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field
from support import agent

from perdure.adapters import App

COOKIE = "login"
accounts = Accounts("accounts.db")


async def visitor(request: HTTPConnection) -> User | None:
    return await run_in_threadpool(accounts.user_of, request.cookies.get(COOKIE, ""))


async def user_id(request: HTTPConnection) -> str | None:
    user = await visitor(request)
    return user.id if user else None


chat = App(agent, os.environ.get("PERDURE_STORE", "sqlite:///support.db"), user=user_id)
app = FastAPI(lifespan=chat.lifespan)


async def logged_in(request: Request) -> User:
    user = await visitor(request)
    if user is None:
        raise HTTPException(401, "Log in first.")
    return user


class Credentials(BaseModel):
    name: str = Field(pattern=r"^[\w.@-]{1,64}$")
    password: str = Field(min_length=8, max_length=256)


@app.post("/account", status_code=204)
def sign_up(given: Credentials, request: Request, response: Response) -> None:
    if not accounts.sign_up(given.name, given.password):
        raise HTTPException(409, "That name is taken.")
    log_in(given, request, response)


@app.post("/login", status_code=204)
def log_in(given: Credentials, request: Request, response: Response) -> None:
    token = accounts.log_in(given.name, given.password)
    if token is None:
        raise HTTPException(403, "The name or the password is wrong.")
    response.set_cookie(COOKIE, token, LOGIN_SECONDS, httponly=True, secure=request.url.scheme == "https")


@app.delete("/login", status_code=204)
def log_out(request: Request, response: Response) -> None:
    accounts.log_out(request.cookies.get(COOKIE, ""))
    response.delete_cookie(COOKIE)


@app.get("/account")
async def read_account(user: Annotated[User, Depends(logged_in)]) -> dict[str, str]:
    return {"name": user.name}


@app.delete("/account", status_code=204)
async def delete_account(user: Annotated[User, Depends(logged_in)]) -> None:
    """The account goes last, so that after a crash its user can log in and finish."""
    await run_in_threadpool(accounts.log_out_everywhere, user)
    await chat.runtime.erase(user.id)
    await run_in_threadpool(accounts.delete, user)


app.mount("/chat", chat)
app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))

if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", "8000")))
