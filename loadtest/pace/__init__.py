"""One run of `main.rs`, the generator for fixed rates and for many different requests."""

import json
import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

from .. import install
from ..client import Address
from ..load import Exchange, Load, Run
from ..processes import Bench, output_of


@cache
def program() -> Path:
    return install.release_binary("pace")


def request_file(bench: Bench, exchanges: Iterable[Exchange]) -> Path:
    with NamedTemporaryFile(prefix="requests-", dir=bench.folder, delete=False) as file:
        for exchange in exchanges:
            request = exchange.request.encode()
            file.write(b"%d %d %d\n%s" % (exchange.status, zlib.crc32(exchange.body or b""), len(request), request))
        return Path(file.name)


def run(bench: Bench, address: Address, requests: Path, load: Load, rate: float = 0) -> Run:
    command = [program(), f"{address.host}:{address.port}", requests, load.seconds, load.connections, rate]
    return Run(**json.loads(output_of(bench, command)))
