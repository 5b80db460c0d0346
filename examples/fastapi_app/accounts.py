"""Accounts and logins, in a SQLite file of the app's own. Perdure needs only the id that `user_of` gives."""

import hashlib
import hmac
import secrets
import sqlite3
import time
from contextlib import closing
from typing import Any, NamedTuple

LOGIN_SECONDS = 30 * 24 * 3600
TABLES = """
CREATE TABLE IF NOT EXISTS users (id TEXT PRIMARY KEY, name TEXT UNIQUE COLLATE NOCASE, salt BLOB, hash BLOB);
CREATE TABLE IF NOT EXISTS logins (digest BLOB PRIMARY KEY, user TEXT, expires REAL);
"""


class User(NamedTuple):
    id: str
    """Random, so that whoever takes a name after it was given up inherits nothing."""
    name: str


class Accounts:
    """Every method blocks, so call it in a thread."""

    def __init__(self, path: str) -> None:
        self._path = path
        with closing(sqlite3.connect(path)) as database:
            database.executescript(TABLES)

    def sign_up(self, name: str, password: str) -> bool:
        """Returns whether the name was free."""
        salt = secrets.token_bytes(16)
        row = (secrets.token_hex(12), name, salt, _hash(password, salt))
        try:
            self._run("INSERT INTO users VALUES (?, ?, ?, ?)", *row)
        except sqlite3.IntegrityError:
            return False
        return True

    def log_in(self, name: str, password: str) -> str | None:
        """Returns a token for the cookie."""
        for id, salt, hash in self._run("SELECT id, salt, hash FROM users WHERE name = ?", name):
            if hmac.compare_digest(hash, _hash(password, salt)):
                token = secrets.token_urlsafe()
                self._run("INSERT INTO logins VALUES (?, ?, ?)", _digest(token), id, time.time() + LOGIN_SECONDS)
                return token
        return None

    def user_of(self, token: str) -> User | None:
        query = "SELECT id, name FROM logins JOIN users ON id = user WHERE digest = ? AND expires > ?"
        found = self._run(query, _digest(token), time.time())
        return User(*found[0]) if found else None

    def log_out(self, token: str) -> None:
        self._run("DELETE FROM logins WHERE digest = ?", _digest(token))

    def log_out_everywhere(self, user: User) -> None:
        self._run("DELETE FROM logins WHERE user = ?", user.id)

    def delete(self, user: User) -> None:
        self._run("DELETE FROM users WHERE id = ?", user.id)

    def _run(self, sql: str, *parameters: object) -> list[Any]:
        with closing(sqlite3.connect(self._path, isolation_level=None)) as database:
            return database.execute(sql, parameters).fetchall()


def _hash(password: str, salt: bytes) -> bytes:
    return hashlib.scrypt(password.encode(), salt=salt, n=2**14, r=8, p=5)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
