//! The admin API's routes, as a plain list.
//!
//! A pattern is a method, a path, the query parameters that it takes, and the name of its body in `openapi.yaml`.
//! In a path, `{name}` is any one segment, `{path}` is all the rest, and another word in braces is one of [`sections`].

use futures_util::future::BoxFuture;
use http::{HeaderMap, Method};
use hyper::body::Incoming;
use serde_json::Value;

use super::apply::Options;
use super::{Admin, Caller, Query};
use crate::approvals::{CaseKind, Status};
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
    summary: &'static str,
    handler: for<'a> fn(&'a Admin, &'a W, PathParams<'a>, Request<'a>) -> Answer<'a>,
}

macro_rules! routes {
    (|$admin:ident, $within:ident, $at:ident, $request:ident| $($pattern:literal: $summary:literal => $answer:expr,)*) => {
        &[$(Route {
            pattern: $pattern,
            summary: $summary,
            #[allow(unused_variables, reason = "a route uses only some")]
            handler: |$admin, $within, $at, $request| Box::pin(async move { $answer.map(Reply::from) }),
        }),*]
    };
}

const TOP: &[Route<()>] = routes! { |admin, within, at, r|
    "POST apply?dry_run&prune&purge&refresh&force&reset config": "Apply a whole config in one transaction" =>
        Ok(admin.apply_document(r.caller, r.body, Options::from_query(r.query)?).await?.to_json()),
    "GET export": "Export the config, without secrets" =>
        admin.export(r.caller).await,
    "GET audit?limit&cursor": "List the audit log" =>
        admin.audit(r.caller, None, r.query).await,
    "POST rekey": "Encrypt all credentials with the first secret key" =>
        admin.rekey(r.caller).await,
    "GET data-apis?limit&cursor": "List data APIs" =>
        admin.list(r.caller, Collection::DATA_APIS, r.query).await,
    "GET data-apis/{name}": "Read a data API" =>
        admin.get(r.caller, admin.find(Collection::DATA_APIS, at.name).await?).await,
    "PUT data-apis/{name}?dry_run&refresh&if_version resource": "Create or replace a data API" =>
        admin.put(None, data_apis(r.caller)?.kind, at.name, r).await,
    "PATCH data-apis/{name}?dry_run&refresh&if_version patch": "Change part of a data API" =>
        admin.patch(None, data_apis(r.caller)?.kind, at.name, r).await,
    "GET data-apis/{name}/tools?schema": "List a data API's tools" =>
        admin.data_api_tools(&admin.find(Collection::DATA_APIS, at.name).await?, r.query),
    "DELETE data-apis/{name}?dry_run": "Delete a data API" =>
        admin.delete(data_apis(r.caller)?, at.name, r).await,
    "POST data-apis/{name}/refresh?dry_run": "Fetch its spec again" =>
        admin.refresh(None, admin.find(data_apis(r.caller)?, at.name).await?, r).await,
    "POST data-apis/{name}/connect": "Make an OAuth connect link" =>
        admin.connect_link(&admin.find(data_apis(r.caller)?, at.name).await?).await,
    "DELETE data-apis/{name}/connect": "Drop its OAuth grant" =>
        admin.disconnect(r.caller, &admin.find(data_apis(r.caller)?, at.name).await?).await,
    "GET workspaces?limit&cursor": "List workspaces" =>
        admin.list(r.caller, Collection::WORKSPACES, r.query).await,
    "GET workspaces/{name}": "Read a workspace" =>
        admin.get(r.caller, admin.workspace(r.caller, at.name).await?).await,
    "PUT workspaces/{name}?dry_run&refresh&if_version&prune resource": "Create or replace a workspace, and the children that it names" =>
        admin.put(None, Kind::Workspace, at.name, r).await,
    "PATCH workspaces/{name}?dry_run&refresh&if_version&prune patch": "Change part of a workspace" =>
        admin.patch(None, Kind::Workspace, at.name, r).await,
    "DELETE workspaces/{name}?dry_run&purge": "Delete a workspace with all that it holds" => {
        r.caller.must_be_operator("delete a workspace")?;
        admin.delete(Collection::WORKSPACES, at.name, r).await
    },
    "POST workspaces/{name}/restore": "Restore a deleted workspace" => {
        r.caller.must_be_operator("restore a workspace")?;
        admin.restore(r.caller, Collection::WORKSPACES, at.name).await
    },
    "GET deleted?limit&cursor": "List the workspaces that can be restored" => {
        r.caller.must_be_operator("list deleted workspaces")?;
        admin.list_deleted(None, r.query).await
    },
};

