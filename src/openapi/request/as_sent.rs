//! What a request will say, in terms of its tool's arguments. Rules are applied to that.

use serde_json::Value;

use super::reserved::is_within;
use super::{Location, Plan, Style, may_collide, pair_names};
use crate::json::{Json, truncate};

impl Plan {
    /// `arguments` with the defaults and the fixed values that are sent along. Credentials are left out.
    pub fn with_presets(&self, arguments: Json<'_>) -> Result<Value, String> {
        let mut sent = arguments.to_value();
        let Value::Object(members) = &mut sent else {
            return Ok(sent);
        };
        for param in self
            .params
            .iter()
            .filter(|param| param.argument(arguments).is_none())
        {
            members.extend(
                param
                    .preset
                    .clone()
                    .map(|preset| (param.key.to_string(), preset)),
            );
        }
        if let Some(body) = self
            .body
            .as_ref()
            .filter(|body| body.preset.is_some() || !body.fixed.is_empty())
        {
            members.insert("body".into(), body.with_fixed(arguments.get("body"))?);
        }
        Ok(sent)
    }

    /// Refuses arguments of which one is sent under the name of another, as the members of an exploded object can be. The
    /// upstream might then read a value that no rule has seen.
    pub fn refuse_shadowing(&self, arguments: Json<'_>) -> Result<(), String> {
        let in_pairs = || {
            self.params
                .iter()
                .filter(|param| matches!(param.location, Location::Query | Location::Cookie))
        };
        let is_nested = |value: &Json<'_>| value.scalar_text().is_none();
        let body = arguments.get("body");
        let fields = || body.into_iter().flat_map(Json::members);
        let check = |style: Style, own: &str, value: Json<'_>| {
            let mut pairs = String::new();
            style.write_pairs(&mut pairs, own, value);
            let others = || {
                in_pairs()
                    .map(|param| &*param.name)
                    .chain(fields().map(|(name, _)| name))
                    .filter(|other| *other != own)
            };
            let shadowing = pair_names(&pairs).find(|name| {
                !is_within(name, own) && others().any(|other| may_collide(name, other))
            });
            shadowing.map_or(Ok(()), |name| Err(shadowing_error(own, &name)))
        };
        for param in in_pairs() {
            let Some(value) = param.argument(arguments) else {
                continue;
            };
            if is_nested(&value) {
                check(param.style, &param.name, value)?;
            }
            // Many frameworks merge the query and the body.
            if let Some((name, _)) = fields().find(|(name, field)| {
                may_collide(name, &param.name) && field.text() != value.text()
            }) {
                return Err(shadowing_error("body", name));
            }
        }
        if let Some(plan) = self.body.as_ref().filter(|plan| plan.encoding.is_form()) {
            for (name, value) in fields().filter(|(_, value)| is_nested(value)) {
                check(plan.style_of(name, value), name, value)?;
            }
        }
        Ok(())
    }
}

fn shadowing_error(argument: &str, name: &str) -> String {
    format!(
        "in `{}`: `{}` would be sent under the name of another argument; give it only there",
        truncate(argument, 80),
        truncate(name, 80)
    )
}
