//! What an admin route is, and how a request finds its route.

use std::marker::PhantomData;

use futures_util::future::BoxFuture;
use http::{HeaderMap, Method};
use hyper::body::Incoming;
use schemars::SchemaGenerator;
use serde::Serialize;
use serde_json::{Value, json};

use super::content::{CsvFile, Documented, FileContent};
use super::{Admin, Caller, Query};
use crate::approvals::CaseKind;
use crate::config::Fields;
use crate::http::{ApiError, Response, read_fields};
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

/// A small request body. It is read with the config's reader, so that mistakes are reported alike.
pub trait FromFields: Sized {
    fn from_fields(fields: &mut Fields<'_>) -> Option<Self>;
}

/// A route's body. The route reads it after it has checked the caller and the path, so those errors come first.
pub struct Body<'a, T>(&'a Value, PhantomData<fn() -> T>);

impl<'a, T> Body<'a, T> {
    pub fn new(value: &'a Value) -> Self {
        Self(value, PhantomData)
    }
}

impl<T: FromFields> Body<'_, T> {
    pub fn read(self) -> Result<T, ApiError> {
        read_fields(self.0, T::from_fields)
    }
}

pub enum Reply {
    Json(Value),
    Other(Response),
}

impl<T: Serialize> From<T> for Reply {
    fn from(value: T) -> Self {
        Self::Json(json!(value))
    }
}

impl From<CsvFile> for Reply {
    fn from(CsvFile(response): CsvFile) -> Self {
        Self::Other(response)
    }
}

impl From<FileContent> for Reply {
    fn from(FileContent(response): FileContent) -> Self {
        Self::Other(response)
    }
}

type Handler<W> = for<'a> fn(
    &'a Admin,
    &'a W,
    PathParams<'a>,
    Request<'a>,
) -> BoxFuture<'a, Result<Reply, ApiError>>;

type Content = fn(&mut SchemaGenerator) -> Value;

/// `W` is the workspace, for a route that is under one.
pub struct Route<W> {
    /// A method, a path and the names of the query parameters. In a path, `{name}` and `{user}` are any one segment, `{path}` is all
    /// the rest, and another word in braces stands for several [`sections`].
    pub pattern: &'static str,
    pub summary: &'static str,
    pub request: Option<RequestSpec>,
    pub response: Content,
    pub handler: Handler<W>,
}

#[derive(Clone, Copy)]
pub struct RequestSpec {
    pub content: Content,
    pub is_required: bool,
}

impl RequestSpec {
    pub const fn of<T: Documented>() -> Self {
        Self {
            content: T::content,
            is_required: true,
        }
    }

    pub const fn optional(self) -> Self {
        Self {
            is_required: false,
            ..self
        }
    }
}

/// Makes a list of [`Route`]s. The types that a route names both document it and bind its handler.
macro_rules! routes {
    (
        |$admin:ident, $workspace:ident, $params:ident, $request:ident, $body:ident|
        $($pattern:literal $(($request_type:ty $(, $optional:ident)?))? -> $response_type:ty: $summary:literal => $handler:expr,)*
    ) => {
        &[$(Route {
            pattern: $pattern,
            summary: $summary,
            request: routes!(@request $(RequestSpec::of::<$request_type>()$(.$optional())?)?),
            response: <$response_type as Documented>::content,
            #[allow(unused_variables, reason = "a route uses only some")]
            handler: |$admin, $workspace, $params, $request| Box::pin(async move {
                $(let $body = Body::<$request_type>::new(&$request.body);)?
                let result: Result<$response_type, ApiError> = $handler;
                result.map(Reply::from)
            }),
        }),*]
    };
    (@request) => { None };
    (@request $spec:expr) => { Some($spec) };
}
pub(super) use routes;

#[derive(Clone, Copy)]
pub struct RouteSpec {
    pub method: &'static str,
    pub path: &'static str,
    query: &'static str,
    pub summary: &'static str,
    pub request: Option<RequestSpec>,
    pub response: Content,
}

