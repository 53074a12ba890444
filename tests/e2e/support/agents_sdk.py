"""One run of an OpenAI Agents SDK agent for callers.mjs, on either generation of the `mcp` package.

Its model prints what it is given, and makes the call that it reads next.
"""

import asyncio
import json
import sys
from uuid import uuid4

from agents import Agent, Runner, set_tracing_disabled
from agents.items import TResponseOutputItem
from agents.mcp import MCPServerStreamableHttp
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call

MAX_TURNS = 30


def last_text(turn: ModelCall) -> str:
    output = turn.input[-1].get("output", "connected")
    return output if isinstance(output, str) else "".join(part["text"] for part in output)


async def respond(turn: ModelCall) -> list[TResponseOutputItem]:
    print(json.dumps(last_text(turn)), flush=True)
    line = await asyncio.to_thread(sys.stdin.readline)
    if not line:
        return [assistant_message("Done.")]
    call = json.loads(line)
    return [function_call(call["name"], call["arguments"], call_id=uuid4().hex)]


async def serve(url: str, key: str) -> None:
    set_tracing_disabled(True)
    async with MCPServerStreamableHttp({"url": url, "headers": {"Authorization": f"Bearer {key}"}}) as server:
        model = ScriptedModel([ModelStep.respond(respond)] * MAX_TURNS)
        await Runner.run(Agent(name="buyer", model=model, mcp_servers=[server]), "Go shopping.", max_turns=MAX_TURNS)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
