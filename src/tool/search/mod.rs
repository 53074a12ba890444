//! Ranks tools for a request in plain words, with no model and no I/O.
//!
//! A tool scores for each of the request's words that it holds: more for a rare word, and more in its name than in its
//! description. That sum is then scaled by how much of the name the request accounts for, which tells `invoices` from
//! `invoices_lines`, and by whether the tool does what the request asks: read, create, change or delete.

mod index;
mod lexicon;
mod query;

use foldhash::HashMap;

pub use index::Index;
use query::Query;

/// The share of its score that a tool keeps when the request accounts for none of its name.
const UNCOVERED: f32 = 0.4;
/// The same, when the request names another source.
const ELSEWHERE: f32 = 0.5;

#[derive(Default)]
struct Match {
    score: f32,
    /// A bit for each word of the name that the request has.
    covered: u32,
}

/// The best tools, as a shelf and a place in its index. Only a shelf's `places`, which are sorted, are looked at, and
/// only they decide which words are rare.
pub fn rank(shelves: &[(&Index, &[usize])], text: &str, limit: usize) -> Vec<(usize, usize)> {
    let query = Query::read(text);
    let total = shelves
        .iter()
        .map(|(_, places)| places.len())
        .sum::<usize>() as f32;
    let mut matches: HashMap<(usize, usize), Match> = HashMap::default();
    for spellings in &query.words {
        // A word is as rare as all of its spellings together, so an unusual synonym does not outweigh the word itself.
        let mut best: HashMap<(usize, usize), f32> = HashMap::default();
        for (term, likeness) in spellings {
            for (shelf, (index, places)) in shelves.iter().enumerate() {
                for posting in index
                    .postings(term)
                    .iter()
                    .filter(|posting| places.binary_search(&posting.place()).is_ok())
                {
                    let weight = best.entry((shelf, posting.place())).or_default();
                    *weight = weight.max(likeness * posting.weight);
                    matches.entry((shelf, posting.place())).or_default().covered |= posting.in_name;
                }
            }
        }
        let rarity = (1.0 + total / (1.0 + best.values().sum::<f32>())).ln();
        best.into_iter()
            .for_each(|(tool, weight)| matches.entry(tool).or_default().score += weight * rarity);
    }

    let is_named: Vec<_> = shelves
        .iter()
        .map(|(index, _)| index.source.iter().any(|term| query.has(term)))
        .collect();
    let elsewhere = if is_named.contains(&true) {
        ELSEWHERE
    } else {
        1.0
    };
    let scored = matches.into_iter().map(|(tool @ (shelf, place), found)| {
        let entry = shelves[shelf].0.entry(place);
        let coverage = UNCOVERED + (1.0 - UNCOVERED) * entry.coverage(found.covered);
        (
            found.score
                * coverage
                * query.fit(entry.action)
                * if is_named[shelf] { 1.0 } else { elsewhere },
            tool,
        )
    });
    let mut scored: Vec<_> = scored.collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    scored
        .into_iter()
        .take(limit)
        .map(|(_, tool)| tool)
        .collect()
}
