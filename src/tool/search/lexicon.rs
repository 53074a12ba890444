//! Text as terms, and what `lexicon.txt` knows about them.

use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};
use heck::ToSnakeCase;
use rust_stemmers::{Algorithm, Stemmer};

pub static LEXICON: LazyLock<Lexicon> =
    LazyLock::new(|| Lexicon::read(include_str!("lexicon.txt")));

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

/// Its keys are stems, and a phrase is stems with spaces between them.
#[derive(Default)]
pub struct Lexicon {
    ignored: HashSet<String>,
    /// The verbs of tools' names, which say nothing but the action.
    plain: HashMap<String, Action>,
    /// What people say, and whether it counts only where it opens a clause.
    asked: HashMap<String, (Action, bool)>,
    synonyms: HashMap<String, Vec<String>>,
}

impl Lexicon {
    fn read(text: &str) -> Self {
        use Action::{Create, Delete, List, Other, Read, Update};
        let actions = [
            ("read", Read),
            ("list", List),
            ("create", Create),
            ("update", Update),
            ("delete", Delete),
            ("other", Other),
        ];
        let phrases = |list: &str| {
            Vec::from_iter(
                list.split(',')
                    .map(|phrase| terms(phrase).collect::<Vec<_>>().join(" ")),
            )
        };
        let mut lexicon = Self::default();
        for (head, rest) in text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.split_once(':'))
        {
            let (role, action) = head.split_once(' ').unwrap_or_default();
            let action = actions
                .iter()
                .find(|(name, _)| *name == action)
                .map(|(_, action)| *action);
            let listed = phrases(rest).into_iter();
            match (role, action) {
                _ if head == "ignored" => lexicon.ignored.extend(terms(rest)),
                ("plain", Some(action)) => lexicon.plain.extend(listed.map(|verb| (verb, action))),
                ("asks" | "opens", Some(action)) => lexicon
                    .asked
                    .extend(listed.map(|said| (said, (action, role == "opens")))),
                _ => {
                    let meant = phrases(head);
                    for said in listed.chain(meant.clone()).filter(|said| !said.is_empty()) {
                        let others = meant
                            .iter()
                            .filter(|term| **term != said)
                            .cloned()
                            .collect::<Vec<_>>();
                        lexicon.synonyms.entry(said).or_default().extend(others);
                    }
                }
            }
        }
        lexicon
    }

    pub fn is_ignored(&self, term: &str) -> bool {
        self.ignored.contains(term)
    }

    /// Whether a term can say what a tool or a request is about.
    pub fn is_subject(&self, term: &str) -> bool {
        !self.is_ignored(term) && !self.plain.contains_key(term)
    }

    pub fn plain_action(&self, term: &str) -> Option<Action> {
        self.plain.get(term).copied()
    }

    pub fn asked_action(&self, phrase: &str, opens: bool) -> Option<Action> {
        match self.asked.get(phrase) {
            Some((action, only_first)) => (opens || !only_first).then_some(*action),
            None => self.plain_action(phrase),
        }
    }

    pub fn synonyms(&self, phrase: &str) -> &[String] {
        self.synonyms.get(phrase).map_or(&[], Vec::as_slice)
    }
}

/// In lower case, and split at changes of case too.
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
