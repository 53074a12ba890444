"""Drives the official Python client: reads {url, key, calls} and prints the Report of clients.mjs."""

import asyncio
import json
import sys
from typing import Any

import httpx2
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel


def on_the_wire(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def outcome(client: Client, call: dict[str, Any], steps: list[dict[str, Any]]) -> dict[str, Any]:
    async def note_step(progress: float, total: float | None, message: str | None) -> None:
        steps.append({"progress": progress, "total": total, "message": message})

    callback = note_step if call.get("progress") else None
    try:
        result = await client.call_tool(
            call["name"], call["arguments"], progress_callback=callback, meta=call.get("_meta")
        )
        return on_the_wire(result)
    except MCPError as error:
        return {"rpcError": error.code}


async def drive(url: str, key: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
    statuses: list[int] = []
    steps: list[dict[str, Any]] = []

    async def note_status(response: httpx2.Response) -> None:
        statuses.append(response.status_code)

    http = httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {key}"},
        event_hooks={"response": [note_status]},
        timeout=30,
        trust_env=False,
    )
    try:
        async with http, Client(streamable_http_client(url, http_client=http)) as client:
            return {
                "version": client.protocol_version,
                "tools": [on_the_wire(tool) for tool in (await client.list_tools()).tools],
                "outcomes": [await outcome(client, call, steps) for call in calls],
                "progress": steps,
            }
    except Exception:
        if statuses and min(statuses) >= 400:
            return {"refused": statuses[-1], "tools": [], "outcomes": []}
        raise


if __name__ == "__main__":
    json.dump(asyncio.run(drive(**json.load(sys.stdin))), sys.stdout)
