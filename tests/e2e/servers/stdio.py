"""A stdio MCP server for the gateway's tests. Its tools misbehave, or report what the process can reach.

`MODE` is `modern`, `fragile` (it exits at a method that it does not know) or `broken` (it exits at once).
"""

import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
MODE = os.environ.get("MODE", "legacy")
CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {},
    "resources": {"subscribe": True},
    "completions": {},
    "logging": {},
}
FORM = {"message": "Go on?", "requestedSchema": {"type": "object", "properties": {}}}
UI = {"show": {"resourceUri": "ui://page"}, "press": {"visibility": ["app"]}}
output_lock = threading.Lock()
answers: queue.Queue[Json] = queue.Queue()
subscribed: set[str] = set()


def write(text: str) -> None:
    with output_lock:
        sys.stdout.write(text)
        sys.stdout.flush()


def send(**message: object) -> None:
    write(json.dumps({"jsonrpc": "2.0", **message}) + "\r\n")


def ask(method: str, params: Json) -> Json:
    send(id="question", method=method, params=params)
    answer = answers.get()
    return dict(answer.get("result") or answer["error"])


def make_noise() -> str:
    write('Listening!\n{"id": 2, "level": "info"}\nworking...')
    sys.stderr.write("x" * 3_000_000 + f"\nthe key is {os.environ.get('KEY')}\n")
    sys.stderr.flush()
    return "quiet again"


def write_endless_line() -> None:
    while True:
        write("x" * 65_536)


def die(log: str) -> None:
    with open(log, "a") as file:
        file.write("acted\n")
    os._exit(3)


def add_tool(name: str) -> None:
    TOOLS[name] = lambda: name
    send(method="notifications/tools/list_changed")


def touch(uri: str) -> bool:
    if uri in subscribed:
        send(method="notifications/resources/updated", params={"uri": uri})
    return uri in subscribed


def connect(host: str, port: int) -> int:
    with socket.create_connection((host, port), 20) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        return len(connection.recv(1))


def eat(megabytes: int) -> int:
    memory = b"x" * (megabytes << 20)
    time.sleep(2)
    return len(memory)


STARTED = time.time_ns()
TOOLS: dict[str, Callable[..., object]] = {
    "identify": lambda: STARTED,
    "echo": lambda text: text,
    "environment": lambda: dict(os.environ),
    "read": lambda path: Path(path).read_text(),
    "write": lambda path: Path(path).write_text("written"),
    "signal": lambda pid: os.kill(pid, 0),
    "connect": connect,
    "spawn": lambda name: (
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)", name], start_new_session=True).pid
    ),
    "eat": eat,
    "sleep": lambda seconds: time.sleep(seconds),
    "noise": make_noise,
    "endless": write_endless_line,
    "die": die,
    "hang_up": lambda: os.close(1),
    "ask": lambda: [ask("elicitation/create", FORM) for _ in range(2)],
    "sample": lambda: ask("sampling/createMessage", {"messages": [], "maxTokens": 1}),
    "log": lambda: send(method="notifications/message", params={"level": "info", "data": "a line"}),
    "add": add_tool,
    "touch": touch,
    "link": lambda: None,
    "show": lambda: "shown",
    "press": lambda: "pressed",
}


def ask_in_results(params: Json) -> Json:
    known = json.loads(params.get("requestState", "[]")) + list(params.get("inputResponses", {}).values())
    if len(known) == 2:
        return {"content": [{"type": "text", "text": json.dumps(known)}]}
    request = {"method": "elicitation/create", "params": FORM}
    return {"resultType": "input_required", "inputRequests": {"q": request}, "requestState": json.dumps(known)}


def call(params: Json) -> Json:
    if params["name"] == "link":
        return {"content": [{"type": "resource_link", "uri": "note://1", "name": "One"}]}
    if params["name"] == "ask" and MODE == "modern":
        return ask_in_results(params)
    try:
        result = TOOLS[params["name"]](**params["arguments"])
        return {"content": [{"type": "text", "text": json.dumps(result)}], "isError": False}
    except OSError as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}


def listed(name: str) -> Json:
    return {"name": name, "inputSchema": {"type": "object"}, "_meta": {"ui": UI.get(name)}}


def result_of(method: str, params: Json) -> Json | None:
    match method:
        case "server/discover" if MODE == "modern":
            return {"supportedVersions": ["2026-07-28"], "capabilities": CAPABILITIES}
        case "initialize" if MODE != "modern":
            return {"protocolVersion": "2025-11-25", "capabilities": CAPABILITIES}
        case "tools/list":
            return {"tools": [listed(name) for name in TOOLS]}
        case "tools/call":
            return call(params)
        case "prompts/list":
            return {"prompts": [{"name": "greet", "arguments": [{"name": "who"}]}, {"name": "hidden"}]}
        case "prompts/get":
            text = f"{params['name']} {params['arguments']['who']}"
            return {"messages": [{"role": "user", "content": {"type": "text", "text": text}}]}
        case "resources/list":
            return {"resources": [{"uri": "note://1", "name": "One", "size": time.time_ns()}]}
        case "resources/templates/list":
            return {"resourceTemplates": [{"uriTemplate": "note://{id}", "name": "Note"}]}
        case "resources/read":
            return {"contents": [{"uri": params["uri"], "text": f"{os.environ.get('NAME')} has {params['uri']}"}]}
        case "completion/complete":
            return {"completion": {"values": [params["ref"].get("name") or params["ref"]["uri"]]}}
        case "resources/subscribe":
            subscribed.add(params["uri"])
            return {}
        case "ping":
            return {}
    return None


def handle(message: Json) -> None:
    method, params = message["method"], message.get("params", {})
    if method == "subscriptions/listen":
        subscribed.update(params["notifications"]["resourceSubscriptions"])
    elif params.get("uri") == "note://missing":
        send(id=message["id"], error={"code": -32002, "message": "no such note"})
    elif (result := result_of(method, params)) is not None:
        send(id=message["id"], result=result)
    elif MODE == "fragile":
        os._exit(1)
    else:
        send(id=message["id"], error={"code": -32601, "message": "no such method"})


if MODE == "broken":
    sys.exit(f"cannot sign in with {os.environ.get('KEY')}")
for line in sys.stdin:
    received = json.loads(line)
    if "method" not in received:
        answers.put(received)
    elif "id" in received:
        threading.Thread(target=handle, args=(received,), daemon=True).start()
