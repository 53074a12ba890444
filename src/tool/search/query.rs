//! A request in plain words, as what it asks to do and what it is about.

use super::lexicon::{Action, LEXICON, stem, words};

const MAX_WORDS: usize = 64;
const PARTICLES: [&str; 5] = ["away", "back", "down", "off", "out"];
/// What another word for the same thing counts for, beside the request's own.
const SYNONYM: f32 = 0.75;

pub struct Query {
    /// For each word that tells something: the terms that may stand for it in a tool, and how surely.
    pub words: Vec<Vec<(String, f32)>>,
    action: Option<Action>,
}

impl Query {
    pub fn read(text: &str) -> Self {
        let mut query = Self {
            words: Vec::new(),
            action: None,
        };
        let mut synonyms = Vec::new();
        for clause in text
            .split_inclusive(' ')
            .filter(|token| !is_value(token))
            .collect::<String>()
            .split([',', '.', ';', ':', '?'])
        {
            let said: Vec<_> = words(clause)
                .into_iter()
                .take(MAX_WORDS - query.words.len())
                .collect();
            let stems: Vec<_> = said.iter().map(|word| stem(word)).collect();
            for (at, term) in stems.iter().enumerate() {
                // As in "could you please send".
                let opens = stems[..at]
                    .iter()
                    .all(|earlier| LEXICON.is_ignored(earlier));
                // As in "roll the site back".
                let particles = stems
                    .iter()
                    .skip(at + 2)
                    .filter(|later| opens && PARTICLES.contains(&later.as_str()));
                let adjacent = (1..=3)
                    .rev()
                    .filter_map(|len| Some(stems.get(at..at + len)?.join(" ")));
                let phrases: Vec<_> = particles
                    .map(|particle| format!("{term} {particle}"))
                    .chain(adjacent)
                    .collect();
                query.action = query.action.or_else(|| {
                    phrases
                        .iter()
                        .find_map(|phrase| LEXICON.asked_action(phrase, opens))
                });

                let joined = said
                    .get(at + 1)
                    .map(|next| stem(&format!("{}{next}", said[at])));
                let own = LEXICON.is_subject(term).then(|| term.clone());
                query.words.push(Vec::new());
                let word = query.words.len() - 1;
                own.into_iter()
                    .chain(joined)
                    .for_each(|term| query.spell(word, term, 1.0));
                synonyms.extend(
                    phrases
                        .iter()
                        .flat_map(|phrase| LEXICON.synonyms(phrase))
                        .map(|synonym| (word, synonym)),
                );
            }
        }
        // Bare nouns, such as "open invoices".
        query.action = query.action.or((text.split_whitespace().count() <= 3
            && text.ends_with('s'))
        .then_some(Action::List));
        synonyms
            .into_iter()
            .for_each(|(word, synonym)| query.spell(word, synonym.clone(), SYNONYM));
        query
    }

    /// A term counts once, however many words lead to it.
    fn spell(&mut self, word: usize, term: String, likeness: f32) {
        if !self.has(&term) {
            self.words[word].push((term, likeness));
        }
    }

    pub fn has(&self, term: &str) -> bool {
        self.words.iter().flatten().any(|(known, _)| known == term)
    }

    /// How well a tool that does this suits the request, from 0 to 1.
    pub fn fit(&self, tool: Action) -> f32 {
        use Action::{Create, Delete, List, Other, Read, Update};
        match (self.action, tool) {
            (Some(asked), _) if asked == tool => 1.0,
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

/// An id, an address or an amount is an argument, and says nothing of the tool. `s3` and `oauth2` are words.
fn is_value(token: &str) -> bool {
    token.contains(['@', '$'])
        || token.contains("://")
        || token.bytes().filter(u8::is_ascii_digit).count() >= 2
}
