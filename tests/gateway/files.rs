//! Files: in the data folder, or with `TEST_FILES_URL` in that bucket.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

async fn deploy(files_mb: u32) -> (Gateway, Agent) {
    let setup = std::env::var("TEST_FILES_URL")
        .into_iter()
        .fold(Setup::new().await, |setup, url| {
            setup.variable("TOOLGATE_FILES_URL", url)
        });
    let gateway = setup.start().await;
    gateway
        .admin(
            "PUT workspaces/acme",
            json!({"quotas": { "files_mb": files_mb }}),
        )
        .await;
    let agent = gateway.agent("bot", json!({})).await;
    (gateway, agent)
}

async fn file(agent: &Agent, tool: &str, arguments: Value) -> Outcome {
    agent.call(&format!("agnt_files_{tool}"), arguments).await
}

fn at(gateway: &Gateway, method: &str, name: &str) -> reqwest::RequestBuilder {
    gateway
        .client
        .request(
            method.parse().unwrap(),
            format!("{}/admin/v1/workspaces/acme/files/{name}", gateway.url),
        )
        .bearer_auth(TOKEN)
}

/// Only the stored files have rows, and on disk only they have objects.
async fn swept(gateway: &Gateway, stored: usize) {
    let folders = || {
        gateway
            .setup
            .folder
            .path()
            .join("files")
            .read_dir()
            .into_iter()
            .flatten()
            .map(|folder| folder.unwrap().path())
    };
    let objects = || {
        folders()
            .filter(|folder| !folder.ends_with("replicas"))
            .flat_map(|folder| folder.read_dir().unwrap())
            .count()
    };
    let expected = (
        stored,
        if std::env::var("TEST_FILES_URL").is_ok() {
            0
        } else {
            stored
        },
    );
    eventually("the rest is deleted", async || {
        (gateway.setup.database.count("files").await, objects()) == expected
    })
    .await;
}

#[tokio::test]
async fn an_agent_uploads_lists_and_reads() {
    let (gateway, agent) = deploy(1).await;
    let content = "aé€😀\"\n".repeat(3);
    assert_eq!(
        file(
            &agent,
            "upload",
            json!({"name": "notes/é 1.md", "text": content})
        )
        .await
        .json()["content_type"],
        "text/markdown"
    );
    for length in 4..8 {
        let (mut read, mut offset) = (String::new(), json!(0));
        while !offset.is_null() {
            let mut part = file(
                &agent,
                "read",
                json!({"name": "notes/é 1.md", "offset": offset, "length": length}),
            )
            .await
            .json();
            read += text(&part["text"]);
            offset = part["next_offset"].take();
        }
        assert_eq!(read, content);
    }
    assert!(
        text(
            &file(&agent, "read", json!({"name": "notes/é 1.md", "offset": 2}))
                .await
                .json()["text"]
        )
        .starts_with('€')
    );

    file(
        &agent,
        "upload",
        json!({"name": "dot.png", "base64": "data:image/png;base64,iVBO\nRw"}),
    )
    .await
    .json();
    assert_eq!(
        file(&agent, "read", json!({"name": "dot.png"})).await.0["content"],
        json!([{"type": "image", "mimeType": "image/png", "data": "iVBORw=="}])
    );
    file(
        &agent,
        "upload",
        json!({"name": "notes/blob", "base64": "/wA="}),
    )
    .await
    .json();
    file(&agent, "upload", json!({"name": "empty.txt", "text": ""}))
        .await
        .json();
    assert_eq!(
        file(&agent, "read", json!({"name": "empty.txt"}))
            .await
            .json()["text"],
        ""
    );
    assert!(
        file(&agent, "read", json!({"name": "notes/blob"}))
            .await
            .says("not text")
    );
    let first = file(&agent, "list", json!({"prefix": "notes/", "limit": 1}))
        .await
        .json();
    let second = file(
        &agent,
        "list",
        json!({"prefix": "notes/", "cursor": first["next_cursor"]}),
    )
    .await
    .json();
    assert_eq!(
        json!([
            first["items"][0]["name"],
            column(second["items"].as_array().unwrap(), "name")
        ]),
        json!(["notes/blob", ["notes/é 1.md"]])
    );

    for (arguments, cause) in [
        (json!({"name": "../other/x", "text": ""}), "no file name"),
        (json!({"name": "a\0", "text": ""}), "no file name"),
        (json!({"name": "x", "base64": "not base64!"}), "not base64"),
        (json!({"name": "x"}), "either"),
        (
            json!({"name": "x", "text": "", "content_type": "text/plain\r\nX: 1"}),
            "no media type",
        ),
        (json!({"name": "dot.png", "text": ""}), "set `overwrite`"),
        (json!({"name": "x", "text": "x".repeat(1 << 20)}), "quota"),
    ] {
        assert!(
            file(&agent, "upload", arguments).await.says(cause),
            "{cause}"
        );
    }
    assert_eq!(
        file(&agent, "get", json!({"name": "x"})).await.code(),
        "NOT_FOUND"
    );
    swept(&gateway, 4).await;
}

