//! TypeScript to JavaScript, with the way back from a place in one to a line in the other. Types are dropped, not checked.

use std::path::Path;

use oxc_allocator::Allocator;
use oxc_codegen::{Codegen, CodegenOptions};
use oxc_parser::Parser;
use oxc_semantic::SemanticBuilder;
use oxc_span::SourceType;
use oxc_transformer::{TransformOptions, Transformer};

use super::Report;

pub const FILE: &str = "skill.ts";

pub struct Compiled {
    pub code: String,
    /// The line and column of each token in `code`, and its line in the source. In order, and all from zero.
    places: Vec<((u32, u32), u32)>,
}

impl Compiled {
    /// The line of the innermost frame of `stack` that is the skill's.
    pub fn line_of(&self, stack: &str) -> Option<u32> {
        let place = stack.split(&format!("{FILE}:")).nth(1)?;
        let mut numbers = place
            .split(|letter: char| !letter.is_ascii_digit())
            .map(|number| number.parse::<u32>().unwrap_or(1).saturating_sub(1));
        let (line, column) = (numbers.next()?, numbers.next().unwrap_or_default());
        let on_line = || self.places.iter().filter(|((at, _), _)| *at == line);
        let token = on_line()
            .rfind(|((_, at), _)| *at <= column)
            .or_else(|| on_line().next());
        token.map(|(_, line)| line + 1)
    }
}

pub(super) fn compile(source: &str) -> Result<Compiled, Report> {
    let refusal = |message: String, offset: usize| {
        let before = source[..source.floor_char_boundary(offset)].replace("\r\n", "\n");
        Report::Failed {
            message,
            line: Some(before.matches(['\n', '\r']).count() as u32 + 1),
        }
    };
    macro_rules! refuse_first {
        ($diagnostics:expr) => {
            if let Some(error) = $diagnostics.iter().next() {
                let offset = error
                    .labels
                    .iter()
                    .map(|label| label.offset() as usize)
                    .max()
                    .unwrap_or_default();
                return Err(refusal(error.message.to_string(), offset));
            }
        };
    }
    let allocator = Allocator::default();
    let mut parsed = Parser::new(&allocator, source, SourceType::ts().with_module(true)).parse();
    refuse_first!(parsed.diagnostics);
    let imports = parsed
        .module_record
        .requested_modules
        .values()
        .flatten()
        .filter(|import| !import.is_type);
    if let Some(start) = imports.map(|import| import.span.start).min() {
        return Err(refusal(
            "a skill is one file, and can import nothing; bundle it first".into(),
            start as usize,
        ));
    }
    let analysed = SemanticBuilder::new()
        .with_check_syntax_error(true)
        .with_enum_eval(true)
        .build(&parsed.program);
    refuse_first!(analysed.diagnostics);
    let (scoping, options) = (
        analysed.semantic.into_scoping(),
        TransformOptions::default(),
    );
    refuse_first!(
        Transformer::new(&allocator, Path::new(FILE), &options)
            .build_with_scoping(scoping, &mut parsed.program)
            .diagnostics
    );

    let options = CodegenOptions {
        source_map_path: Some(FILE.into()),
        ..CodegenOptions::default()
    };
    let generated = Codegen::new().with_options(options).build(&parsed.program);
    let tokens = generated.map.iter().flat_map(|map| map.get_tokens());
    let places = tokens
        .map(|token| {
            (
                (token.get_dst_line(), token.get_dst_col()),
                token.get_src_line(),
            )
        })
        .collect();
    Ok(Compiled {
        code: generated.code,
        places,
    })
}
