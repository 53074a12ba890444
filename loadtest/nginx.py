"""nginx, as the server to compare with and as the upstream of both.

It runs as one process, a worker without a master, with no access log, an open file cache, and keep-alive without a
limit on both sides. Each use gets an nginx of its own with a single location, so none pays for another's routing.
"""

import socket
from pathlib import Path
from tempfile import mkdtemp

from . import shop_api
from .client import HOST
from .processes import Bench, Server, running, wait_for

UNLIMITED = "keepalive_requests 1000000000; keepalive_timeout 1d;"
# Which of these is the cheapest way to send a file depends on the kernel, so all are measured.
FILE_SETTINGS = ("sendfile off", "sendfile on", "sendfile on; tcp_nopush on")


def upstream(bench: Bench) -> Server:
    """Answers only a request that has the right method, path and secret."""
    location = f"""location = {shop_api.CALL_PATH} {{
        if ($request_method != POST) {{ return 405; }}
        if ($http_authorization != "Bearer {shop_api.SECRET}") {{ return 401; }}
        return 200 '{shop_api.ANSWER.decode()}';
    }}"""
    return start(bench, bench.load_core, location)


def static(bench: Bench, target: str, content: bytes, settings: str = FILE_SETTINGS[0]) -> Server:
    root = Path(mkdtemp(prefix="www-", dir=bench.folder))
    file = root / target.partition("?")[0].lstrip("/")
    file.parent.mkdir(parents=True)
    file.write_bytes(content)
    return start(bench, bench.server_core, f'root "{root}"; {settings};')


def proxy(bench: Bench, target: str, upstream_port: int) -> Server:
    pool = f"upstream api {{ server {HOST}:{upstream_port}; keepalive 4096; {UNLIMITED} }}"
    location = f"""location = {target} {{
        proxy_pass http://api{shop_api.CALL_PATH};
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        proxy_set_header Authorization "Bearer {shop_api.SECRET}";
    }}"""
    return start(bench, bench.server_core, location, pool)


def start(bench: Bench, core: int, in_server: str, in_http: str = "") -> Server:
    folder = Path(mkdtemp(prefix="nginx-", dir=bench.folder))
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    # The built-in folders are root's.
    temp_paths = " ".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {{ worker_connections 8192; }}
        http {{
            access_log off; server_tokens off; default_type application/json;
            open_file_cache max=16 inactive=1d; open_file_cache_valid 1d;
            {UNLIMITED} {temp_paths} {in_http}
            server {{ listen {HOST}:{port} backlog=4096; {in_server} }}
        }}""")
    command = ["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
    process = bench.cleanup.enter_context(running(command, core, folder / "nginx.log"))

    def is_listening() -> bool:
        process.check_alive()
        # nginx writes this file once it has bound the port, so no other program can be taken for it.
        return (folder / "nginx.pid").exists()

    wait_for("nginx to listen", 30, is_listening)
    return Server(process, port)