#[tokio::test]
async fn a_link_serves_one_version_and_never_as_a_page() {
    let (gateway, agent) = deploy(1).await;
    let page = json!({"name": "a\".html", "text": "<script>1</script>", "overwrite": true});
    file(&agent, "upload", page.clone()).await.json();
    let url = text(
        &file(&agent, "get", json!({"name": "a\".html"}))
            .await
            .json()["url"],
    )
    .to_owned();
    let get = async |url: &str| gateway.client.get(url).send().await.unwrap();
    let download = get(&url).await;
    let headers = [
        "content-type",
        "content-disposition",
        "content-security-policy",
        "x-content-type-options",
    ]
    .map(|name| download.headers()[name].to_str().unwrap());
    assert_eq!(
        headers,
        [
            "application/octet-stream",
            "attachment; filename*=UTF-8''a%22%2Ehtml",
            "sandbox; default-src 'none'",
            "nosniff"
        ]
    );
    assert_eq!(download.text().await.unwrap(), "<script>1</script>");
    for forged in [
        url.replace("expires=", "expires=1"),
        format!("{url}0"),
        url.split('?').next().unwrap().to_owned(),
    ] {
        assert_eq!(get(&forged).await.status(), 403);
    }
    file(&agent, "upload", page).await.json();
    assert_eq!(get(&url).await.status(), 404);
    swept(&gateway, 1).await;
    gateway
        .admin("DELETE workspaces/acme?purge", Value::Null)
        .await;
    swept(&gateway, 0).await;
}

#[tokio::test]
async fn large_files_stream_both_ways_within_the_quota() {
    let (gateway, _) = deploy(30).await;
    let content: bytes::Bytes = (0..20_000_003_u32).map(|at| (at % 251) as u8).collect();
    let put = async |name| {
        at(&gateway, "PUT", name)
            .body(content.clone())
            .send()
            .await
            .map(|response| response.status().as_u16())
    };
    assert_eq!(
        [
            put("big/leads.csv").await.unwrap(),
            put("big%2Fleads.csv").await.unwrap()
        ],
        [200, 200]
    );
    assert!(
        at(&gateway, "GET", "big/leads.csv")
            .send()
            .await
            .unwrap()
            .bytes()
            .await
            .unwrap()
            == content
    );

    // One is refused by its length, one when it has sent too much, and one hangs up.
    let megabytes = |count| {
        ["100000\r\n", &"x".repeat(1 << 20), "\r\n"]
            .concat()
            .repeat(count)
    };
    for (framing, body, expected) in [
        ("content-length: 20000000", String::new(), "HTTP/1.1 413"),
        ("transfer-encoding: chunked", megabytes(11), "HTTP/1.1 413"),
        ("transfer-encoding: chunked", megabytes(10), ""),
    ] {
        let mut stream = tokio::net::TcpStream::connect(&gateway.addresses()[0])
            .await
            .unwrap();
        let request = format!(
            "PUT /admin/v1/workspaces/acme/files/more HTTP/1.1\r\nauthorization: Bearer {TOKEN}\r\n{framing}\r\n\r\n{body}"
        );
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut status = vec![0; expected.len()];
        stream.read_exact(&mut status).await.unwrap();
        assert_eq!(status, expected.as_bytes());
        drop(stream);
        swept(&gateway, 1).await;
    }
    assert_eq!(
        gateway.show("workspaces/acme/files").await["used_bytes"],
        20_000_003
    );

    at(&gateway, "DELETE", "big/leads.csv")
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    let racing = futures_util::future::join_all(["a", "b", "c"].map(put)).await;
    assert_eq!(
        racing
            .iter()
            .filter(|outcome| matches!(outcome, Ok(200)))
            .count(),
        1
    );
}

