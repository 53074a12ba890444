//! Turns an operation's parameters and body into a tool's arguments, and into the plan that sends them.

use std::collections::BTreeMap;

use http::{HeaderName, HeaderValue, Method};
use serde_json::Value;

use super::credentials::{CredentialDetector, Role};
use super::document::{Document, is_true, members};
use super::names::Keys;
use super::operation::{Parameter, RawOperation};
use super::request::{
    BodyPlan, Encoding, Field, Location, Param, Plan, ReservedNames, Style, Template,
    has_empty_list, pair_names,
};
use super::schema::{Extra, Graph, Id, Property, Shape, Types};
use crate::config::frames_the_message;
use crate::json::{self, Tape, is_near_miss, truncate};

const FORM: &str = "application/x-www-form-urlencoded";
/// How deep in alternatives of alternatives a body's fields are looked for.
const BRANCH_LEVELS: usize = 2;

pub struct Inputs<'a, 'd> {
    pub document: &'d Document<'d>,
    pub graph: &'a mut Graph<'d>,
    pub detector: &'a CredentialDetector<'a>,
    /// The values that an override fixes. Each is taken out when its argument is found.
    pub fixed: BTreeMap<String, Value>,
    /// Starts with the source's own, and gains the operation's.
    pub reserved: ReservedNames,
    /// Fixed arguments that would fix nothing, each with the reason.
    pub idle: Vec<(String, String)>,
}

/// A request body as either version declares it.
struct Body<'d> {
    media_type: &'d str,
    schema: Id,
    is_required: bool,
    fields: Vec<Field>,
}