impl<W> Route<W> {
    pub fn spec(&self) -> RouteSpec {
        let (method, target) = self.pattern.split_once(' ').unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        RouteSpec {
            method,
            path,
            query,
            summary: self.summary,
            request: self.request,
            response: self.response,
        }
    }
}

impl RouteSpec {
    pub fn parameters(self) -> impl Iterator<Item = &'static str> {
        self.query.split_terminator('&')
    }

    /// If the path matches, returns the value of its `{name}` or `{path}`, which is empty where it has neither.
    fn match_path(self, segments: &[&str]) -> Option<String> {
        let mut name = String::new();
        for (index, pattern) in self.path.split('/').enumerate() {
            let segment = *segments.get(index)?;
            match pattern {
                "{path}" => return Some(segments[index..].join("/")),
                "{name}" => name = segment.to_owned(),
                "{user}" => {}
                _ if sections(pattern).iter().any(|section| section == segment) => {}
                _ => return None,
            }
        }
        (segments.len() == self.path.split('/').count()).then_some(name)
    }
}

/// The literal segments that a segment of a pattern stands for.
pub fn sections(pattern: &str) -> Vec<String> {
    match pattern {
        "{children}" => Kind::CHILDREN.map(section_of).into(),
        "{sources}" => [Kind::Connection, Kind::McpServer].map(section_of).into(),
        "{restorable}" => Kind::CHILDREN
            .into_iter()
            .filter(|kind| kind.is_restorable())
            .map(section_of)
            .collect(),
        "{cases}" => CaseKind::ALL.map(|kind| kind.section().to_owned()).into(),
        literal => vec![literal.to_owned()],
    }
}

fn section_of(kind: Kind) -> String {
    kind.section().replace('_', "-")
}

/// The kind of resource that a path's first segment names.
pub fn collection_kind(section: &str) -> Option<Kind> {
    Kind::ALL
        .into_iter()
        .find(|kind| section_of(*kind) == section)
}

#[derive(Clone, Copy)]
pub struct PathParams<'a> {
    /// The path's first segment.
    section: &'a str,
    pub name: &'a str,
    /// The path's last segment, which is where a `{user}` stands.
    pub user: &'a str,
}

impl PathParams<'_> {
    pub fn collection(self, workspace: &Resource) -> Result<Collection, ApiError> {
        let kind = collection_kind(self.section).ok_or_else(no_route)?;
        Ok(Collection::of(workspace.id, kind))
    }

    pub async fn row(self, admin: &Admin, workspace: &Resource) -> Result<Resource, ApiError> {
        admin.find(self.collection(workspace)?, self.name).await
    }

    pub fn case_kind(self) -> Result<CaseKind, ApiError> {
        CaseKind::ALL
            .into_iter()
            .find(|kind| kind.section() == self.section)
            .ok_or_else(no_route)
    }
}

pub async fn dispatch<W>(
    admin: &Admin,
    routes: &[Route<W>],
    workspace: &W,
    segments: &[&str],
    request: Request<'_>,
) -> Result<Reply, ApiError> {
    let mut allowed_methods = Vec::new();
    for route in routes {
        let spec = route.spec();
        let Some(name) = spec.match_path(segments) else {
            continue;
        };
        if request.method != spec.method {
            allowed_methods.push(spec.method);
            continue;
        }
        request.query.allow(&Vec::from_iter(spec.parameters()))?;
        let params = PathParams {
            section: segments[0],
            name: &name,
            user: segments[segments.len() - 1],
        };
        return (route.handler)(admin, workspace, params, request).await;
    }
    if allowed_methods.is_empty() {
        return Err(no_route());
    }
    Err(ApiError::method_not_allowed(&allowed_methods.join(", ")))
}

pub fn no_route() -> ApiError {
    ApiError::not_found("the admin API has no such route")
}
