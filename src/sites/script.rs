//! The JavaScript that visitors get: the snippet, and each tool's `execute_js` as a module.

use std::sync::LazyLock;

use oxc_allocator::Allocator;
use oxc_ast::ast::{ExportDefaultDeclarationKind, Program, Statement};
use oxc_codegen::{Codegen, CodegenOptions};
use oxc_mangler::Mangler;
use oxc_parser::{ParseOptions, Parser};
use oxc_semantic::SemanticBuilder;
use oxc_span::SourceType;

pub const MAX_SCRIPT_LEN: usize = 64 * 1024;
/// The parser recurses once or more for each byte of `((((`. Only the stack pages that it touches use memory.
const STACK_PER_BYTE: usize = 16 * 1024;

/// Code is checked as the body of this function.
const OPENING: &str = "export default async function (args) { ";

/// The snippet without its comments and its white space, and with short local names.
pub static SNIPPET: LazyLock<String> = LazyLock::new(|| {
    let allocator = Allocator::default();
    let parsed = Parser::new(&allocator, include_str!("snippet.js"), SourceType::script()).parse();
    let names = Mangler::new().build(&parsed.program).scoping;
    let codegen = Codegen::new().with_options(CodegenOptions::minify());
    codegen
        .with_scoping(Some(names))
        .build(&parsed.program)
        .code
});

/// The code starts on the module's first line, so a browser's line numbers are the author's. `signal` and `toolgate` are
/// outside its function, so it may declare those names itself.
pub fn module_source(code: &str) -> String {
    format!(
        "export default (args, {{ signal, toolgate }} = {{}}) => (async function (args) {{ {code}\n}})(args);\n"
    )
}

/// The `v` in a module's URL: 32-bit FNV-1a of the code's UTF-16 units in hex, which the snippet computes too.
/// The number before it changes with what [`module_source`] puts around the code.
pub fn module_version(code: &str) -> String {
    let hash = code.encode_utf16().fold(0x811c_9dc5_u32, |hash, unit| {
        (hash ^ u32::from(unit)).wrapping_mul(0x0100_0193)
    });
    format!("2.{hash:x}")
}

/// Runs `check` on a thread whose stack is large enough for [`syntax_error`] on scripts of up to `longest` bytes.
/// `None` if the thread cannot start, or panics.
pub fn with_parser_stack<T: Send>(longest: usize, check: impl FnOnce() -> T + Send) -> Option<T> {
    let stack = (2 << 20) + longest.min(MAX_SCRIPT_LEN) * STACK_PER_BYTE;
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(stack);
        let thread = builder.spawn_scoped(scope, check).ok()?;
        thread.join().ok()
    })
}

/// Why a browser would refuse the module, with the line in `code`, or why it would do nothing.
pub fn syntax_error(code: &str) -> Option<String> {
    let source = format!("{OPENING}{code}\n}}\n");
    let allocator = Allocator::default();
    let options = ParseOptions {
        parse_regular_expression: true,
        ..ParseOptions::default()
    };
    let parser = Parser::new(&allocator, &source, SourceType::mjs());
    let parsed = parser.with_options(options).parse();
    let early_errors = SemanticBuilder::new()
        .with_check_syntax_error(true)
        .build(&parsed.program)
        .diagnostics;
    if let Some(error) = parsed.diagnostics.iter().chain(early_errors.iter()).next() {
        let offset = error
            .labels
            .iter()
            .map(|label| label.offset() as usize)
            .max()
            .unwrap_or_default();
        let offset_in_code = code.floor_char_boundary(offset.saturating_sub(OPENING.len()));
        let line = code[..offset_in_code].matches('\n').count() + 1;
        return Some(format!("line {line}: {}", error.message));
    }
    if parsed.program.body.len() != 1 {
        return Some("a `}` closes the function early".into());
    }
    only_defines_functions(&parsed.program).then(|| {
        "this defines a function and never calls it; write only the function's body, such as `return args.id`".into()
    })
}

fn only_defines_functions(module: &Program<'_>) -> bool {
    let Some(Statement::ExportDefaultDeclaration(export)) = module.body.first() else {
        return false;
    };
    let ExportDefaultDeclarationKind::FunctionDeclaration(function) = &export.declaration else {
        return false;
    };
    let defines_function = |statement: &Statement<'_>| match statement {
        Statement::FunctionDeclaration(_) => true,
        Statement::ExpressionStatement(statement) => {
            statement.expression.without_parentheses().is_function()
        }
        Statement::VariableDeclaration(variables) => {
            let mut values = variables
                .declarations
                .iter()
                .map(|variable| variable.init.as_ref());
            values.all(|value| value.is_some_and(|value| value.without_parentheses().is_function()))
        }
        _ => false,
    };
    let statements = function.body.iter().flat_map(|body| &body.statements);
    let mut statements = statements
        .filter(|statement| !matches!(statement, Statement::EmptyStatement(_)))
        .peekable();
    statements.peek().is_some() && statements.all(defines_function)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_judged_as_the_body_of_an_async_function_in_a_module() {
        assert_eq!(
            syntax_error("const r = await fetch(args.url)\nreturn r?.status // done"),
            None
        );
        for (code, line) in [
            ("let a\nreturn (a +", 2),
            ("\n\nwith (args) {}", 3),
            ("let a\nlet a", 2),
            ("let args", 1),
            ("\nreturn /(a/.test(args.x)", 2),
        ] {
            assert!(
                syntax_error(code)
                    .unwrap()
                    .starts_with(&format!("line {line}:")),
                "{code}"
            );
        }
        assert!(
            syntax_error("} alert(1); function rest() {")
                .unwrap()
                .contains("closes the function")
        );
    }

    #[test]
    fn a_function_that_is_never_called_is_a_mistake() {
        for code in [
            "async (args) => { return 1 }",
            "async function run(args) { return 1 };",
            "(function () {})",
            "const run = () => 1",
        ] {
            assert!(
                syntax_error(code).unwrap().contains("never calls it"),
                "{code}"
            );
        }
        for code in ["", "(() => 1)()", "function run() {}\nreturn run()"] {
            assert_eq!(syntax_error(code), None, "{code}");
        }
    }

    #[test]
    fn the_deepest_nesting_that_fits_does_not_overflow_the_stack() {
        let repeated = ["(", "[", "{", "!"].map(|opening| opening.repeat(MAX_SCRIPT_LEN));
        let pattern = format!("/{}/", "(".repeat(MAX_SCRIPT_LEN - 2));
        for code in repeated.into_iter().chain([pattern]) {
            assert!(
                with_parser_stack(code.len(), || syntax_error(&code))
                    .unwrap()
                    .is_some()
            );
        }
    }
}
