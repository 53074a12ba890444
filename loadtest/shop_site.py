"""The site that is polled: ten tools, and the request of a browser on one of its pages."""

from urllib.parse import quote

from .client import Request

PATTERNS = {
    "searchProducts": "",
    "getDeals": "/",
    "filterCategory": "/categories/[...slug]",
    "addToCart": "/products/**",
    "getReviews": "/products/[category]/[id]",
    "compareProducts": "/products/*/compare",
    "updateQuantity": "/cart",
    "placeOrder": "/checkout/*",
    "trackOrder": "/account/orders/[id]",
    "askSupport": "/**/help",
}
PAGE = "/products/kitchen/steel-kettle-17"
TOOLS_OF_PAGE = {"searchProducts", "addToCart", "getReviews"}

TOOLS = [
    {
        "name": name,
        "description": f"Run the shop's {name} action for the visitor, on the page that is open",
        "path": pattern,
        "input_schema": {"type": "object", "properties": {"id": {"type": "string"}, "limit": {"type": "integer"}}},
        "execute_js": f"return window.shop.{name}(args)",
    }
    for name, pattern in PATTERNS.items()
]

BROWSER_HEADERS = {
    "Connection": "keep-alive",
    "sec-ch-ua-platform": '"Windows"',
    "User-Agent": (
        "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) "
        "Chrome/146.0.0.0 Safari/537.36"
    ),
    "sec-ch-ua": '"Chromium";v="146", "Not-A.Brand";v="24", "Google Chrome";v="146"',
    "sec-ch-ua-mobile": "?0",
    "Accept": "*/*",
    "Origin": "https://shop.example",
    "Sec-Fetch-Site": "cross-site",
    "Sec-Fetch-Mode": "cors",
    "Sec-Fetch-Dest": "empty",
    "Referer": "https://shop.example/",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Accept-Language": "en-GB,en;q=0.9",
}


def poll(public_id: str, page: str = PAGE) -> Request:
    return Request("GET", f"/api/sites/{public_id}/config?path={quote(page, safe='')}", BROWSER_HEADERS)