/// Under `workspaces/{ws}/`. A handler is given the workspace, which the caller is known to own by then.
const IN_WORKSPACE: &[Route<Resource>] = routes! { |admin, ws, at, r|
    "GET {children}?limit&cursor": "List them" =>
        admin.list(r.caller, at.collection(ws)?, r.query).await,
    "GET {children}/{name}": "Read one" =>
        admin.get(r.caller, at.row(admin, ws).await?).await,
    "PUT {children}/{name}?dry_run&refresh&if_version resource": "Create or replace one" =>
        admin.put(Some(ws), at.collection(ws)?.kind, at.name, r).await,
    "PATCH {children}/{name}?dry_run&refresh&if_version patch": "Change part of one" =>
        admin.patch(Some(ws), at.collection(ws)?.kind, at.name, r).await,
    "DELETE {children}/{name}?dry_run&purge": "Delete one" =>
        admin.delete(at.collection(ws)?, at.name, r).await,
    "POST {restorable}/{name}/restore": "Restore a deleted one" =>
        admin.restore(r.caller, at.collection(ws)?, at.name).await,
    "GET deleted?limit&cursor": "List the agents and lists of leads that can be restored" =>
        admin.list_deleted(Some(ws.id), r.query).await,
    "POST {sources}/{name}/refresh?dry_run": "Fetch its spec or its tools again" =>
        admin.refresh(Some(ws), at.row(admin, ws).await?, r).await,
    "POST {sources}/{name}/connect": "Make an OAuth connect link" =>
        admin.connect_link(&at.row(admin, ws).await?).await,
    "DELETE {sources}/{name}/connect": "Drop its OAuth grant" =>
        admin.disconnect(r.caller, &at.row(admin, ws).await?).await,
    "GET mcp-servers/{name}/changes?limit&cursor": "List the changed tools that wait" =>
        admin.server_changes(&at.row(admin, ws).await?, r.query).await,
    "POST mcp-servers/{name}/accept accepted": "Accept changed tools" =>
        admin.accept_changes(r.caller, &at.row(admin, ws).await?, &r.body).await,
    "GET tools?schema": "List the tools that agents may pick" =>
        admin.tools(ws, r.query),
    "GET agents/{name}/tools?schema": "List an agent's tools, with their use" =>
        admin.agent_tools(&at.row(admin, ws).await?, r.query).await,
    "POST agents/{name}/call call": "Call a tool as the agent" =>
        admin.try_tool(&at.row(admin, ws).await?, r).await,
    "GET sites/{name}/preview?path": "Show the config that a path gets" =>
        admin.preview_site(&at.row(admin, ws).await?, r.query),
    "GET webhooks/{name}/deliveries?limit&cursor": "List an endpoint's deliveries" =>
        admin.deliveries(&at.row(admin, ws).await?, r.query).await,
    "GET lead-lists/{name}/leads?status&search&limit&cursor": "List leads" =>
        admin.leads(&at.row(admin, ws).await?, r.query).await,
    "DELETE lead-lists/{name}/leads?key": "Delete a lead" =>
        admin.delete_lead(&at.row(admin, ws).await?, r).await,
    "GET lead-lists/{name}/leads.csv?status&search": "Export leads" =>
        admin.export_leads(&at.row(admin, ws).await?, r.query).await,
    "POST lead-lists/{name}/leads.csv?dry_run csv": "Import leads" =>
        admin.import_leads(&at.row(admin, ws).await?, r).await,
    "GET files?prefix&limit&cursor": "List files" =>
        admin.list_files(ws, r.query).await,
    "GET files/{path}": "Download a file" =>
        admin.download(ws, at.name).await,
    "PUT files/{path} file": "Upload or replace a file" =>
        admin.upload(ws, at.name, r).await,
    "DELETE files/{path}": "Delete a file" =>
        admin.delete_file(ws, at.name).await,
    "GET keys?limit&cursor": "List keys" =>
        admin.list_keys(ws, r.query).await,
    "POST keys key": "Add a key" =>
        admin.add_key(r.caller, ws, &r.body).await,
    "DELETE keys/{name}": "Revoke a key" =>
        admin.revoke_key(r.caller, ws, at.name).await,
    "GET credits": "Read the balance" =>
        admin.credits(ws).await,
    "POST credits top_up": "Add credits" =>
        admin.add_credits(r.caller, ws, &r.body).await,
    "GET credits/ledger?limit&cursor": "List top-ups and hourly charges" =>
        admin.ledger(ws, r.query).await,
    "GET usage?status&session&agent&tool&since&until&limit&cursor": "List calls, newest first" =>
        admin.usage(ws, r.query).await,
    "GET usage/hourly?agent&tool&since&until&limit&cursor": "List hourly sums" =>
        admin.hourly_usage(ws, r.query).await,
    "GET usage/totals?by&agent&tool&since&until": "Sum the calls" =>
        admin.usage_totals(ws, r.query).await,
    "GET usage.csv?status&session&agent&tool&since&until": "Export calls" =>
        admin.export_usage(ws, r.query).await,
    "GET sessions?agent&session&limit&cursor": "List sessions" =>
        admin.sessions(ws, r.query).await,
    "GET compute-usage?agent&session&limit&cursor": "List reports of model usage" =>
        admin.compute_usage(ws, r.query).await,
    "GET audit?limit&cursor": "List the audit log" =>
        admin.audit(r.caller, Some(ws.id), r.query).await,
    "GET {cases}?status&agent&limit&cursor": "List them, newest first" =>
        admin.cases(ws, at.topic()?, r.query).await,
    "GET {cases}/{name}": "Read one" =>
        admin.case(ws, at.topic()?, at.name).await,
    "POST approvals/{name}/approve reason": "Approve a held call" =>
        admin.decide(ws, at.topic()?, at.name, Status::Approved, r).await,
    "POST approvals/{name}/deny reason": "Deny a held call" =>
        admin.decide(ws, at.topic()?, at.name, Status::Denied, r).await,
    "POST escalations/{name}/answer answer": "Answer an agent's question" =>
        admin.decide(ws, at.topic()?, at.name, Status::Answered, r).await,
    "POST config-requests/{name}/accept reason": "Mark a request as accepted" =>
        admin.decide(ws, at.topic()?, at.name, Status::Accepted, r).await,
    "POST config-requests/{name}/reject reason": "Reject a request" =>
        admin.decide(ws, at.topic()?, at.name, Status::Rejected, r).await,
    "POST proposals/{name}/accept reason": "Accept a proposal, and apply it" =>
        admin.accept_proposal(ws, at.name, r).await,
    "POST proposals/{name}/reject reason": "Reject a proposal" =>
        admin.decide(ws, at.topic()?, at.name, Status::Rejected, r).await,
};

