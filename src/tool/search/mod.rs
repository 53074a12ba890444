//! Ranks tools for a natural-language query, with no model and no I/O.
//!
//! A tool scores for each word of the query that it contains: more for a rare word, and more for a word in its name
//! than in its description. That sum is scaled by how much of the name the query covers, which separates `invoices` from
//! `invoices_lines`, and by whether the tool does what the query asks for: read, create, update or delete.

mod index;
mod lexicon;
mod query;

use foldhash::HashMap;

pub use index::Index;
use query::Query;

/// The share of its score that a tool keeps when the query covers none of its name.
const UNCOVERED_NAME_FACTOR: f32 = 0.4;
/// The share of its score that a tool keeps when the query names another source.
const OTHER_SOURCE_FACTOR: f32 = 0.5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ToolPosition {
    /// An index into the subsets that are searched.
    pub subset: usize,
    /// The tool's index in its toolset.
    pub tool: usize,
}

#[derive(Default)]
struct Match {
    score: f32,
    /// A bit for each word of the tool's name that the query contains.
    covered_name_bits: u32,
}

/// Returns the best tools, the best first. Each subset is a toolset's search index and the sorted indices of the tools
/// to search in it. Only those tools count towards the rarity of a word.
pub fn rank(subsets: &[(&Index, &[usize])], text: &str, limit: usize) -> Vec<ToolPosition> {
    let query = Query::parse(text);
    let is_source_named: Vec<_> = subsets
        .iter()
        .map(|(index, _)| index.source_terms.iter().any(|term| query.has_term(term)))
        .collect();
    let names_a_source = is_source_named.contains(&true);

    let scored = match_words(subsets, &query)
        .into_iter()
        .map(|(position, found)| {
            let (index, _) = subsets[position.subset];
            let tool = index.tool(position.tool);
            let coverage = tool.name_coverage(found.covered_name_bits);
            let name_factor = UNCOVERED_NAME_FACTOR + (1.0 - UNCOVERED_NAME_FACTOR) * coverage;
            let action_factor = query.action_factor(tool.action);
            let source_factor = if names_a_source && !is_source_named[position.subset] {
                OTHER_SOURCE_FACTOR
            } else {
                1.0
            };
            let score = found.score * name_factor * action_factor * source_factor;
            (score, position)
        });
    let mut scored: Vec<_> = scored.collect();
    scored.sort_by(|(score_a, position_a), (score_b, position_b)| {
        score_b.total_cmp(score_a).then(position_a.cmp(position_b))
    });
    scored
        .into_iter()
        .take(limit)
        .map(|(_, position)| position)
        .collect()
}

/// Scores each tool for the words of the query that it contains.
fn match_words(subsets: &[(&Index, &[usize])], query: &Query) -> HashMap<ToolPosition, Match> {
    let tool_count: usize = subsets.iter().map(|(_, tools)| tools.len()).sum();
    let mut matches: HashMap<ToolPosition, Match> = HashMap::default();
    for variants in &query.words {
        let mut best_weights: HashMap<ToolPosition, f32> = HashMap::default();
        for variant in variants {
            for (subset, (index, tools)) in subsets.iter().enumerate() {
                for posting in index.postings(&variant.term) {
                    let tool = posting.tool_index();
                    if tools.binary_search(&tool).is_err() {
                        continue;
                    }
                    let position = ToolPosition { subset, tool };
                    let best_weight = best_weights.entry(position).or_default();
                    *best_weight = best_weight.max(variant.weight * posting.weight);
                    matches.entry(position).or_default().covered_name_bits |= posting.name_bit;
                }
            }
        }
        // A word is as rare as all of its variants together, so an unusual synonym does not outweigh the word itself.
        let frequency: f32 = best_weights.values().sum();
        let rarity = (1.0 + tool_count as f32 / (1.0 + frequency)).ln();
        for (position, weight) in best_weights {
            matches.entry(position).or_default().score += weight * rarity;
        }
    }
    matches
}
