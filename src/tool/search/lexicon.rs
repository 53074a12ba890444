//! Splits text into stemmed terms, and looks them up in the stop words, verbs and synonyms of `lexicon.txt`.

use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};
use heck::ToSnakeCase;
use rust_stemmers::{Algorithm, Stemmer};

pub static LEXICON: LazyLock<Lexicon> =
    LazyLock::new(|| Lexicon::parse(include_str!("lexicon.txt")));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Read,
    List,
    Create,
    Update,
    Delete,
    /// Any other write.
    Other,
}

impl Action {
    fn parse(name: &str) -> Option<Self> {
        match name {
            "read" => Some(Self::Read),
            "list" => Some(Self::List),
            "create" => Some(Self::Create),
            "update" => Some(Self::Update),
            "delete" => Some(Self::Delete),
            "other" => Some(Self::Other),
            _ => None,
        }
    }
}

/// The action that a phrase in a query asks for.
#[derive(Clone, Copy)]
struct Intent {
    action: Action,
    only_at_clause_start: bool,
}

/// Every key is a stem, or a phrase of stems that are separated by spaces.
#[derive(Default)]
pub struct Lexicon {
    stop_words: HashSet<String>,
    /// The verbs in tools' names that express an action and nothing else.
    verbs: HashMap<String, Action>,
    intents: HashMap<String, Intent>,
    synonyms: HashMap<String, Vec<String>>,
}

impl Lexicon {
    fn parse(text: &str) -> Self {
        let mut lexicon = Self::default();
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            if let Some((head, list)) = line.split_once(':') {
                lexicon.add_line(head, list);
            }
        }
        lexicon
    }

    fn add_line(&mut self, head: &str, list: &str) {
        if head == "ignored" {
            self.stop_words.extend(terms(list));
            return;
        }
        let (keyword, action) = head.split_once(' ').unwrap_or_default();
        match (keyword, Action::parse(action)) {
            ("plain", Some(action)) => {
                for verb in phrases(list) {
                    self.verbs.insert(verb, action);
                }
            }
            ("asks" | "opens", Some(action)) => {
                let intent = Intent {
                    action,
                    only_at_clause_start: keyword == "opens",
                };
                for phrase in phrases(list) {
                    self.intents.insert(phrase, intent);
                }
            }
            _ => self.add_synonyms(&phrases(head), phrases(list)),
        }
    }

    /// Maps each of `user_phrases` to all of `api_terms`, and each of `api_terms` to the others.
    fn add_synonyms(&mut self, api_terms: &[String], user_phrases: Vec<String>) {
        for phrase in user_phrases.into_iter().chain(api_terms.iter().cloned()) {
            if phrase.is_empty() {
                continue;
            }
            let others: Vec<_> = api_terms
                .iter()
                .filter(|term| **term != phrase)
                .cloned()
                .collect();
            self.synonyms.entry(phrase).or_default().extend(others);
        }
    }

    pub fn is_stop_word(&self, term: &str) -> bool {
        self.stop_words.contains(term)
    }

    /// Whether a term can say what a tool or a query is about.
    pub fn is_subject(&self, term: &str) -> bool {
        !self.is_stop_word(term) && !self.verbs.contains_key(term)
    }

    pub fn verb_action(&self, term: &str) -> Option<Action> {
        self.verbs.get(term).copied()
    }

    /// The action that a phrase in a query asks for.
    pub fn requested_action(&self, phrase: &str, is_at_clause_start: bool) -> Option<Action> {
        match self.intents.get(phrase) {
            Some(intent) if intent.only_at_clause_start && !is_at_clause_start => None,
            Some(intent) => Some(intent.action),
            None => self.verb_action(phrase),
        }
    }

    pub fn synonyms(&self, phrase: &str) -> &[String] {
        self.synonyms.get(phrase).map_or(&[], Vec::as_slice)
    }
}

/// Stems the phrases of a comma-separated list.
fn phrases(list: &str) -> Vec<String> {
    list.split(',')
        .map(|phrase| terms(phrase).collect::<Vec<_>>().join(" "))
        .collect()
}

/// Splits text into lower-case words. A change of case also starts a word.
pub fn words(text: &str) -> Vec<String> {
    text.to_snake_case()
        .split('_')
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

pub fn stem(word: &str) -> String {
    Stemmer::create(Algorithm::English).stem(word).into_owned()
}

pub fn terms(text: &str) -> impl Iterator<Item = String> {
    words(text).into_iter().map(|word| stem(&word))
}
