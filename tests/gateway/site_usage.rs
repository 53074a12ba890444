//! What a site's owner sees of the use of its tools.

use crate::site_calls::{SITE, Shop};
use crate::support::*;

#[tokio::test]
async fn reports_are_summed_by_tool_and_only_known_names_and_kinds_are_kept() {
    let vendor = Upstream::ok().await;
    let shop = Shop::of(&vendor).await;
    assert_eq!(shop.usage().await["last_seen_at"], Value::Null);
    shop.tools().await;
    shop.find("1").await;
    let report = json!([
        {"tool": "scroll", "ms": 30}, {"tool": "scroll", "ms": u64::MAX, "error": "<script>"}, {"tool": "scroll", "error": "CODE_NOT_LOADED"},
        {"tool": "invented", "ms": 1}, {"tool": "find", "ms": 1},
    ]);
    assert_eq!(shop.send(1, "reports", report.clone()).await.0, 204);
    assert_eq!(
        shop.send(
            1,
            "reports",
            json!(vec![json!({"tool": "scroll", "ms": 1}); 101])
        )
        .await
        .0,
        400
    );
    assert_eq!(
        shop.post(1, "reports", &report)
            .send()
            .await
            .unwrap()
            .status(),
        403
    );

    let shop = Shop {
        gateway: shop.gateway.stop().start().await,
        ..shop
    };
    let usage = shop.usage().await;
    let all = |list: &str, key| column(usage[list].as_array().unwrap(), key);
    assert_eq!(
        [
            all("days", "tool"),
            all("days", "calls"),
            all("days", "failures")
        ],
        [json!(["find", "scroll"]), json!([1, 2]), json!([0, 1])]
    );
    assert_eq!(usage["days"][1]["total_ms"], 600_030);
    assert_eq!(
        [all("errors", "kind"), all("unregistered", "kind")],
        [json!(["Error"]), json!(["CODE_NOT_LOADED"])]
    );
    assert!(usage["last_seen_at"].is_string());
    let printed = shop
        .gateway
        .cli(&["site-usage", "acme", "shop"])
        .await
        .unwrap();
    assert!(printed.contains("scroll: calls 2, failures 1"), "{printed}");

    shop.gateway
        .admin(&format!("PATCH {SITE}"), json!({"analytics": false}))
        .await;
    shop.send(1, "reports", report).await;
    assert_eq!(shop.find("1").await.0, 200);
    assert_eq!(shop.usage().await["days"], usage["days"]);
}