async fn replace(agent: &Agent, name: &str) -> Outcome {
    file(
        agent,
        "upload",
        json!({"name": name, "text": "new", "overwrite": true}),
    )
    .await
}

#[tokio::test]
async fn by_default_an_agent_reads_all_and_replaces_only_its_own() {
    let (gateway, agent) = deploy(1).await;
    at(&gateway, "PUT", "policy.md")
        .body("the admin's")
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    replace(&gateway.agent("other", json!({})).await, "other.md")
        .await
        .json();
    for name in ["policy.md", "/policy.md", "other.md"] {
        assert!(replace(&agent, name).await.says("only your own"), "{name}");
    }
    assert_eq!(
        file(&agent, "read", json!({"name": "policy.md"}))
            .await
            .json()["text"],
        "the admin's"
    );
    assert!(
        replace(&agent, "own.md").await.is_success()
            && replace(&agent, "own.md").await.is_success()
    );
}

#[tokio::test]
async fn patterns_say_what_an_agent_reads_and_writes() {
    let (gateway, _) = deploy(1).await;
    for name in ["in_box/a", "inxbox/a", "out/a", "secret"] {
        at(&gateway, "PUT", name)
            .body("old")
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
    }
    let agent = gateway
        .agent(
            "narrow",
            json!({"files": {"read": ["in_box/", "out/*"], "write": ["out/*"]}}),
        )
        .await;
    assert_eq!(
        column(
            file(&agent, "list", json!({})).await.json()["items"]
                .as_array()
                .unwrap(),
            "name"
        ),
        json!(["in_box/a", "out/a"])
    );
    for tool in ["get", "read"] {
        assert_eq!(
            file(&agent, tool, json!({"name": "secret"})).await.code(),
            "NOT_FOUND"
        );
    }
    assert!(
        replace(&agent, "out/a").await.is_success()
            && replace(&agent, "in_box/b").await.says("may not write")
    );
}

#[tokio::test]
async fn an_upload_is_refused_while_replicas_have_different_stores() {
    let (first, agent) = deploy(1).await;
    let stranger = Setup::on(&first.setup.database).start().await;
    assert!(replace(&agent, "a").await.says("different file stores"));
    assert_eq!(
        at(&stranger, "PUT", "a")
            .body("x")
            .send()
            .await
            .unwrap()
            .status(),
        409
    );
    drop(stranger);

    let twin = Setup {
        folder: Setup::on(&first.setup.database).folder,
        ..first.setup.clone()
    };
    std::os::unix::fs::symlink(
        first.setup.folder.path().join("files"),
        twin.folder.path().join("files"),
    )
    .unwrap();
    let twin = twin.start().await;
    replace(&agent, "a").await.json();
    assert_eq!(
        file(&agent.at(&twin), "read", json!({"name": "a"}))
            .await
            .json()["text"],
        "new"
    );
}
