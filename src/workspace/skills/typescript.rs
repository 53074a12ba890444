//! Compiles TypeScript to JavaScript, and maps positions in the output back to source lines. Types
//! are stripped, not checked.

use std::path::Path;

use oxc_allocator::Allocator;
use oxc_codegen::{Codegen, CodegenOptions};
use oxc_parser::Parser;
use oxc_semantic::SemanticBuilder;
use oxc_span::SourceType;
use oxc_transformer::{TransformOptions, Transformer};

use super::ChildMessage;

pub const FILE: &str = "skill.ts";

pub struct Compiled {
    pub code: String,
    /// One for each token in `code`, in order.
    mappings: Vec<Mapping>,
}

/// An entry of the source map. All numbers count from zero.
struct Mapping {
    generated_line: u32,
    generated_column: u32,
    source_line: u32,
}

impl Compiled {
    /// The source line, counted from one, of the innermost frame of `stack` that is in the skill.
    pub fn line_of(&self, stack: &str) -> Option<u32> {
        // A frame's position reads `skill.ts:LINE:COLUMN`.
        let position = stack.split(&format!("{FILE}:")).nth(1)?;
        let mut numbers = position
            .split(|c: char| !c.is_ascii_digit())
            .map(|number| number.parse::<u32>().unwrap_or(1).saturating_sub(1));
        let line = numbers.next()?;
        let column = numbers.next().unwrap_or_default();
        let on_line = || {
            self.mappings
                .iter()
                .filter(|mapping| mapping.generated_line == line)
        };
        let mapping = on_line()
            .rfind(|mapping| mapping.generated_column <= column)
            .or_else(|| on_line().next())?;
        Some(mapping.source_line + 1)
    }
}

/// A compile error at the byte `offset` of `source`.
fn error_at(source: &str, offset: usize, message: String) -> ChildMessage {
    let before = source[..source.floor_char_boundary(offset)].replace("\r\n", "\n");
    let line = before.matches(['\n', '\r']).count() as u32 + 1;
    ChildMessage::Failed {
        message,
        line: Some(line),
    }
}

/// Code that is no module with a default export is the body of that export, and starts on its first line.
pub(super) fn compile_script(code: &str) -> Result<Compiled, ChildMessage> {
    let is_module = code
        .lines()
        .flat_map(|line| line.split(';'))
        .any(|statement| statement.trim_start().starts_with("export default"));
    if is_module {
        return compile(code);
    }
    compile(&format!("export default async function () {{{code}\n}}"))
}

pub(super) fn compile(source: &str) -> Result<Compiled, ChildMessage> {
    // A macro, because the diagnostics' type is from a crate that is not a direct dependency.
    macro_rules! return_first_error {
        ($diagnostics:expr) => {
            if let Some(error) = $diagnostics.iter().next() {
                let offset = error
                    .labels
                    .iter()
                    .map(|label| label.offset() as usize)
                    .max()
                    .unwrap_or_default();
                return Err(error_at(source, offset, error.message.to_string()));
            }
        };
    }
    let allocator = Allocator::default();
    let mut parsed = Parser::new(&allocator, source, SourceType::ts().with_module(true)).parse();
    return_first_error!(parsed.diagnostics);
    let imports = parsed
        .module_record
        .requested_modules
        .values()
        .flatten()
        .filter(|import| !import.is_type);
    if let Some(start) = imports.map(|import| import.span.start).min() {
        let message = "a skill is one file, and can import nothing; bundle it first";
        return Err(error_at(source, start as usize, message.into()));
    }
    let analysed = SemanticBuilder::new()
        .with_check_syntax_error(true)
        .with_enum_eval(true)
        .build(&parsed.program);
    return_first_error!(analysed.diagnostics);
    let scoping = analysed.semantic.into_scoping();
    let transformed = Transformer::new(&allocator, Path::new(FILE), &TransformOptions::default())
        .build_with_scoping(scoping, &mut parsed.program);
    return_first_error!(transformed.diagnostics);

    let options = CodegenOptions {
        source_map_path: Some(FILE.into()),
        ..CodegenOptions::default()
    };
    let generated = Codegen::new().with_options(options).build(&parsed.program);
    let tokens = generated.map.iter().flat_map(|map| map.get_tokens());
    let mappings = tokens
        .map(|token| Mapping {
            generated_line: token.get_dst_line(),
            generated_column: token.get_dst_col(),
            source_line: token.get_src_line(),
        })
        .collect();
    Ok(Compiled {
        code: generated.code,
        mappings,
    })
}
