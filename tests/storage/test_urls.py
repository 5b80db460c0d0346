"""Store URLs as people and hosts write them."""

import os
import shutil
import socket
import subprocess

import pytest
import trio

from perdure.storage import StoreError, StoreUnavailable, open_store
from perdure.storage.postgres.address import parse
from tests.storage.writes import PATIENCE, begin, kept, log, refusal
from tests.support.ports import free_port
from tests.support.postgres import Postgres, unprivileged
from tests.support.programs import missing


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The home and the working directory, with no Postgres settings from outside."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for variable in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(variable)
    return tmp_path


async def fill(url):
    async with open_store(url) as store:
        await begin(store)


async def stored(url):
    async with open_store(url) as store:
        return await log(store)


@pytest.mark.parametrize(
    "url",
    ["", "store.db", "sqlite:///", "sqlite://me:secret@host/x", "mysql://me:secret@host/x", "password=secret host=x"],
)
async def test_an_unknown_url_is_refused_without_its_password(url):
    with pytest.raises(StoreError, match=r"sqlite:///relative\.db") as refusal:
        async with open_store(url):
            pass
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///x.db?mode=rwc",
        "sqlite:///x.db?cache=shared&mode=rw&timeout=20",
        "sqlite:///x.db\n",
        " sqlite:///x.db?mode=rwc\r\n",
        "sqlite:///~/x.db",
        "sqlite://~/x.db",
    ],
)
async def test_a_sqlite_url_opens_the_file_that_was_meant(home, url):
    await fill("sqlite:///x.db")
    assert await stored(url) == kept(1)
    assert sorted(os.listdir(home)) == ["x.db", "x.db-lock"]


@pytest.mark.parametrize("url", ["sqlite://\n", "sqlite:///:memory:?cache=shared", "sqlite:///x.db?mode=memory"])
async def test_a_store_in_memory_makes_no_file(home, url):
    await fill(url)
    assert os.listdir(home) == []


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("x.db?mode=rw", "no store at x.db"),
        ("x.db?mode=ro", "not 'ro'"),
        ("x.db?key=secret", "parameter 'key'"),
        ("?mode=rwc", "names no file"),
    ],
)
async def test_a_sqlite_url_that_cannot_be_honoured_makes_no_file(home, rest, cause):
    assert cause in await refusal(f"sqlite:///{rest}")
    assert os.listdir(home) == []


@pytest.mark.parametrize("literal", ["x.db?mode=rwc", "x.db?any=thing", "x.db\n"])
async def test_a_store_that_an_earlier_release_made_under_the_literal_name_is_not_lost(home, literal, caplog):
    await fill("sqlite:///x.db")
    (home / "x.db").rename(home / literal)
    assert await stored(f"sqlite:///{literal}") == kept(1)
    assert "rename it" in caplog.text
    await fill("sqlite:///x.db")
    assert "both exist" in await refusal(f"sqlite:///{literal}")


@pytest.mark.parametrize(
    ("form", "error"),
    [
        ("postgres://nobody:secret@127.0.0.1:{port}/postgres", StoreError),
        ("postgresql://postgres:secret@127.0.0.1:{port}/missing", StoreError),
        ("postgresql://postgres:secret@127.0.0.1:{closed}/postgres", StoreUnavailable),
        ("postgresql://127.0.0.1:secret/more@127.0.0.1:{port}/postgres", StoreError),
        ("postgresql://127.0.0.1:{port}/postgres?secret", StoreError),
    ],
)
async def test_a_failure_to_connect_never_shows_the_password(postgres, form, error):
    with pytest.raises(error) as raised:
        async with open_store(form.format(port=postgres.port, closed=free_port())):
            pass
    assert "secret" not in str(raised.value)
    assert raised.value.__cause__ is None


@pytest.mark.parametrize(
    "ending",
    [
        "\n",
        "?connect_timeout=10",
        "?connect_timeout=0&sslmode=disable&",
        "?channel_binding=prefer&gssencmode=disable&keepalives=1&keepalives_idle=30",
        "?sslrootcert=unused.crt",
    ],
)
async def test_a_postgres_url_may_hold_what_libpq_takes(postgres, ending):
    url = postgres.create_database()
    await fill(url)
    assert await stored(url + ending) == kept(1)


