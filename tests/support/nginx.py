"""Real nginx on loopback."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.ports import free_port, is_open
from tests.support.programs import missing
from tests.support.server import until

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log access.log;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    types { text/html html; text/javascript js; }
    %(site)s
}
"""
BARE_SITE = """
server {
    listen 127.0.0.1:%(port)d;
    location /pages/ { root %(root)s; }
    location / { proxy_pass %(upstream)s; }
}
"""


class Nginx:
    def __init__(self, folder, port):
        self.port = port
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = folder

    @property
    def requests(self):
        """The lines of its access log."""
        return (self._folder / "access.log").read_text().splitlines()


def nginx_before(server, root="."):
    """In front of a server, with nothing but `proxy_pass`. It also serves the folder `pages` in `root`."""
    port = free_port()
    return nginx_with(BARE_SITE % {"port": port, "root": root, "upstream": server.url}, port)


@contextmanager
def nginx_with(site, port):
    """`site` is what a file in `conf.d` holds, and listens on `port`."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        missing("nginx", "apt install nginx")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        nginx = Nginx(folder, port)
        (folder / "nginx.conf").write_text(CONFIG % {"site": site})
        with subprocess.Popen([program, "-p", name, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                until(lambda: is_open(port), "nginx")
                yield nginx
            finally:
                process.kill()
