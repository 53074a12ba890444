//! A request in plain words, as what it asks to do and what it is about.

use super::lexicon::{Action, LEXICON, stem, words};

const MAX_WORDS: usize = 64;
/// What another word for the same thing counts for, beside the request's own.
const SYNONYM: f32 = 0.75;

pub struct Query {
    /// For each word that tells something: the terms that may stand for it in a tool, and how surely.
    pub words: Vec<Vec<(String, f32)>>,
    action: Option<Action>,
}

impl Query {
    pub fn read(text: &str) -> Self {
        // An id, an address or an amount is an argument, and says nothing of the tool.
        let is_value = |token: &&str| token.contains(['@', '$']) || token.contains("://") || has_mixed_digits(token);
        let said: Vec<_> =
            text.split_whitespace().filter(|token| !is_value(token)).flat_map(words).take(MAX_WORDS).collect();
        let stems: Vec<_> = said.iter().map(|word| stem(word)).collect();
        let mut query = Self { words: Vec::new(), action: None };
        for (at, term) in stems.iter().enumerate() {
            let phrases: Vec<_> = (1..=3).rev().filter_map(|len| Some(stems.get(at..at + len)?.join(" "))).collect();
            query.action =
                query.action.or_else(|| phrases.iter().find_map(|phrase| LEXICON.asked_action(phrase, at == 0)));

            let mut spellings = Vec::from_iter(LEXICON.is_subject(term).then(|| (term.clone(), 1.0)));
            spellings.extend(said.get(at + 1).map(|next| (stem(&format!("{}{next}", said[at])), 1.0)));
            let synonyms = phrases.iter().flat_map(|phrase| LEXICON.synonyms(phrase));
            spellings.extend(synonyms.map(|synonym| (synonym.clone(), SYNONYM)));
            if stems[..at].contains(term) {
                spellings.retain(|spelling| !query.words.iter().flatten().any(|known| known == spelling));
            }
            query.words.push(spellings);
        }
        query
    }

    /// How well a tool that does this suits the request, from 0 to 1.
    pub fn fit(&self, tool: Action) -> f32 {
        use Action::{Create, Delete, List, Other, Read, Update};
        match (self.action, tool) {
            (Some(asked), _) if asked == tool => 1.0,
            (Some(Read | List), Read | List) => 0.9,
            (Some(Read | List), _) | (Some(_), Read | List) => 0.45,
            (None, Read | List) => 0.75,
            (None, Delete) => 0.8,
            (None, _) => 1.0,
            (Some(_), Other) | (Some(Other), _) => 0.85,
            (Some(Create), Update) | (Some(Update), Create) | (Some(Delete), Update) => 0.7,
            (Some(_), _) => 0.5,
        }
    }
}

/// As in `cus_4f81` and `64f1c2`, and not in `s3` or `oauth2`.
fn has_mixed_digits(token: &str) -> bool {
    token.bytes().filter(u8::is_ascii_digit).count() >= 2
}
