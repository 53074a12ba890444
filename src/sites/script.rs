//! The JavaScript that visitors get: the snippet, and each tool's `execute_js` as a module.

use std::sync::LazyLock;

use oxc_allocator::Allocator;
use oxc_parser::Parser;
use oxc_semantic::SemanticBuilder;
use oxc_span::SourceType;

pub const MAX_SCRIPT_LEN: usize = 64 * 1024;
/// The parser recurses once or more for each byte of `((((`. Only the stack pages that it touches use memory.
const STACK_PER_BYTE: usize = 16 * 1024;

/// The code starts on the module's first line, so a browser's line numbers are the author's.
const OPENING: &str = "export default async function (args) { ";

/// The snippet without its indentation and its lines of comment. It has no string that spans lines.
pub static SNIPPET: LazyLock<String> = LazyLock::new(|| {
    let lines = include_str!("snippet.js").lines().map(str::trim);
    let code = lines.filter(|line| !line.is_empty() && !is_comment(line));
    code.flat_map(|line| [line, "\n"]).collect()
});

/// Whether a trimmed line is only a comment. Code can follow a `/* */` on the same line.
fn is_comment(line: &str) -> bool {
    let is_block_comment = line.starts_with("/*")
        && line
            .split_once("*/")
            .is_none_or(|(_, after)| after.is_empty());
    line.starts_with("//") || line.starts_with('*') || is_block_comment
}

pub fn module_source(code: &str) -> String {
    format!("{OPENING}{code}\n}}\n")
}

/// The `v` in a module's URL: 32-bit FNV-1a of the code's UTF-16 units in hex, which the snippet computes too.
pub fn module_version(code: &str) -> String {
    let hash = code.encode_utf16().fold(0x811c_9dc5_u32, |hash, unit| {
        (hash ^ u32::from(unit)).wrapping_mul(0x0100_0193)
    });
    format!("{hash:x}")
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

/// Why a browser would refuse the module, with the line in `code`.
pub fn syntax_error(code: &str) -> Option<String> {
    let source = module_source(code);
    let allocator = Allocator::default();
    let parsed = Parser::new(&allocator, &source, SourceType::mjs()).parse();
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
    (parsed.program.body.len() != 1).then(|| "a `}` closes the function early".to_owned())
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
    fn the_deepest_nesting_that_fits_does_not_overflow_the_stack() {
        for opening in ["(", "[", "{", "!"] {
            let code = opening.repeat(MAX_SCRIPT_LEN);
            assert!(
                with_parser_stack(code.len(), || syntax_error(&code))
                    .unwrap()
                    .is_some()
            );
        }
    }
}