/// What a segment of a pattern stands for.
fn sections(segment: &str) -> Vec<String> {
    match segment {
        "{children}" => Kind::CHILDREN.map(section_of).into(),
        "{sources}" => [Kind::Connection, Kind::McpServer].map(section_of).into(),
        "{restorable}" => Kind::CHILDREN
            .into_iter()
            .filter(|kind| kind.is_restorable())
            .map(section_of)
            .collect(),
        "{cases}" => CaseKind::ALL.map(|topic| topic.section().to_owned()).into(),
        literal => vec![literal.to_owned()],
    }
}

fn section_of(kind: Kind) -> String {
    kind.section().replace('_', "-")
}

#[derive(Clone, Copy)]
pub struct RouteSpec {
    pub method: &'static str,
    path: &'static str,
    query: &'static str,
    /// Empty if it takes none.
    pub body: &'static str,
    pub summary: &'static str,
}

impl RouteSpec {
    pub fn parameters(self) -> impl Iterator<Item = &'static str> {
        self.query.split_terminator('&')
    }
}

impl<W> Route<W> {
    fn outline(&self) -> RouteSpec {
        let split = |text: &'static str, at| text.split_once(at).unwrap_or((text, ""));
        let (method, rest) = split(self.pattern, ' ');
        let (target, body) = split(rest, ' ');
        let (path, query) = split(target, '?');
        RouteSpec {
            method,
            path,
            query,
            body,
            summary: self.summary,
        }
    }
}

