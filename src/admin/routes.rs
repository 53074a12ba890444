//! The admin API's routes, as a plain list.
//!
//! In a pattern, `{name}` is any one segment, `{path}` is all the rest, and another word in braces is one of [`sections`].

use futures_util::future::BoxFuture;
use http::{HeaderMap, Method};
use hyper::body::Incoming;
use serde_json::Value;

use super::apply::Options;
use super::{Admin, Caller, Query};
use crate::approvals::{Status, Topic};
use crate::http::{ApiError, Response};
use crate::store::resources::{Collection, Kind, Resource};

pub struct Request<'a> {
    pub caller: &'a Caller,
    pub method: &'a Method,
    /// After `/admin/v1/`.
    pub path: &'a str,
    pub query: &'a Query,
    pub body: Value,
    /// In place of `body`, for a file.
    pub stream: Option<(HeaderMap, &'a mut Incoming)>,
}

pub enum Reply {
    Json(Value),
    Other(Response),
}

impl From<Value> for Reply {
    fn from(value: Value) -> Self {
        Self::Json(value)
    }
}

impl From<Response> for Reply {
    fn from(response: Response) -> Self {
        Self::Other(response)
    }
}

type Answer<'a> = BoxFuture<'a, Result<Reply, ApiError>>;

struct Route<W> {
    pattern: &'static str,
    handler: for<'a> fn(&'a Admin, &'a W, Place<'a>, Request<'a>) -> Answer<'a>,
}

macro_rules! routes {
    (|$admin:ident, $within:ident, $at:ident, $request:ident| $($pattern:literal => $answer:expr,)*) => {
        &[$(Route {
            pattern: $pattern,
            #[allow(unused_variables, reason = "a route uses only some")]
            handler: |$admin, $within, $at, $request| Box::pin(async move { $answer.map(Reply::from) }),
        }),*]
    };
}

const TOP: &[Route<()>] = routes! { |admin, within, at, r|
    "POST apply" => Ok(admin.apply_document(r.caller, r.body, Options::from_query(r.query)?).await?.to_json()),
    "GET export" => admin.export(r.caller, r.query).await,
    "GET audit" => admin.audit(r.caller, None, r.query).await,
    "GET data-apis" => admin.list(r.caller, Collection::DATA_APIS, r.query).await,
    "GET data-apis/{name}" => admin.get(r.caller, admin.find(Collection::DATA_APIS, at.name).await?).await,
    "PUT data-apis/{name}" => admin.put(None, data_apis(r.caller)?.kind, at.name, r).await,
    "PATCH data-apis/{name}" => admin.patch(None, data_apis(r.caller)?.kind, at.name, r).await,
    "GET data-apis/{name}/tools" => admin.data_api_tools(&admin.find(Collection::DATA_APIS, at.name).await?, r.query),
    "DELETE data-apis/{name}" => admin.delete(r.caller, data_apis(r.caller)?, at.name, r.query).await,
    "POST data-apis/{name}/refresh" => admin.refresh(None, admin.find(data_apis(r.caller)?, at.name).await?, r).await,
    "POST data-apis/{name}/connect" => admin.connect_link(&admin.find(data_apis(r.caller)?, at.name).await?).await,
    "DELETE data-apis/{name}/connect" =>
        admin.disconnect(r.caller, &admin.find(data_apis(r.caller)?, at.name).await?).await,
    "GET workspaces" => admin.list(r.caller, Collection::WORKSPACES, r.query).await,
    "GET workspaces/{name}" => admin.get(r.caller, admin.workspace(r.caller, at.name).await?).await,
    "PUT workspaces/{name}" => admin.put(None, Kind::Workspace, at.name, r).await,
    "PATCH workspaces/{name}" => admin.patch(None, Kind::Workspace, at.name, r).await,
    "DELETE workspaces/{name}" => {
        r.caller.must_be_operator("delete a workspace")?;
        admin.delete(r.caller, Collection::WORKSPACES, at.name, r.query).await
    },
};

