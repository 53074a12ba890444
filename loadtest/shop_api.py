"""The data API that the agent uses: an OpenAPI document of 50 operations, and one call with its response."""

from collections.abc import Iterable

from .client import compact

Json = dict[str, object]

SECRET = "sk_loadtest_4f9c2b7e1d8a4c6fb3e5a7d9c1f0e2b4"
NOUNS = ("order", "quote", "invoice", "refund", "shipment", "transfer", "booking", "subscription", "rental", "claim")

CALL_TOOL = "data_shop_create_order"
CALL_PATH = "/v1/stores/st_8f3k2m/orders"
CUSTOMER = {"email": "mira.okafor@example.com", "name": "Mira Okafor"}
ADDRESS = {"line1": "14 Harbour Street", "city": "Bristol", "postal_code": "BS1 4RN", "country": "GB"}
ORDER: Json = {
    "customer": CUSTOMER,
    "address": ADDRESS,
    "items": [{"sku": "KETTLE-17-STEEL", "quantity": 1}, {"sku": "MUG-350-BLUE", "quantity": 4}],
    "note": "Leave with the neighbour at number 16",
}
# A path parameter, two query parameters, a header and a nested body.
ARGUMENTS: Json = {
    "store_id": "st_8f3k2m",
    "currency": "gbp",
    "notify": True,
    "Idempotency-Key": "7b1e6c52-93a4-4d0f-8c27-5e9a1f3b6d48",
    "body": ORDER,
}
# Its one mistake lies deep in the body.
INVALID_ARGUMENTS: Json = {**ARGUMENTS, "body": {"customer": CUSTOMER, "items": [{"sku": "MUG", "quantity": 0}]}}

# nginx would take a dollar sign in this for a variable.
RESPONSE = compact(
    {
        "id": "ord_01J9ZK4T7M2Q8XWB5N3C6VHD0E",
        "object": "order",
        "store_id": "st_8f3k2m",
        "status": "confirmed",
        "currency": "gbp",
        "created_at": "2026-03-14T09:26:53.589Z",
        "customer": {"id": "cus_Q7mX2pLk9RtB4w", **CUSTOMER, "orders_count": 7, "marketing_opt_in": False},
        "address": {**ADDRESS, "line2": None},
        "items": [
            {"sku": "KETTLE-17-STEEL", "name": "Steel kettle, 1.7 l", "quantity": 1, "amount": 4999, "tax_rate": 0.2},
            {"sku": "MUG-350-BLUE", "name": "Stoneware mug, blue", "quantity": 4, "amount": 3400, "tax_rate": 0.2},
        ],
        "totals": {"subtotal": 8399, "discount": 0, "shipping": 395, "tax": 1759, "total": 10553},
        "payment": {"id": "pay_3Nf8Tz1Ya6Hc", "method": "card", "brand": "visa", "last4": "4242", "captured": True},
        "delivery": {"carrier": "parcel-post", "service": "tracked-48", "estimated_on": "2026-03-17"},
        "note": "Leave with the neighbour at number 16",
        "tags": ["web", "returning-customer"],
        "url": "https://shop.example/orders/ord_01J9ZK4T7M2Q8XWB5N3C6VHD0E",
    }
)
LARGE_TOOL = "data_shop_create_quote"
LARGE_PATH = "/v1/stores/st_8f3k2m/quotes"
LARGE_RESPONSE = b"[%s]" % b",".join([RESPONSE] * (1_000_000 // len(RESPONSE) + 1))
# Whatever starts like this is handled like `CALL_PATH`.
FLEET_PATH = "/v1/stores/st_8f3k2m/kind"


def content(response: bytes) -> list[Json]:
    return [{"type": "text", "text": response.decode()}]


def record(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "required": required, "properties": properties, "additionalProperties": False}


def text(most: int) -> Json:
    return {"type": "string", "maxLength": most}


def parameter(name: str, place: str, schema: Json) -> Json:
    return {"name": name, "in": place, "required": place == "path", "schema": schema}


def operation(name: str, summary: str, parameters: list[Json], body: Json | None = None) -> Json:
    made: Json = {"operationId": name, "summary": summary, "parameters": parameters}
    if body:
        made["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return made | {"responses": {"200": {"description": "The result."}}}


ID = text(32)
OPTIONS: dict[str, Json] = {
    "currency": {"type": "string", "enum": ["eur", "gbp", "usd"]},
    "notify": {"type": "boolean"},
    "Idempotency-Key": text(64),
}
ITEM = record(["sku", "quantity"], sku=text(40), quantity={"type": "integer", "minimum": 1, "maximum": 999})
DRAFT = record(
    ["customer", "items"],
    customer=record(["email"], email=text(254), name=text(100)),
    address=record(["line1", "country"], line1=text(100), city=text(60), postal_code=text(12), country=text(2)),
    items={"type": "array", "minItems": 1, "items": ITEM},
    note=text(500),
)


def paths(noun: str) -> Json:
    store, own = parameter("store_id", "path", ID), parameter(f"{noun}_id", "path", ID)
    paging = [parameter("limit", "query", {"type": "integer", "maximum": 100}), parameter("cursor", "query", text(64))]
    places = {"currency": "query", "notify": "query", "Idempotency-Key": "header"}
    options = [parameter(name, place, OPTIONS[name]) for name, place in places.items()]
    change = record(["note"], note=text(500))
    return {
        f"/stores/{{store_id}}/{noun}s": {
            "get": operation(f"list_{noun}s", f"List a store's {noun}s, newest first", [store, *paging]),
            "post": operation(f"create_{noun}", f"Create a customer's {noun}", [store, *options], DRAFT),
        },
        f"/stores/{{store_id}}/{noun}s/{{{noun}_id}}": {
            "get": operation(f"get_{noun}", f"Get one {noun} with its totals", [store, own]),
            "patch": operation(f"update_{noun}", f"Change the {noun}'s note", [store, own], change),
            "delete": operation(f"cancel_{noun}", f"Cancel an open {noun}", [store, own]),
        },
    }


def document(nouns: Iterable[str]) -> Json:
    items = {path: item for noun in nouns for path, item in paths(noun).items()}
    return {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": items}


def tools(slug: str, nouns: Iterable[str]) -> list[str]:
    names = ("list_{}s", "create_{}", "get_{}", "update_{}", "cancel_{}")
    return [f"data_{slug}_{name.format(noun)}" for noun in nouns for name in names]
