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
const UNCOVERED: f32 = 0.3;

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
    let total = shelves.iter().map(|(_, places)| places.len()).sum::<usize>() as f32;
    let mut matches: HashMap<(usize, usize), Match> = HashMap::default();
    for spellings in &query.words {
        let mut best: HashMap<(usize, usize), f32> = HashMap::default();
        for (term, likeness) in spellings {
            let holders = shelves.iter().enumerate().flat_map(|(shelf, (index, places))| {
                let picked =
                    index.postings(term).iter().filter(|posting| places.binary_search(&posting.place()).is_ok());
                picked.map(move |posting| ((shelf, posting.place()), posting))
            });
            let holders: Vec<_> = holders.collect();
            let spread: f32 = holders.iter().map(|(_, posting)| posting.weight).sum();
            let rarity = (1.0 + total / (1.0 + spread)).ln();
            for (tool, posting) in holders {
                let score = best.entry(tool).or_default();
                *score = score.max(likeness * rarity * posting.weight);
                matches.entry(tool).or_default().covered |= posting.in_name;
            }
        }
        best.into_iter().for_each(|(tool, score)| matches.entry(tool).or_default().score += score);
    }

    let scored = matches.into_iter().map(|(tool @ (shelf, place), found)| {
        let entry = shelves[shelf].0.entry(place);
        let coverage = UNCOVERED + (1.0 - UNCOVERED) * entry.coverage(found.covered);
        (found.score * coverage * query.fit(entry.action), tool)
    });
    let mut scored: Vec<_> = scored.collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    scored.into_iter().take(limit).map(|(_, tool)| tool).collect()
}