async def test_settings_for_the_server_still_reach_it(postgres):
    url = postgres.create_database()
    async with open_store(f"{url}?connect_timeout=5&application_name=my%20app"):
        assert postgres.sql(url, "SELECT count(*) > 0 FROM pg_stat_activity WHERE application_name = 'my app'") == "t"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("sslmode=require&channel_binding=require", "channel_binding, which Perdure's driver, asyncpg, does not"),
        ("gssencmode=require", "asks for gssencmode"),
        ("connect_timeout=soon", "connect_timeout must be a whole number"),
        ("sslmode=require&sslrootcert=system", "needs sslmode=verify-full"),
        ("sslmode=verify-full&sslrootcert=absent.crt", "Cannot read absent.crt"),
        ("sslmode=verify-ca", "root certificate file"),
        ("sslmode=yes", "`sslmode` parameter must be one of"),
        ("sslrootcert=system&ssl_min_protocol_version=9", "TLS version"),
        ("ssl=true", "Write sslmode="),
        ("pgbouncer=true", '"pgbouncer". Remove it from the store URL'),
    ],
)
async def test_a_postgres_url_that_cannot_be_honoured_names_the_cause(postgres, query, cause):
    assert cause in await refusal(f"{postgres.url('postgres')}?{query}")


async def test_connect_timeout_ends_the_wait_for_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(StoreUnavailable, match="in time"):
        url = f"postgresql://me@127.0.0.1:{silent.getsockname()[1]}/x?connect_timeout=1"
        with trio.fail_after(PATIENCE):
            async with open_store(url, lease=3600):
                pass


async def test_a_url_that_asks_for_verification_never_falls_back_to_plain_text(postgres):
    with pytest.raises(StoreUnavailable, match="rejected SSL"):
        await stored(f"{postgres.url('postgres')}?sslrootcert=system")


def certify(folder, name, subject):
    """Make the self-signed `name.crt`, and `name.key`."""
    if shutil.which("openssl") is None:
        missing("OpenSSL", "apt install openssl, or brew install openssl")
    request = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={subject} -addext subjectAltName=DNS:{subject}"
    command = ["openssl", *request.split(), "-keyout", f"{name}.key", "-out", f"{name}.crt"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, **unprivileged())
    return folder / f"{name}.crt"


@pytest.fixture(scope="module")
def secure(postgres):
    """A server whose certificate names `localhost`. Its files lie in the other server's folder, which it can read."""
    certificate = certify(postgres.folder, "server", "localhost")
    settings = {
        "ssl": "on",
        "ssl_cert_file": certificate,
        "ssl_key_file": certificate.with_suffix(".key"),
        "ssl_ca_file": certify(postgres.folder, "client", "postgres"),
    }
    with Postgres(settings=settings) as cluster:
        yield cluster


def by_name(url):
    return url.replace("127.0.0.1", "localhost")


@pytest.mark.parametrize(
    "query", ["sslmode=verify-full", "sslrootcert=system", "sslmode=verify-full&sslrootcert=system"]
)
async def test_the_systems_authorities_verify_the_certificate_and_the_name(postgres, secure, monkeypatch, query):
    url = f"{secure.create_database()}?{query}"
    assert "certificate of the Postgres server was refused" in await refusal(by_name(url))
    monkeypatch.setenv("SSL_CERT_FILE", str(postgres.folder / "server.crt"))
    assert "not valid for '127.0.0.1'" in await refusal(url)
    await fill(by_name(url))
    assert await stored(by_name(url)) == kept(1)


@pytest.mark.parametrize("place", ["url", "environment", "home"])
async def test_roots_of_ones_own_shut_out_the_systems(postgres, secure, home, monkeypatch, place):
    monkeypatch.setenv("SSL_CERT_FILE", str(postgres.folder / "server.crt"))
    roots = home / (".postgresql" if place == "home" else "elsewhere") / "root.crt"
    roots.parent.mkdir()
    url = f"{by_name(secure.create_database())}?sslmode=verify-full"
    if place == "url":
        url += f"&sslrootcert={roots}"
    elif place == "environment":
        monkeypatch.setenv("PGSSLROOTCERT", str(roots))
    shutil.copy(postgres.folder / "client.crt", roots)
    assert "was refused" in await refusal(url)
    shutil.copy(postgres.folder / "server.crt", roots)
    assert await stored(url) == []


async def test_the_other_tls_parameters_hold_with_the_systems_authorities(postgres, secure, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(postgres.folder / "server.crt"))
    url = secure.create_database()
    client = postgres.folder / "client"
    query = f"sslrootcert=system&sslcert={client}.crt&sslkey={client}.key&ssl_max_protocol_version=TLSv1.2"
    async with open_store(f"{by_name(url)}?{query}"):
        seen = secure.sql(
            url,
            "SELECT DISTINCT version, client_dn FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) "
            "WHERE application_name = 'perdure' AND datname = current_database()",
        )
    assert seen == "TLSv1.2|/CN=postgres"


def test_channel_binding_in_the_environment_is_not_passed_over(monkeypatch):
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(StoreError, match="channel_binding"):
        parse("postgresql://host/db")
