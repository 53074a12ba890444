//! The demo's shop: a small API for the agents to call, and a page for the snippet to run on.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::header::CONTENT_SECURITY_POLICY;
use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::admin::Query;
use crate::config::random_token;
use crate::http::{ApiError, Response, boxed, json_response, read_request, typed_response};

pub const SPEC: &str = include_str!("shop.yaml");
const INITIAL_STOCK: u64 = 120;
const MAX_ORDERS: usize = 100;
/// The id, name and price in cents of each product.
const PRODUCTS: [(&str, &str, u64); 6] = [
    ("mug", "Stoneware mug", 1_400),
    ("travel-mug", "Insulated travel mug", 2_600),
    ("kettle", "Gooseneck kettle", 5_900),
    ("grinder", "Hand grinder", 4_200),
    ("beans", "House blend beans, 250 g", 1_100),
    ("filters", "Paper filters, 100", 600),
];

pub struct Shop {
    pub address: SocketAddr,
    /// The API key that the routes of stock and orders require, so that the demo shows a credential that the agents never see.
    pub key: String,
    page: OnceLock<Page>,
    /// Newest first.
    orders: Mutex<VecDeque<Value>>,
}

struct Page {
    html: Bytes,
    policy: HeaderValue,
}

impl Shop {
    pub async fn start() -> std::io::Result<Arc<Self>> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let shop = Arc::new(Self {
            address: listener.local_addr()?,
            key: random_token::<16>("shop_"),
            page: OnceLock::new(),
            orders: Mutex::default(),
        });
        tokio::spawn(boxed(Arc::clone(&shop).accept_connections(listener)));
        Ok(shop)
    }

    async fn accept_connections(self: Arc<Self>, listener: TcpListener) {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(boxed(Arc::clone(&self).serve_connection(stream)));
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) {
        let service = service_fn(|request| async {
            let result = self.handle(request).await;
            Ok::<_, Infallible>(result.unwrap_or_else(ApiError::into_response))
        });
        let _ = http1::Builder::new()
            .serve_connection(TokioIo::new(stream), service)
            .await;
    }

    /// The key of one customer's own account.
    pub fn key_of(&self, customer: &str) -> String {
        format!("{}_{customer}", self.key)
    }

    /// Whose key it is.
    fn account_of<'a>(&self, key: &'a str) -> Option<&'a str> {
        match key.strip_prefix(&self.key)? {
            "" => Some("shared"),
            customer => customer.strip_prefix('_'),
        }
    }

    /// Renders the shop's page with the site's snippet, under a policy that allows no more than that needs.
    pub fn set_snippet(&self, snippet: &str, gateway: &str, public_id: &str) -> anyhow::Result<()> {
        let site = format!("{gateway}/api/sites/{public_id}/");
        let policy = format!(
            "default-src 'none'; script-src 'self' {gateway}/snippet.js {site}; connect-src 'self' {site}; \
            style-src 'self'; img-src data:; base-uri 'none'"
        );
        let html = include_str!("shop.html").replace("<!-- snippet -->", snippet);
        let _ = self.page.set(Page {
            html: html.into(),
            policy: policy.try_into()?,
        });
        Ok(())
    }

    async fn handle(&self, request: Request<Incoming>) -> Result<Response, ApiError> {
        let (request, body) = request.into_parts();
        let file = |content_type, bytes: Bytes| {
            Ok(typed_response(
                StatusCode::OK,
                HeaderValue::from_static(content_type),
                bytes,
            ))
        };
        let segments: Vec<_> = request.uri.path().split('/').skip(1).collect();
        let account = request
            .headers
            .get("x-shop-key")
            .and_then(|key| self.account_of(key.to_str().ok()?));
        let document = match (request.method.as_str(), &segments[..]) {
            ("GET", ["api", "products"]) => search(&Query::parse(request.uri.query())),
            ("GET", ["api", "products", id]) => product(id)?,
            (_, ["api", ..]) if account.is_none() => {
                return Err(ApiError::unauthorized("send the shop's key as X-Shop-Key"));
            }
            ("GET", ["api", "stock", id]) => self.stock(id)?,
            ("GET", ["api", "orders"]) => json!({"orders": *self.orders.lock()}),
            ("POST", ["api", "orders"]) => {
                let body = read_request(body, 1 << 20, None).await?;
                let order = serde_json::from_slice(&body).unwrap_or_default();
                let placed = self.place_order(&order, account)?;
                return Ok(json_response(StatusCode::CREATED, &placed));
            }
            (method @ ("GET" | "DELETE"), ["api", "orders", id]) => {
                let mut orders = self.orders.lock();
                let order = orders
                    .iter_mut()
                    .find(|order| order["id"].as_u64() == id.parse().ok());
                let order = order.ok_or_else(|| ApiError::not_found("there is no such order"))?;
                if method == "DELETE" {
                    order["status"] = json!("cancelled");
                }
                order.clone()
            }
            (_, ["api", ..]) => return Err(ApiError::not_found("the shop has no such route")),
            (_, ["shop.js"]) => {
                return file(
                    "text/javascript; charset=utf-8",
                    Bytes::from_static(include_bytes!("shop.js")),
                );
            }
            (_, ["shop.css"]) => {
                return file(
                    "text/css; charset=utf-8",
                    Bytes::from_static(include_bytes!("shop.css")),
                );
            }
            _ => {
                let page = self
                    .page
                    .get()
                    .ok_or_else(|| ApiError::unavailable("the demo is starting"))?;
                let mut response = file("text/html; charset=utf-8", page.html.clone())?;
                response
                    .headers_mut()
                    .insert(CONTENT_SECURITY_POLICY, page.policy.clone());
                return Ok(response);
            }
        };
        Ok(json_response(StatusCode::OK, &document))
    }

    fn stock(&self, id: &str) -> Result<Value, ApiError> {
        product(id)?;
        let orders = self.orders.lock();
        let placed = orders.iter().filter(|order| order["status"] == "placed");
        let items = placed
            .filter_map(|order| order["items"].as_array())
            .flatten();
        let sold = items
            .filter(|item| item["product_id"] == id)
            .filter_map(|item| item["quantity"].as_u64());
        Ok(json!({"id": id, "in_stock": sold.fold(INITIAL_STOCK, u64::saturating_sub)}))
    }

    fn place_order(&self, order: &Value, account: Option<&str>) -> Result<Value, ApiError> {
        let Some(items) = order["items"].as_array() else {
            return Err(ApiError::invalid("an order needs `items`"));
        };
        let mut total = 0;
        for item in items {
            let product = product(item["product_id"].as_str().unwrap_or_default())?;
            let price = product["price_cents"].as_u64().unwrap_or_default();
            let quantity = item["quantity"].as_u64().unwrap_or(1).min(99);
            total += price * quantity;
        }
        let mut orders = self.orders.lock();
        let latest_id = orders.front().and_then(|latest| latest["id"].as_u64());
        let id = latest_id.unwrap_or(1_000) + 1;
        let placed = json!({"id": id, "status": "placed", "account": account, "email": order["email"], "items": order["items"], "total_cents": total});
        orders.push_front(placed.clone());
        orders.truncate(MAX_ORDERS);
        Ok(placed)
    }
}

fn product(id: &str) -> Result<Value, ApiError> {
    let (id, name, price) = PRODUCTS
        .iter()
        .find(|product| product.0 == id)
        .ok_or_else(|| ApiError::not_found("there is no such product"))?;
    Ok(json!({"id": id, "name": name, "price_cents": price}))
}

fn search(query: &Query) -> Value {
    let words = query.text("query").unwrap_or_default().to_lowercase();
    let max_price = query
        .text("max_price_cents")
        .and_then(|price| price.parse().ok())
        .unwrap_or(u64::MAX);
    let mut products = Vec::new();
    for (id, name, price) in PRODUCTS {
        let name = name.to_lowercase();
        if price <= max_price
            && words.split(' ').all(|word| name.contains(word))
            && let Ok(product) = product(id)
        {
            products.push(product);
        }
    }
    json!({"products": products})
}
