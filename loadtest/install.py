"""Gets the programs that a run needs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from . import Failure

PACKAGES = {
    "nginx": "nginx",
    "wrk": "wrk",
    "h2load": "nghttp2-client",
    "nm": "binutils",
    "openssl": "openssl",
    "psql": "postgresql-client",
    "setpriv": "util-linux",
    "valgrind": "valgrind",
}
ROOT = Path(__file__).parent.parent
ECHO_PACKAGE = "libnginx-mod-http-echo"


def programs() -> None:
    # nginx lives in sbin, which an ordinary user's PATH lacks.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin", "/sbin"])
    missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
    if "nginx" in missing or not echo_module().exists():
        missing.append(ECHO_PACKAGE)
    if not missing:
        return
    advice = f"install these packages and run again: {' '.join(missing)}"
    sudo = [] if os.geteuid() == 0 else ["sudo"] if sys.stdin.isatty() else ["sudo", "--non-interactive"]
    if not shutil.which("apt-get") or (sudo and not shutil.which("sudo")):
        raise Failure(advice)
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--yes"]
    for action in (["update"], ["install", "--no-install-recommends", *missing]):
        if subprocess.run([*apt, *action], stdout=sys.stderr, check=False).returncode != 0:
            raise Failure(f"apt-get {action[0]} failed; {advice}")
    # The package also sets up a web server on port 80, which nobody asked for.
    if "nginx" in missing:
        for command in (["invoke-rc.d", "nginx", "stop"], ["update-rc.d", "nginx", "disable"]):
            subprocess.run([*sudo, *command], stdout=sys.stderr, check=False)


def echo_module() -> Path:
    """Where the nginx on the PATH keeps the module that lets the upstream read a request's body."""
    build = subprocess.run(["nginx", "-V"], capture_output=True, text=True, check=False).stderr
    folder = re.search(r"--modules-path=(\S+)", build)
    return Path(folder[1] if folder else "/usr/local/nginx/modules", "ngx_http_echo_module.so")


def release_binary(package: str) -> Path:
    if not shutil.which("cargo"):
        raise Failure(f"install Rust, to build {package}")
    # With toolgate selected too, the dependencies that both have get the same features, and are built only once.
    command = ["cargo", "build", "--release", "--package", "toolgate", "--package", package, "--bin", package]
    command += ["--message-format=json-render-diagnostics"]
    build = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if build.returncode != 0:
        raise Failure("the release build failed")
    messages = (json.loads(line) for line in build.stdout.splitlines() if line.startswith("{"))
    return next(Path(message["executable"]) for message in messages if message.get("executable"))
