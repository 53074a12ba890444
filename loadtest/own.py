"""Loads a gateway that is already running, with a site and an agent that it already has. Its config is left alone."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from statistics import median
from urllib.parse import SplitResult

from . import Failure, mcp, shop_site, wrk
from .client import Address, Request
from .figures import Figure, Section
from .load import Exchange, Run, Target
from .processes import Bench
from .rounds import Plan
from .scenarios import expect, result_of


def address_of(url: SplitResult) -> Address:
    is_tls = url.scheme == "https"
    return Address(url.port or (443 if is_tls else 80), is_tls, url.hostname or "")


def polls(url: SplitResult) -> Iterator[tuple[str, Target]]:
    headers = {name: value for name, value in shop_site.BROWSER_HEADERS.items() if name != "Accept-Encoding"}
    request = Request("GET", f"{url.path}?{url.query}", {**headers, "Host": url.netloc})
    config = request.send(address_of(url))
    expect("ETag" in config.headers, "a site's config", config)
    fresh = request.with_header("If-None-Match", config.headers["ETag"])
    yield "Config poll, 304", (address_of(url), Exchange(fresh, 304, b""))
    yield "Config poll, 200", (address_of(url), Exchange(request, 200, config.body))


def posts(url: SplitResult, tool: str | None, arguments: object) -> Iterator[tuple[str, Target]]:
    if not (key := os.environ.get("TOOLGATE_AGENT_KEY", "").strip()):
        raise Failure("--agent needs a key of that agent in TOOLGATE_AGENT_KEY")
    agent = mcp.Agent(url.path, key)
    asked = {"tools/list": agent.list_tools()} | ({f"Call of {tool}": agent.call(tool, arguments)} if tool else {})
    for name, bare in asked.items():
        request = bare.with_header("Host", url.netloc)
        response = request.send(address_of(url))
        expect(not result_of(response).get("isError"), "a success", response)
        # A real upstream's responses differ from call to call.
        yield name, (address_of(url), Exchange(request, 200, response.body if name == "tools/list" else None))


def measure(bench: Bench, targets: dict[str, Target], plan: Plan) -> Section:
    steps = sorted({1, min(8, plan.load.connections), plan.load.connections})
    runs: dict[tuple[str, int], list[Run]] = {(name, connections): [] for name in targets for connections in steps}
    for name, connections in plan.orders("your gateway", list(runs)):
        runs[name, connections] += wrk.run(bench, [targets[name]], replace(plan.load, connections=connections))
    figures = []
    for (name, connections), own in runs.items():
        rates = [run.rate() for run in own]
        note = f"p50 {median(run.p50_ms for run in own):.2f} ms, p99 {median(run.p99_ms for run in own):.2f} ms"
        figures.append(Figure(f"{name}, {connections} at once", median(rates), "a second", None, note, rates))
    details = [{"request": name, "connections": at, "runs": list(map(asdict, own))} for (name, at), own in runs.items()]
    return Section("Requests a second", figures, details=details)
