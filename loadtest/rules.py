"""Measures a priced call that passes ten rules beside the same call by an agent that has none."""

from pathlib import Path

from . import gateway, mcp, scenarios, shop_api
from .figures import Figure, Section
from .ledger import WORKSPACE, Ledger
from .processes import Bench
from .rounds import Plan, measure_by_turns

CPU_TARGET = 1.05
# The call passes each of these, and is then allowed by a tenth rule.
DENIALS: list[shop_api.Json] = [
    {"body.items.quantity": {"gt": 100}},
    {"body.items.sku": {"matches": "^GIFT-"}},
    {"body.address.country": {"not_in": ["GB", "IE", "FR", "DE"]}},
    {"body.address.postal_code": {"matches": "^(JE|GY)"}},
    {"body.customer.email": {"matches": "@competitor[.]example$"}},
    {"body.note": {"matches": "(?i)urgent"}},
    {"currency": {"neq": "gbp"}},
    {"notify": False},
    {"store_id": ["st_closed", "st_test"]},
]


def measure(bench: Bench, binary: Path, upstream_port: int, plan: Plan) -> Section:
    ledger = Ledger(gateway.start(bench, binary, upstream_port))
    scenarios.open_workspace(ledger.gateway, upstream_port, {"shop": shop_api.document(shop_api.NOUNS)})
    tools = [shop_api.CALL_TOOL]
    rules = [{"tools": tools, "when": when, "then": "deny"} for when in DENIALS]
    rules.append({"tools": tools, "when": {"body.items.quantity": {"lte": 10}}, "then": "allow"})
    plain = scenarios.agent_config(["data_shop_*"])
    configs = {"ruled": plain | {"writes": "deny", "rules": rules}, "plain": plain}
    agents = [mcp.Agent.of(ledger.gateway.admin("PUT", f"{WORKSPACE}/agents/{slug}", c)) for slug, c in configs.items()]

    stage = scenarios.Stage(bench, ledger, ledger.gateway, upstream_port)
    sides = [stage.priced_call(agent, shop_api.CALL_TOOL, shop_api.RESPONSE) for agent in agents]
    measured = measure_by_turns(bench, ledger, "rules", sides, plan.finer())
    ruled, unruled = ([turn.cpu_us for turn in turns] for turns in measured)
    ledger.audit()
    figure = Figure.ratio("CPU of a call that passes ten rules, over one with none", ruled, unruled, "µs", CPU_TARGET)
    return Section("Rules", [figure])