/// Under `workspaces/{ws}/`. A handler is given the workspace, which the caller is known to own by then.
const IN_WORKSPACE: &[Route<Resource>] = routes! { |admin, ws, at, r|
    "GET {children}" => admin.list(r.caller, at.collection(ws)?, r.query).await,
    "GET {children}/{name}" => admin.get(r.caller, at.row(admin, ws).await?).await,
    "PUT {children}/{name}" => admin.put(Some(ws), at.collection(ws)?.kind, at.name, r).await,
    "PATCH {children}/{name}" => admin.patch(Some(ws), at.collection(ws)?.kind, at.name, r).await,
    "DELETE {children}/{name}" => admin.delete(r.caller, at.collection(ws)?, at.name, r.query).await,
    "POST {sources}/{name}/refresh" => admin.refresh(Some(ws), at.row(admin, ws).await?, r).await,
    "POST {sources}/{name}/connect" => admin.connect_link(&at.row(admin, ws).await?).await,
    "DELETE {sources}/{name}/connect" => admin.disconnect(r.caller, &at.row(admin, ws).await?).await,
    "GET mcp-servers/{name}/changes" => admin.server_changes(&at.row(admin, ws).await?, r.query).await,
    "POST mcp-servers/{name}/accept" => admin.accept_changes(r.caller, &at.row(admin, ws).await?, &r.body).await,
    "GET tools" => admin.tools(ws, r.query),
    "GET agents/{name}/tools" => admin.agent_tools(&at.row(admin, ws).await?, r.query).await,
    "POST agents/{name}/call" => admin.try_tool(&at.row(admin, ws).await?, r).await,
    "GET sites/{name}/preview" => admin.preview_site(&at.row(admin, ws).await?, r.query),
    "GET webhooks/{name}/deliveries" => admin.deliveries(&at.row(admin, ws).await?, r.query).await,
    "GET lead-lists/{name}/leads" => admin.leads(&at.row(admin, ws).await?, r.query).await,
    "DELETE lead-lists/{name}/leads" => admin.delete_lead(&at.row(admin, ws).await?, r).await,
    "GET lead-lists/{name}/leads.csv" => admin.export_leads(&at.row(admin, ws).await?, r.query).await,
    "POST lead-lists/{name}/leads.csv" => admin.import_leads(&at.row(admin, ws).await?, r).await,
    "GET files" => admin.list_files(ws, r.query).await,
    "GET files/{path}" => admin.download(ws, at.name, r.query).await,
    "PUT files/{path}" => admin.upload(ws, at.name, r).await,
    "DELETE files/{path}" => admin.delete_file(ws, at.name, r.query).await,
    "GET keys" => admin.list_keys(ws, r.query).await,
    "POST keys" => admin.add_key(r.caller, ws, &r.body).await,
    "DELETE keys/{name}" => admin.revoke_key(r.caller, ws, at.name).await,
    "GET credits" => admin.credits(ws).await,
    "POST credits" => admin.add_credits(r.caller, ws, &r.body).await,
    "GET credits/ledger" => admin.ledger(ws, r.query).await,
    "GET usage" => admin.usage(ws, r.query).await,
    "GET usage/hourly" => admin.hourly_usage(ws, r.query).await,
    "GET usage/totals" => admin.usage_totals(ws, r.query).await,
    "GET usage.csv" => admin.export_usage(ws, r.query).await,
    "GET sessions" => admin.sessions(ws, r.query).await,
    "GET compute-usage" => admin.compute_usage(ws, r.query).await,
    "GET audit" => admin.audit(r.caller, Some(ws.id), r.query).await,
    "GET {cases}" => admin.cases(ws, at.topic()?, r.query).await,
    "GET {cases}/{name}" => admin.case(ws, at.topic()?, at.name).await,
    "POST approvals/{name}/approve" => admin.decide(ws, at.topic()?, at.name, Status::Approved, r).await,
    "POST approvals/{name}/deny" => admin.decide(ws, at.topic()?, at.name, Status::Denied, r).await,
    "POST escalations/{name}/answer" => admin.decide(ws, at.topic()?, at.name, Status::Answered, r).await,
    "POST config-requests/{name}/accept" => admin.decide(ws, at.topic()?, at.name, Status::Accepted, r).await,
    "POST config-requests/{name}/reject" => admin.decide(ws, at.topic()?, at.name, Status::Rejected, r).await,
    "POST proposals/{name}/accept" => admin.accept_proposal(ws, at.name, r).await,
    "POST proposals/{name}/reject" => admin.decide(ws, at.topic()?, at.name, Status::Rejected, r).await,
};

