"""A stdio MCP server with fixed results. Its arguments are the core to run on, and the results by method as JSON."""

import json
import os
import re
import sys

# toolgate writes each request's id and method first.
HEAD = re.compile(rb'^\{"jsonrpc":"2.0","id":(\d+),"method":"([^"]+)"', re.MULTILINE)


def serve(results: dict[bytes, bytes]) -> None:
    partial = b""
    while chunk := os.read(0, 1 << 16):
        lines, _, partial = (partial + chunk).rpartition(b"\n")
        # Like a real server, it writes each response by itself.
        for request_id, method in HEAD.findall(lines):
            os.write(1, b'{"jsonrpc":"2.0","id":%s,"result":%s}\n' % (request_id, results[method]))


if __name__ == "__main__":
    os.sched_setaffinity(0, {int(sys.argv[1])})
    serve({method.encode(): result.encode() for method, result in json.loads(sys.argv[2]).items()})
