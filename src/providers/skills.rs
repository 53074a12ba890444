//! The tools that describe and run an agent's skills.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::json::truncate;
use crate::mcp::{Failure, Output};
use crate::tool::{Builtin, Invocation, Toolset, ToolsetBuilder, makes_calls};
use crate::workspace::skills::{Program, RUN_SKILL_TOOL, SkillHost};

pub fn toolset() -> Arc<Toolset> {
    ToolsetBuilder::new("skills", Arc::new(()))
        .with::<Manifest>()
        .with::<Run>()
        .finish()
}

/// List your skills: programs that your owner has written for certain jobs. If one fits, run it and do not do the job by hand.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Manifest {}

impl Builtin for Manifest {
    const NAME: &str = "agnt_skill_manifest";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let skills = invocation.agent.skills.iter().map(|skill| {
            json!({
                "name": skill.slug,
                "description": skill.config.description,
                "input_schema": skill.config.input_schema,
            })
        });
        Ok(json!({"skills": Value::from_iter(skills)}))
    }
}

/// Run one of your skills, and get its result and console output. Tools that it calls are called as you, at their prices.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    /// Its name, from agnt_skill_manifest.
    skill: String,
    /// As its input_schema describes it. The default is {}.
    input: Option<Value>,
}

impl Builtin for Run {
    const NAME: &str = RUN_SKILL_TOOL;
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let Invocation {
            agent,
            services,
            host,
            ..
        } = invocation;
        let found = agent
            .skills
            .iter()
            .find(|skill| skill.slug.as_str() == self.skill);
        let Some(skill) = found else {
            return Err(Failure::not_found(format!(
                "you have no skill `{}`; agnt_skill_manifest lists yours",
                truncate(&self.skill, 80)
            )));
        };
        let input = self.input.unwrap_or_else(|| json!({}));
        let sandbox = &services.workspace_services.sandbox;
        let journal = host.resumed_state();
        sandbox
            .run(
                agent.workspace,
                Program::Skill { skill, input },
                &invocation,
                journal,
            )
            .await
    }
}

impl SkillHost for Invocation<'_> {
    fn call(&self, name: String, arguments: Value) -> BoxFuture<'_, Result<Output, Failure>> {
        self.host.call(name, arguments, None)
    }

    fn is_write(&self, tool: &str) -> bool {
        !self.agent.table.is_read_only(tool)
    }

    fn may_be_held(&self, tool: &str) -> bool {
        let table = &self.agent.table;
        table.may_ask(tool) || (table.has_held_calls && makes_calls(tool))
    }

    fn time_waited(&self) -> Duration {
        self.host.time_waited()
    }
}
