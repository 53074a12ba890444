//! Parses a natural-language query into the action that it asks for and the terms that it is about.

use super::lexicon::{Action, LEXICON, stem, words};

const MAX_WORDS: usize = 64;
/// The second words of phrasal verbs, which may be separated from the verb.
const PARTICLES: [&str; 5] = ["away", "back", "down", "off", "out"];
/// The weight of a synonym. A word of the query itself weighs 1.
const SYNONYM_WEIGHT: f32 = 0.75;

pub struct Query {
    /// The variants of each word of the query.
    pub words: Vec<Vec<Variant>>,
    action: Option<Action>,
}

/// A term that may stand for a word of the query in a tool's definition.
pub struct Variant {
    pub term: String,
    pub weight: f32,
}

impl Query {
    pub fn parse(text: &str) -> Self {
        let mut query = Self {
            words: Vec::new(),
            action: None,
        };
        let without_values: String = text
            .split_inclusive(' ')
            .filter(|token| !is_value(token))
            .collect();
        let mut synonyms = Vec::new();
        for clause in without_values.split([',', '.', ';', ':', '?']) {
            query.add_clause(clause, &mut synonyms);
        }
        // Synonyms are added last, so that a term which the query itself contains keeps its full weight.
        for (word_index, synonym) in synonyms {
            query.add_variant(word_index, synonym.to_owned(), SYNONYM_WEIGHT);
        }

        // A short plural with no verb, such as "open invoices", asks for a list.
        let is_short_plural = text.split_whitespace().count() <= 3 && text.ends_with('s');
        if query.action.is_none() && is_short_plural {
            query.action = Some(Action::List);
        }
        query
    }

    /// Adds the words of a clause. Their synonyms are appended to `synonyms`, each with the index of its word.
    fn add_clause(&mut self, clause: &str, synonyms: &mut Vec<(usize, &'static str)>) {
        let mut clause_words = words(clause);
        clause_words.truncate(MAX_WORDS - self.words.len());
        let stems: Vec<_> = clause_words.iter().map(|word| stem(word)).collect();
        for (position, term) in stems.iter().enumerate() {
            // Stop words do not count, so "send" is at the start of "could you please send".
            let is_at_clause_start = stems[..position]
                .iter()
                .all(|earlier| LEXICON.is_stop_word(earlier));
            let phrases = leading_phrases(&stems[position..], is_at_clause_start);
            if self.action.is_none() {
                self.action = phrases
                    .iter()
                    .find_map(|phrase| LEXICON.requested_action(phrase, is_at_clause_start));
            }

            let word_index = self.words.len();
            self.words.push(Vec::new());
            if LEXICON.is_subject(term) {
                self.add_variant(word_index, term.clone(), 1.0);
            }
            // A tool may spell two words as one, such as "webhook" for "web hook".
            if let Some(next_word) = clause_words.get(position + 1) {
                let compound = format!("{}{next_word}", clause_words[position]);
                self.add_variant(word_index, stem(&compound), 1.0);
            }
            for synonym in phrases.iter().flat_map(|phrase| LEXICON.synonyms(phrase)) {
                synonyms.push((word_index, synonym));
            }
        }
    }

    /// A term counts once, however many words lead to it.
    fn add_variant(&mut self, word_index: usize, term: String, weight: f32) {
        if !self.has_term(&term) {
            self.words[word_index].push(Variant { term, weight });
        }
    }

    pub fn has_term(&self, term: &str) -> bool {
        self.words
            .iter()
            .flatten()
            .any(|variant| variant.term == term)
    }

    /// How well a tool with this action suits the query, from 0 to 1.
    pub fn action_factor(&self, tool_action: Action) -> f32 {
        use Action::{Create, Delete, List, Other, Read, Update};
        match (self.action, tool_action) {
            (Some(requested), _) if requested == tool_action => 1.0,
            (Some(Read | List), Read | List) => 0.85,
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

/// The phrases that begin with the first of `stems`: separated phrasal verbs, and then runs of three, two and one stems.
fn leading_phrases(stems: &[String], is_at_clause_start: bool) -> Vec<String> {
    let mut phrases = Vec::new();
    if is_at_clause_start {
        // "Roll the site back" contains the phrase "roll back".
        for later in stems.iter().skip(2) {
            if PARTICLES.contains(&later.as_str()) {
                phrases.push(format!("{} {later}", stems[0]));
            }
        }
    }
    for len in (1..=stems.len().min(3)).rev() {
        phrases.push(stems[..len].join(" "));
    }
    phrases
}

/// Whether a token is an id, an address or an amount, which is an argument and says nothing about the tool. One digit
/// is not enough, because `s3` and `oauth2` are words.
fn is_value(token: &str) -> bool {
    token.contains(['@', '$'])
        || token.contains("://")
        || token.bytes().filter(u8::is_ascii_digit).count() >= 2
}
