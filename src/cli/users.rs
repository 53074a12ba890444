//! `toolgate user`: a workspace's users, with their clients and their accounts.

use clap::{Args, Subcommand};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde_json::{Value, json};
use uuid::Uuid;

use super::remote::{Server, text};
use super::target::Workspace;
use super::{print, printable};
use crate::config::Slug;

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    workspace: Workspace,
}

#[derive(Args)]
struct User {
    /// The user's id or name; `member:` or `app:` before a name says which kind of user
    user: String,
}

#[derive(Args)]
struct Account {
    #[command(flatten)]
    user: User,
    /// The connection's slug
    source: Slug,
    /// The source is an MCP server
    #[arg(long)]
    mcp_server: bool,
}

#[derive(Subcommand)]
enum Action {
    /// List the members who have signed in, and the users that applications have named
    List,
    /// List a user's clients and accounts
    Show(User),
    /// Delete a user's keys, clients, accounts and memories
    Remove(User),
    /// Give a user an account at a source, with a key that is read from standard input
    Connect(Account),
    /// Delete a user's account at a source
    Disconnect(Account),
    /// Revoke one client or minted token
    Revoke {
        /// The grant's id, from `user show`
        grant: Uuid,
    },
}

impl User {
    fn encoded(&self) -> String {
        utf8_percent_encode(&self.user, NON_ALPHANUMERIC).to_string()
    }

    fn path(&self, workspace: &Slug) -> String {
        format!("workspaces/{workspace}/users/{}", self.encoded())
    }
}

impl Account {
    fn path(&self, workspace: &Slug) -> String {
        let section = if self.mcp_server {
            "mcp-servers"
        } else {
            "connections"
        };
        format!(
            "workspaces/{workspace}/{section}/{}/accounts/{}",
            self.source,
            self.user.encoded()
        )
    }
}

impl Command {
    pub async fn run(self) -> anyhow::Result<()> {
        let server = &self.workspace.server;
        let workspace = &self.workspace.slug().await?;
        let (path, done) = match self.action {
            Action::List => return list(server, workspace).await,
            Action::Show(user) => return show(server, workspace, &user).await,
            Action::Remove(user) => (user.path(workspace), "removed"),
            Action::Connect(account) => return connect(server, workspace, &account).await,
            Action::Disconnect(account) => (account.path(workspace), "disconnected"),
            Action::Revoke { grant } => {
                (format!("workspaces/{workspace}/grants/{grant}"), "revoked")
            }
        };
        server.send(Method::DELETE, &path, &Value::Null).await?;
        print(&format!("{done}\n"))
    }
}

/// It says who got the account, because a mistyped name makes a new user.
async fn connect(server: &Server, workspace: &Slug, account: &Account) -> anyhow::Result<()> {
    let body = json!({"secret": std::io::read_to_string(std::io::stdin())?});
    let stored = server
        .send(Method::PUT, &account.path(workspace), &body)
        .await?;
    let path = format!("workspaces/{workspace}/users/{}", text(&stored["user_id"]));
    let user = server.get(&path).await?;
    let kind = if user["is_member"] == true {
        "the member"
    } else {
        "the application's user"
    };
    print(&printable(&format!(
        "connected {kind} {}\n",
        text(&user["name"])
    )))
}

async fn list(server: &Server, workspace: &Slug) -> anyhow::Result<()> {
    let row = |[id, kind, role, name]: [&str; 4]| format!("{id:36}  {kind:6}  {role:8}  {name}\n");
    let mut out = row(["ID", "KIND", "ROLE", "NAME"]);
    for user in server
        .list_all(&format!("workspaces/{workspace}/users?limit=1000&"))
        .await?
    {
        let kind = if user["is_member"] == true {
            "member"
        } else {
            "app"
        };
        out += &row([
            text(&user["id"]),
            kind,
            text(&user["role"]),
            text(&user["name"]),
        ]);
    }
    print(&printable(&out))
}

async fn show(server: &Server, workspace: &Slug, named: &User) -> anyhow::Result<()> {
    let user = server.get(&named.path(workspace)).await?;
    let path = |collection: &str| {
        format!(
            "workspaces/{workspace}/{collection}?user={}&",
            text(&user["id"])
        )
    };
    let row = |[id, expires, agent, client]: [&str; 4]| {
        format!("{id:36}  {expires:19.19}  {agent:16}  {client}\n")
    };
    let mut out = row(["GRANT", "ENDS (UTC)", "AGENT", "CLIENT"]);
    for grant in server.list_all(&path("grants")).await? {
        out += &row(["id", "expires_at", "agent", "client_name"].map(|field| text(&grant[field])));
    }
    let row = |[source, status]: [&str; 2]| format!("{source:36}  {status}\n");
    out += &format!("\n{}", row(["ACCOUNT AT", "STATUS"]));
    for account in server.list_all(&path("accounts")).await? {
        let status = if account["connected"] == true {
            "connected"
        } else {
            text(&account["reason"])
        };
        out += &row([text(&account["source"]), status]);
    }
    print(&printable(&out))
}
