//! Reading and writing one resource. A write is an `apply` of a config that holds only that resource.

use serde_json::{Value, json};

use super::access::missing;
use super::apply::Options;
use super::view::ADDED_FIELDS;
use super::{Admin, Caller, Query, Request};
use crate::config::{Config, Reader, Slug};
use crate::http::ApiError;
use crate::json::{member_path, merge};
use crate::store::resources::{Collection, Kind, Resource};

impl Admin {
    pub(super) async fn list(
        &self,
        caller: &Caller,
        collection: Collection,
        query: &Query,
    ) -> Result<Value, ApiError> {
        let page = query.page::<String>()?;
        let rows = match caller {
            Caller::Workspace { slug, .. } if collection == Collection::WORKSPACES => {
                vec![self.workspace(caller, slug).await?]
            }
            _ => {
                collection
                    .page(
                        &self.store().pool,
                        page.after.as_deref().unwrap_or_default(),
                        Some(page.wanted()),
                    )
                    .await?
            }
        };
        let mut items = Vec::new();
        for row in &rows {
            let mut item = self.summary(caller, row)?;
            self.add_health(row, &mut item).await?;
            items.push(item);
        }
        Ok(page.answer(items, |item: &Value| {
            item["slug"].as_str().unwrap_or_default().to_owned()
        }))
    }

    pub(super) async fn put(
        &self,
        workspace: Option<&Resource>,
        kind: Kind,
        name: &str,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        let expected = request.query.text("if_version").map(|given| match given {
            "none" => Ok((kind, None)),
            _ => u64::from_str_radix(given, 16).map(|version| (kind, Some(version))),
        });
        let expected = expected.transpose().map_err(|_| {
            ApiError::invalid("`if_version`: expected a resource's `version`, or none")
        })?;
        let options = Options {
            expected,
            ..Options::from_query(request.query)?
        };
        let collection = Collection {
            workspace: workspace.map(|workspace| workspace.id),
            kind,
        };
        if kind == Kind::Workspace {
            request.caller.must_own(name)?;
        }
        let existing = collection.find(&self.store().pool, name).await?;
        let slug: Slug = existing
            .as_ref()
            .map_or(name, |row| &row.slug)
            .parse()
            .map_err(ApiError::invalid)?;

        let mut body = request.body;
        if let Value::Object(members) = &mut body {
            members.retain(|key, _| !ADDED_FIELDS.contains(&key.as_str()));
        }
        let nest = |key: &str, inner: Value| Value::from_iter([(key, inner)]);
        let mut document = nest(kind.section(), nest(slug.as_str(), body));
        let mut path = member_path(kind.section(), slug.as_str());
        if let Some(workspace) = workspace {
            document = nest("workspaces", nest(&workspace.slug, document));
            path = format!("workspaces.{}.{path}", workspace.slug);
        }
        let (config, problems) =
            tokio::task::block_in_place(|| Reader::read::<Config>(&document, ""));
        let mut config = config.unwrap_or_default();
        if workspace.is_some() {
            config
                .workspaces
                .values_mut()
                .for_each(|workspace| workspace.settings = None);
        }
        let options = Options {
            spare_data_apis: true,
            refresh: options.refresh || kind == Kind::McpServer,
            ..options
        };
        let report = self
            .apply(request.caller, config, problems, options)
            .await?;

        let mut answer = report.to_json();
        if !options.dry_run {
            let row = collection
                .find(&self.store().pool, slug.as_str())
                .await?
                .ok_or_else(|| missing(collection, name))?;
            let mut view = self.summary(request.caller, &row)?;
            self.add_status(request.caller, &row, &mut view).await?;
            match report.keys.iter().find(|key| key.path == path) {
                Some(key) => view["key"] = json!(key.key),
                None if kind == Kind::Workspace => view["keys"] = answer["keys"].take(),
                None => {}
            }
            match report.secrets.iter().find(|minted| minted.path == path) {
                Some(minted) => view["secret"] = json!(minted.secret),
                None if !report.secrets.is_empty() => view["secrets"] = answer["secrets"].take(),
                None => {}
            }
            (view["changes"], view["warnings"]) =
                (answer["changes"].take(), answer["warnings"].take());
            answer = view;
        }
        Ok(answer)
    }

    /// A `put` of the resource as a merge patch leaves it. It is a conflict if another edit gets in between.
    pub(super) async fn patch(
        &self,
        workspace: Option<&Resource>,
        kind: Kind,
        name: &str,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        if kind == Kind::Workspace {
            request.caller.must_own(name)?;
        }
        let mut body = match (Collection {
            workspace: workspace.map(|workspace| workspace.id),
            kind,
        })
        .find(&self.store().pool, name)
        .await?
        {
            // A new spec takes the old one's place whole.
            Some(row) if request.body.get("openapi").is_some() => {
                let mut body = self.summary(request.caller, &row)?;
                body["openapi"].take();
                body
            }
            Some(row) => self.get(request.caller, row).await?,
            None => json!({"version": "none"}),
        };
        let query = &request.query.with(
            "if_version",
            request
                .query
                .text("if_version")
                .or(body["version"].as_str()),
        );
        merge(&mut body, &request.body);
        // A price that is left empty stays a mistake, and does not make the source free.
        if request.body.get("cost_cents").is_some_and(Value::is_null) {
            body["cost_cents"] = Value::Null;
        }
        self.put(
            workspace,
            kind,
            name,
            Request {
                body,
                query,
                ..request
            },
        )
        .await
    }

    /// Fetches a source's spec from its URL again, or a remote server's tools.
    pub(super) async fn refresh(
        &self,
        workspace: Option<&Resource>,
        row: Resource,
        request: Request<'_>,
    ) -> Result<Value, ApiError> {
        if row.kind == Kind::McpServer {
            request.query.allow(&[])?;
            let (_, warnings) = self.refresh_server(row.id).await?;
            let row = self
                .find(
                    Collection {
                        workspace: row.workspace_id,
                        kind: row.kind,
                    },
                    &row.slug,
                )
                .await?;
            let mut view = self.get(request.caller, row).await?;
            view["warnings"] = warnings.into();
            return Ok(view);
        }
        let body = self.summary(request.caller, &row)?;
        if body.get("openapi").is_none() {
            return Err(ApiError::invalid(
                "this source's spec did not come from a URL",
            ));
        }
        let query = request.query.with("refresh", Some("true"));
        self.put(
            workspace,
            row.kind,
            &row.slug,
            Request {
                body,
                query: &query,
                ..request
            },
        )
        .await
    }
}