/// Every route, after its path with only `{ws}`, `{name}` and `{path}` left open.
pub fn all_routes() -> Vec<(String, RouteSpec)> {
    let nested =
        IN_WORKSPACE
            .iter()
            .map(Route::outline)
            .flat_map(|outline @ RouteSpec { path, .. }| {
                let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
                sections(first)
                    .into_iter()
                    .map(move |section| (format!("workspaces/{{ws}}/{section}{rest}"), outline))
            });
    nested
        .chain(
            TOP.iter()
                .map(Route::outline)
                .map(|outline| (outline.path.to_owned(), outline)),
        )
        .collect()
}

/// The first two segments of a matched path.
#[derive(Clone, Copy)]
struct PathParams<'a> {
    section: &'a str,
    name: &'a str,
}

impl PathParams<'_> {
    fn collection(self, workspace: &Resource) -> Result<Collection, ApiError> {
        let kind = Kind::CHILDREN
            .into_iter()
            .find(|kind| section_of(*kind) == self.section);
        Ok(Collection::of(workspace.id, kind.ok_or_else(no_route)?))
    }

    async fn row(self, admin: &Admin, workspace: &Resource) -> Result<Resource, ApiError> {
        admin.find(self.collection(workspace)?, self.name).await
    }

    fn topic(self) -> Result<CaseKind, ApiError> {
        CaseKind::ALL
            .into_iter()
            .find(|topic| topic.section() == self.section)
            .ok_or_else(no_route)
    }
}

fn data_apis(caller: &Caller) -> Result<Collection, ApiError> {
    caller
        .must_be_operator("edit data APIs")
        .map(|()| Collection::DATA_APIS)
}

impl Admin {
    pub(super) async fn handle(&self, request: Request<'_>) -> Result<Reply, ApiError> {
        match &request
            .path
            .trim_end_matches('/')
            .split('/')
            .collect::<Vec<_>>()[..]
        {
            ["workspaces", name, rest @ ..] if !matches!(rest, [] | ["restore"]) => {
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
            let outline @ RouteSpec { method, path, .. } = route.outline();
            let (wanted, is_open) = (path.split('/').count(), path.ends_with("{path}"));
            if !(segments.len() == wanted || (is_open && segments.len() > wanted))
                || !path.split('/').zip(segments).all(fits)
            {
                continue;
            }
            if request.method == method {
                request.query.allow(&Vec::from_iter(outline.parameters()))?;
                let section = segments.first().copied().unwrap_or_default();
                let name = &segments[1..if is_open {
                    segments.len()
                } else {
                    wanted.min(2)
                }]
                    .join("/");
                return (route.handler)(self, within, PathParams { section, name }, request).await;
            }
            allowed.push(method);
        }
        Err(if allowed.is_empty() {
            no_route()
        } else {
            ApiError::method_not_allowed(&allowed.join(", "))
        })
    }
}

pub(super) fn no_route() -> ApiError {
    ApiError::not_found("the admin API has no such route")
}