/// What a segment of a pattern stands for.
fn sections(segment: &str) -> Vec<String> {
    match segment {
        "{children}" => Kind::CHILDREN.map(section_of).into(),
        "{sources}" => [Kind::Connection, Kind::McpServer].map(section_of).into(),
        "{cases}" => Topic::ALL.map(|topic| topic.section().to_owned()).into(),
        literal => vec![literal.to_owned()],
    }
}

fn section_of(kind: Kind) -> String {
    kind.section().replace('_', "-")
}

/// Every route, with only `{ws}`, `{name}` and `{path}` left open.
#[cfg(feature = "harness")]
pub fn all_routes() -> Vec<String> {
    let nested = IN_WORKSPACE.iter().filter_map(|route| route.pattern.split_once(' ')).flat_map(|(method, path)| {
        let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        sections(first).into_iter().map(move |section| format!("{method} workspaces/{{ws}}/{section}{rest}"))
    });
    TOP.iter().map(|route| route.pattern.to_owned()).chain(nested).collect()
}

/// The first two segments of a matched path.
#[derive(Clone, Copy)]
struct Place<'a> {
    section: &'a str,
    name: &'a str,
}

impl Place<'_> {
    fn collection(self, workspace: &Resource) -> Result<Collection, ApiError> {
        let kind = Kind::CHILDREN.into_iter().find(|kind| section_of(*kind) == self.section);
        Ok(Collection::of(workspace.id, kind.ok_or_else(no_route)?))
    }

    async fn row(self, admin: &Admin, workspace: &Resource) -> Result<Resource, ApiError> {
        admin.find(self.collection(workspace)?, self.name).await
    }

    fn topic(self) -> Result<Topic, ApiError> {
        Topic::ALL.into_iter().find(|topic| topic.section() == self.section).ok_or_else(no_route)
    }
}

fn data_apis(caller: &Caller) -> Result<Collection, ApiError> {
    caller.must_be_operator("edit data APIs").map(|()| Collection::DATA_APIS)
}

impl Admin {
    pub(super) async fn handle(&self, request: Request<'_>) -> Result<Reply, ApiError> {
        match &request.path.trim_end_matches('/').split('/').collect::<Vec<_>>()[..] {
            ["workspaces", name, rest @ ..] if !rest.is_empty() => {
                let workspace = self.workspace(request.caller, name).await?;
                self.dispatch(IN_WORKSPACE, &workspace, rest, request).await
            }
            segments => self.dispatch(TOP, &(), segments, request).await,
        }
    }

    async fn dispatch<W>(
        &self,
        routes: &[Route<W>],
        within: &W,
        segments: &[&str],
        request: Request<'_>,
    ) -> Result<Reply, ApiError> {
        let fits = |(wanted, given): (&str, &&str)| {
            matches!(wanted, "{name}" | "{path}") || sections(wanted).iter().any(|one| one == given)
        };
        let mut allowed = Vec::new();
        for route in routes {
            let Some((method, path)) = route.pattern.split_once(' ') else { continue };
            let (wanted, is_open) = (path.split('/').count(), path.ends_with("{path}"));
            if !(segments.len() == wanted || (is_open && segments.len() > wanted))
                || !path.split('/').zip(segments).all(fits)
            {
                continue;
            }
            if request.method == method {
                let section = segments.first().copied().unwrap_or_default();
                let name = &segments[1..if is_open { segments.len() } else { wanted.min(2) }].join("/");
                return (route.handler)(self, within, Place { section, name }, request).await;
            }
            allowed.push(method);
        }
        Err(if allowed.is_empty() { no_route() } else { ApiError::method_not_allowed(&allowed.join(", ")) })
    }
}

pub(super) fn no_route() -> ApiError {
    ApiError::not_found("the admin API has no such route")
}