impl<'d> Inputs<'_, 'd> {
    pub fn compile(&mut self, declared: &RawOperation<'d>) -> Result<(Plan, Id), String> {
        let parameters = declared.parameters(self.document)?;
        let template = Template::parse(declared.path)?;
        pair_names(&template.query).for_each(|name| self.reserved.add(&name, None));
        let mut root = Shape {
            extra: Extra::Nothing,
            ..Shape::of(Types::OBJECT)
        };
        let body = match self.declared_body(declared, &parameters)? {
            Some(body) => self.body(body, &declared.method)?,
            None => None,
        };
        let mut keys = Keys(body.iter().map(|_| "body".to_owned()).collect());

        let mut params = Vec::new();
        for name in &template.names {
            let parameter = parameters
                .iter()
                .find(|parameter| parameter.place == "path" && parameter.name == name);
            let schema = self.path_schema(parameter)?;
            let style = parameter
                .map(|parameter| parameter.style(Location::Path, self.document.is_swagger));
            let param = Param::new(
                keys.claim(name, "path"),
                name,
                Location::Path,
                style.unwrap_or(Style::Form { explode: false }),
            )?;
            params.push(self.offer(param, schema, true, &mut root));
        }
        // Names that are legal as they stand go first, so that a repaired name never displaces one.
        let mut others: Vec<_> = parameters
            .iter()
            .filter(|p| !["path", "body", "formData"].contains(&p.place))
            .collect();
        others.sort_by_key(|parameter| Keys::legal(parameter.name) != parameter.name);
        for parameter in others {
            params.extend(self.parameter(parameter, &mut keys, &mut root)?);
        }
        for (name, key) in &template.query_names {
            if !params
                .iter()
                .any(|param| param.location == Location::Query && *param.name == **name)
            {
                let param = Param::new(
                    keys.claim(key, "query"),
                    name,
                    Location::Query,
                    Style::Form { explode: true },
                )?;
                let schema = self.graph.add(Shape::of(Types::STRING));
                params.push(self.offer(param, schema, true, &mut root));
            }
        }

        let body = body.map(|(mut plan, schema, is_required)| {
            plan.preset = self.fixed.remove("body");
            // Only these are ever looked up.
            plan.declared.retain(|name| self.reserved.has(name));
            plan.declared.shrink_to_fit();
            match &plan.preset {
                Some(preset) => members(preset).for_each(|(name, _)| self.reserved.add(name, None)),
                None => root.add_property("body", schema, is_required),
            }
            plan
        });
        let produces = declared.produces(self.document);
        let accept = produces
            .iter()
            .filter(|name| is_json(name))
            .min_by_key(|name| name.len());
        let accept = accept.and_then(|name| HeaderValue::from_str(name).ok());
        let reserved = std::mem::take(&mut self.reserved);
        Ok((
            Plan {
                method: declared.method.clone(),
                template,
                params,
                body,
                accept,
                reserved,
            },
            self.graph.add(root),
        ))
    }

    fn offer(
        &mut self,
        mut param: Param,
        schema: Id,
        is_required: bool,
        root: &mut Shape,
    ) -> Param {
        match self.fixed.remove(&*param.key) {
            Some(value) => {
                let is_empty_list =
                    param.style != Style::Json && has_empty_list(Tape::from_value(&value).root());
                if value.is_null() || is_empty_list {
                    self.idle.push((
                        param.key.to_string(),
                        "which is empty, so the request would go out without it".into(),
                    ));
                }
                param.preset = Some(value);
                param.is_required = false;
                param.reserve(&mut self.reserved);
            }
            None => {
                param.is_required |= is_required;
                root.add_property(&param.key, schema, is_required);
            }
        }
        param
    }

    fn parameter(
        &mut self,
        parameter: &Parameter<'d>,
        keys: &mut Keys,
        root: &mut Shape,
    ) -> Result<Option<Param>, String> {
        let Parameter {
            name,
            place,
            object,
        } = *parameter;
        let location = match place {
            "query" => Location::Query,
            "header" => Location::Header,
            "cookie" => Location::Cookie,
            _ => {
                return Err(format!(
                    "the parameter `{name}` is in `{}`, which is not a place",
                    truncate(place, 40)
                ));
            }
        };
        let is_ours = |header: HeaderName| {
            frames_the_message(&header)
                || ["accept", "accept-encoding", "authorization", "content-type"]
                    .contains(&header.as_str())
        };
        if location == Location::Header && HeaderName::try_from(name).is_ok_and(is_ours) {
            return Ok(None);
        }
        let style = parameter.style(location, self.document.is_swagger);
        let description = object["description"].as_str().unwrap_or_default();
        let role = self
            .detector
            .role(place, name, description, parameter.is_required());
        if role != Role::Argument {
            self.reserved.add(name, Some(location));
        }
        match role {
            Role::Supplied => return Ok(None),
            Role::Credential => {
                return Ok(Some(Param {
                    is_credential: true,
                    ..Param::new(String::new(), name, location, style)?
                }));
            }
            Role::Argument => {}
        }
        let schema = self.graph.node(parameter.schema());
        let schema = self.graph.described(schema, &object["description"])?;
        let mut param = Param::new(keys.claim(name, place), name, location, style)?;
        // A server applies its own default to a query, but a header such as an API's version has to be sent.
        if location == Location::Header || parameter.is_required() {
            param.preset = self.graph.shape(schema)?.default.clone();
        }
        param.is_required = parameter.is_required();
        let is_required = parameter.is_required() && param.preset.is_none();
        Ok(Some(self.offer(param, schema, is_required, root)))
    }

    /// A string, whatever the spec says, so that no client rounds an id. An array or object stays one.
    fn path_schema(&mut self, parameter: Option<&Parameter<'d>>) -> Result<Id, String> {
        let Some(parameter) = parameter else {
            return Ok(self.graph.add(Shape::of(Types::STRING)));
        };
        let id = self.graph.node(parameter.schema());
        let id = self.graph.described(id, &parameter.object["description"])?;
        let declared = self.graph.shape(id)?;
        let mut shape = Shape {
            description: declared.description.clone(),
            ..Shape::of(Types::STRING)
        };
        let choices = declared.choices.iter().filter(|choice| !choice.is_null());
        shape.choices = choices
            .map(|choice| {
                choice
                    .as_str()
                    .map_or_else(|| choice.to_string(), Into::into)
                    .into()
            })
            .collect();
        let pattern = match declared.types.without_null() {
            Types::STRING | Types::ARRAY | Types::OBJECT => {
                return Ok(self.graph.add(Shape {
                    types: declared.types.without_null(),
                    ..Shape::clone(&declared)
                }));
            }
            Types::INTEGER => describe_range(declared.range, &mut shape),
            Types::NUMBER => "^-?[0-9]+([.][0-9]+)?([eE][-+]?[0-9]+)?$",
            Types::BOOLEAN => "^(true|false)$",
            _ => "",
        };
        if !pattern.is_empty() && shape.choices.is_empty() {
            shape.constraints.extend_from_slice(br#""pattern":"#);
            json::write_string(&mut shape.constraints, pattern);
            shape.constraints.push(b',');
        }
        Ok(self.graph.add(shape))
    }

    fn declared_body(
        &mut self,
        declared: &RawOperation<'d>,
        parameters: &[Parameter<'d>],
    ) -> Result<Option<Body<'d>>, String> {
        let consumes = declared.media_list(self.document, "consumes");
        if let Some(parameter) = parameters
            .iter()
            .find(|parameter| parameter.place == "body")
        {
            let media_type = consumes
                .into_iter()
                .min_by_key(|name| Encoding::of(name))
                .unwrap_or("application/json");
            let schema = self.graph.node(&parameter.object["schema"]);
            let schema = self
                .graph
                .described(schema, &parameter.object["description"])?;
            return Ok(Some(Body {
                media_type,
                schema,
                is_required: parameter.is_required(),
                fields: Vec::new(),
            }));
        }
        let form: Vec<_> = parameters
            .iter()
            .filter(|parameter| parameter.place == "formData")
            .collect();
        if !form.is_empty() {
            let (mut shape, mut fields) = (Shape::of(Types::OBJECT), Vec::new());
            for parameter in &form {
                shape.add_property(
                    parameter.name,
                    self.graph.node(parameter.schema()),
                    parameter.is_required(),
                );
                fields.push(Field::new(
                    parameter.name,
                    Some(parameter.style(Location::Query, true)),
                    None,
                ));
            }
            let is_multipart = form
                .iter()
                .any(|parameter| parameter.object["type"] == "file")
                || (!consumes.contains(&FORM) && consumes.contains(&"multipart/form-data"));
            let media_type = if is_multipart {
                "multipart/form-data"
            } else {
                FORM
            };
            let is_required = !shape.required.is_empty();
            return Ok(Some(Body {
                media_type,
                schema: self.graph.add(shape),
                is_required,
                fields,
            }));
        }
        let request = self.document.follow(&declared.operation["requestBody"])?;
        let offered = members(&request["content"])
            .min_by_key(|(name, _)| (Encoding::of(name), *name != "application/json"));
        let Some((media_type, media)) = offered else {
            return Ok(None);
        };
        let schema = self.graph.node(&media["schema"]);
        let schema = self.graph.described(schema, &request["description"])?;
        let fields = members(&media["encoding"]).map(|(name, encoding)| {
            let is_styled = encoding.get("style").or(encoding.get("explode")).is_some();
            let style = is_styled.then(|| Style::declared(encoding, Location::Query));
            Field::new(name, style, encoding["contentType"].as_str())
        });
        Ok(Some(Body {
            media_type,
            schema,
            is_required: is_true(&request["required"]),
            fields: fields.collect(),
        }))
    }

    fn body(
        &mut self,
        body: Body<'d>,
        method: &Method,
    ) -> Result<Option<(BodyPlan, Id, bool)>, String> {
        let declared = self.graph.shape(body.schema)?;
        let encoding = match Encoding::of(body.media_type) {
            Encoding::Json if declared.is_file && body.media_type.contains('*') => Encoding::Binary,
            Encoding::Binary if !declared.is_file && declared.types == Types::STRING => {
                Encoding::Text
            }
            encoding => encoding,
        };
        let is_form = matches!(encoding, Encoding::Form | Encoding::Multipart);
        let is_empty = declared.types == Types::OBJECT
            && declared.properties.is_empty()
            && declared.any_of.is_empty();
        if is_empty && (method.is_safe() || (is_form && declared.extra == Extra::Nothing)) {
            return Ok(None);
        }
        let mut plan = BodyPlan::new(body.media_type, encoding, body.fields);
        let schema = match encoding {
            Encoding::Text if declared.types == Types::STRING && !declared.is_file => body.schema,
            Encoding::Text | Encoding::Binary => {
                let description = format!(
                    "{} Sent as {}.",
                    declared.description,
                    truncate(body.media_type, 100)
                );
                let is_file = encoding == Encoding::Binary;
                self.graph.add(Shape {
                    description: description.trim().to_owned(),
                    is_file,
                    ..Shape::of(Types::STRING)
                })
            }
            Encoding::Json | Encoding::Form | Encoding::Multipart => {
                let fixed: Vec<_> = self
                    .fixed
                    .extract_if(.., |key, _| key.starts_with("body."))
                    .collect();
                let mut schema = body.schema;
                for (key, value) in fixed {
                    let path = self.resolve_field(body.schema, &key)?;
                    schema = self.without_field(schema, &path, BRANCH_LEVELS)?;
                    self.reserved.add(&path.join("."), None);
                    plan.fixed.push((path, value));
                }
                if is_form {
                    schema = self.form_fields(schema, &mut plan, BRANCH_LEVELS)?;
                    plan.required
                        .clone_from(&self.graph.shape(schema)?.required);
                }
                plan.declared = self
                    .properties(schema, BRANCH_LEVELS)?
                    .into_iter()
                    .map(|property| property.name.into())
                    .collect();
                schema
            }
        };
        let shape = self.graph.shape(schema)?;
        let is_complete_without = plan.adds_fields() && shape.required.is_empty();
        Ok(Some((
            plan,
            schema,
            body.is_required && !is_complete_without,
        )))
    }

    /// Those of its alternatives too.
    fn properties(&mut self, schema: Id, levels: usize) -> Result<Vec<Property>, String> {
        let shape = self.graph.shape(schema)?;
        let mut properties = shape.properties.clone();
        self.graph.add_work(1 + properties.len());
        for branch in shape.any_of.iter().flatten().filter(|_| levels > 0) {
            self.check_work()?;
            properties.extend(self.properties(*branch, levels - 1)?);
        }
        Ok(properties)
    }

    /// The keys that lead to the field `body.a.b`. A dot parts two keys only where the schema has such an object.
    fn resolve_field(&mut self, mut schema: Id, argument: &str) -> Result<Vec<String>, String> {
        let mut path = Vec::new();
        let mut rest = &argument["body.".len()..];
        loop {
            let properties = self.properties(schema, BRANCH_LEVELS)?;
            let find = |name: &str| properties.iter().find(|property| property.name == name);
            let is_declared = find(rest).is_some();
            let (first, after) = rest.split_once('.').unwrap_or((rest, ""));
            if let Some(outer) = find(first).filter(|_| !is_declared) {
                path.push(outer.name.clone());
                (schema, rest) = (outer.schema, after);
                continue;
            }
            if let Some(near) = properties
                .iter()
                .find(|property| !is_declared && is_near_miss(first, &property.name))
            {
                let start = &argument[..argument.len() - rest.len()];
                self.idle.push((
                    argument.to_owned(),
                    format!(
                        "which the body lacks; the nearest is `{start}{}`",
                        near.name
                    ),
                ));
            }
            path.push(rest.to_owned());
            return Ok(path);
        }
    }

    /// Hides the field at `path`, also in alternatives.
    fn without_field(&mut self, schema: Id, path: &[String], levels: usize) -> Result<Id, String> {
        let Some((name, inner)) = path.split_first() else {
            return Ok(schema);
        };
        let mut shape = Shape::clone(&*self.graph.shape(schema)?);
        if inner.is_empty() {
            shape.remove_property(name);
        }
        for property in shape
            .properties
            .iter_mut()
            .filter(|property| property.name == *name)
        {
            property.schema = self.without_field(property.schema, inner, BRANCH_LEVELS)?;
        }
        for branch in shape.any_of.iter_mut().flatten().filter(|_| levels > 0) {
            *branch = self.without_field(*branch, path, levels - 1)?;
        }
        self.check_work()?;
        Ok(self.graph.add(shape))
    }

    /// Hides a form's credential and notes its files, also in its alternatives.
    fn form_fields(
        &mut self,
        schema: Id,
        plan: &mut BodyPlan,
        levels: usize,
    ) -> Result<Id, String> {
        let declared = self.graph.shape(schema)?;
        let mut shape = Shape::clone(&declared);
        for property in &declared.properties {
            let description = &self.graph.shape(property.schema)?.description;
            if self
                .detector
                .role("form", &property.name, description, true)
                == Role::Credential
            {
                plan.credential_field = Some(property.name.clone());
                self.reserved.add(&property.name, None);
                shape.remove_property(&property.name);
            } else if plan.encoding == Encoding::Multipart && self.holds_file(property.schema, 3)? {
                plan.mark_file(&property.name);
            }
        }
        for branch in shape.any_of.iter_mut().flatten().filter(|_| levels > 0) {
            *branch = self.form_fields(*branch, plan, levels - 1)?;
        }
        self.check_work()?;
        Ok(self.graph.add(shape))
    }

    fn check_work(&self) -> Result<(), String> {
        if self.graph.is_exhausted() {
            Err("the spec's schemas expand too far".into())
        } else {
            Ok(())
        }
    }

    fn holds_file(&mut self, schema: Id, levels: usize) -> Result<bool, String> {
        let shape = self.graph.shape(schema)?;
        for inner in shape
            .items
            .iter()
            .chain(shape.any_of.iter().flatten())
            .take(8)
            .filter(|_| levels > 0)
        {
            if self.holds_file(*inner, levels - 1)? {
                return Ok(true);
            }
        }
        Ok(shape.is_file)
    }
}

/// Keeps an integer's bounds on the string that stands for it, and gives that string's pattern.
fn describe_range(range: [Option<i64>; 2], shape: &mut Shape) -> &'static str {
    const MAX_LISTED: u64 = 20;
    match range {
        _ if !shape.choices.is_empty() => {}
        [Some(least), Some(most)] if least <= most && most.abs_diff(least) < MAX_LISTED => {
            shape.choices = (least..=most)
                .map(|number| number.to_string().into())
                .collect();
        }
        [least, most] => {
            let bounds = [
                least.map(|least| format!("At least {least}.")),
                most.map(|most| format!("At most {most}.")),
            ];
            let sentences = [std::mem::take(&mut shape.description)]
                .into_iter()
                .chain(bounds.into_iter().flatten());
            shape.description = sentences.collect::<Vec<_>>().join(" ").trim().to_owned();
        }
    }
    match range[0] {
        Some(1..) => "^0*[1-9][0-9]*$",
        Some(0) => "^[0-9]+$",
        _ => "^-?[0-9]+$",
    }
}

fn is_json(media_type: &str) -> bool {
    Encoding::of(media_type) == Encoding::Json && !media_type.contains('*')
}
