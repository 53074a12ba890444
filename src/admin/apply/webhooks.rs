//! A webhook endpoint's next row.

use base64::prelude::*;
use serde_json::json;
use uuid::Uuid;

use super::commit::{Commit, Section};
use super::report::{Change, MintedSecret};
use crate::config::{Digest, Secret, Secrets, Slug, Webhook, random_token};
use crate::http::ApiError;
use crate::store::resources::Resource;

impl Commit<'_> {
    /// Takes it out of `section`, and gives its row if that has to be written. A URL or secret that is left out is kept.
    pub(super) fn webhook(
        &mut self,
        section: &mut Section,
        slug: &Slug,
        webhook: &Webhook,
    ) -> Result<Option<Resource>, ApiError> {
        let (old, path) = (
            section.rows.remove(slug.as_str()),
            format!("{}.{slug}", section.path),
        );
        let cipher = &self.admin.store().cipher;
        let kept = old
            .as_ref()
            .map(|old| old.secrets(cipher))
            .transpose()?
            .unwrap_or_default();
        let Secrets { url, auth, .. } = webhook.secrets.clone();
        let mut secrets = Secrets {
            url: url.or_else(|| kept.url.clone()),
            auth: auth.or_else(|| kept.auth.clone()),
            ..Secrets::default()
        };
        if secrets.url.is_none() {
            self.report.warnings.push(format!(
                "{path}: it has no `url`, so nothing can be delivered"
            ));
        } else if secrets.auth.is_none() {
            let secret = format!(
                "whsec_{}",
                BASE64_STANDARD.encode(Digest::of(random_token::<32>("")).0)
            );
            secrets.auth = Some(Secret::new(&secret));
            self.report.secrets.push(MintedSecret {
                path: path.clone(),
                secret,
            });
        }
        let body = json!(webhook).to_string();
        if old.as_ref().is_some_and(|old| old.body == body) && secrets == kept {
            return Ok(None);
        }
        self.report.changes.push(Change::new(
            if old.is_some() { "update" } else { "create" },
            path,
            None,
        ));
        let url = secrets
            .url
            .as_ref()
            .and_then(|url| url::Url::parse(url.expose()).ok());
        let (id, state) = (
            old.map_or_else(Uuid::new_v4, |old| old.id),
            json!({"host": url.as_ref().map(url::Url::authority)}),
        );
        let row = section
            .collection
            .new_row(id, slug.as_str(), body, state.to_string());
        Ok(Some(Resource {
            secrets: Some(cipher.seal(id, &secrets)),
            ..row
        }))
    }
}
