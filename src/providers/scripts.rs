//! The tools with which a model runs code of its own, in the sandbox of skills.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::declarations::declare;
use crate::config::matches_wildcards;
use crate::mcp::{Content, Failure, Output};
use crate::tool::{Builtin, Invocation, Toolset, ToolsetBuilder};
use crate::workspace::skills::{Program, RUN_SCRIPT_TOOL};

/// Past this, the remaining tools are only counted.
const MAX_DECLARATIONS_LEN: usize = 64 << 10;

pub fn toolset() -> Arc<Toolset> {
    ToolsetBuilder::new("skills", Arc::new(()))
        .with::<Run>()
        .with::<Declarations>()
        .finish()
}

/// Run TypeScript that calls your tools, and get only what it returns or logs. Use it to page through, count, filter or join
/// results that you need not read. `await tools.call(name, arguments)` gives a tool's whole result, parsed if it is JSON, or
/// throws an error with a `code`. Calls under Promise.all run side by side. There is no network, import or timer.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    /// The body of an async function, which ends with `return`.
    #[schemars(length(min = 1, max = 200_000))]
    code: String,
}

impl Builtin for Run {
    const NAME: &str = RUN_SCRIPT_TOOL;
    const IS_READ_ONLY: bool = false;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let sandbox = &invocation.services.workspace_services.sandbox;
        let journal = invocation.host.resumed_state();
        sandbox
            .run(
                invocation.agent.workspace,
                Program::Script(&self.code),
                &invocation,
                journal,
            )
            .await
    }
}

/// Get TypeScript declarations of your tools, to write code for agnt_typescript_run.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Declarations {
    /// Names, or patterns with *. The default is all.
    #[schemars(length(max = 100))]
    tools: Option<Vec<String>>,
}

impl Builtin for Declarations {
    const NAME: &str = "agnt_typescript_declarations";
    const IS_READ_ONLY: bool = true;
    type State = ();

    async fn run(self, (): &(), invocation: Invocation<'_>) -> Result<Value, Failure> {
        let table = &invocation.agent.table;
        let narrowed_to = invocation.access.and_then(|access| access.tools.as_deref());
        let is_wanted = |name: &str| {
            self.tools.as_ref().is_none_or(|patterns| {
                patterns
                    .iter()
                    .any(|pattern| matches_wildcards(pattern, name))
            }) && narrowed_to.is_none_or(|patterns| table.keeps(patterns, name))
                && !table.is_only_for_pages(name)
        };
        let mut tools = Vec::from_iter(table.tools.values().filter(|tool| is_wanted(&tool.name)));
        if tools.is_empty() {
            return Err(Failure::not_found("`tools` matches none of your tools"));
        }
        // A source's tools come before the built-in ones.
        tools.sort_by_key(|tool| (crate::config::is_built_in(&tool.name), &tool.name));

        let room =
            MAX_DECLARATIONS_LEN.min(invocation.agent.max_result_len.unwrap_or(usize::MAX) / 4 * 3);
        let mut text = String::from("interface Tools {\n");
        for (index, tool) in tools.iter().enumerate() {
            let declaration = declare(
                table.definition(&tool.name).unwrap_or_default(),
                tool.output_schema.as_deref(),
            );
            if index > 0 && text.len() + declaration.len() > room {
                text.push_str(&format!(
                    "  // {} more, from {} on. Ask for them in `tools`.\n",
                    tools.len() - index,
                    tool.name
                ));
                break;
            }
            text.push_str(&declaration);
        }
        text.push_str(
            "}\ndeclare const tools: {\n  call<N extends keyof Tools>(name: N, args?: Tools[N][\"args\"]): Promise<Tools[N][\"result\"]>;\n  \
            /** Every block of the result. For an API: the body, and then `{status, headers}` if it sent paging headers. */\n  \
            callAll<N extends keyof Tools>(name: N, args?: Tools[N][\"args\"]): Promise<any[]>;\n};\n",
        );
        Ok(text.into())
    }

    fn output(result: Value) -> Output {
        Content::Text(result.as_str().unwrap_or_default().to_owned().into()).into()
    }
}
