//! Guesses whether a setting that is not declared as a secret holds one.

use url::Url;

/// A name that has one of these words is that of a credential.
const CREDENTIAL_WORDS: [&str; 10] = [
    "key",
    "apikey",
    "token",
    "secret",
    "password",
    "pass",
    "pat",
    "auth",
    "cookie",
    "credentials",
];
/// No word or id of this length mixes letters and digits.
const MIN_RANDOM_LEN: usize = 16;

/// `before` is the argument before it.
pub fn is_credential_argument(before: &str, argument: &str) -> bool {
    let is_flag = |word: &str| word.starts_with('-') && names_credential(word);
    (is_flag(before) && !argument.starts_with('-'))
        || argument
            .split_once('=')
            .is_some_and(|(flag, _)| is_flag(flag))
        || is_private_url(argument)
}

pub fn names_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let ends_so = ["token", "secret", "password"]
        .iter()
        .any(|end| name.ends_with(end));
    ends_so
        || name
            .split(['_', '-'])
            .any(|word| CREDENTIAL_WORDS.contains(&word))
}

pub fn looks_random(value: &str) -> bool {
    let mut runs = value.split(|character: char| !character.is_ascii_alphanumeric());
    runs.any(|run| {
        run.len() >= MIN_RANDOM_LEN
            && run.contains(|character: char| character.is_ascii_digit())
            && run.contains(char::is_alphabetic)
    })
}

pub fn is_private_url(value: &str) -> bool {
    Url::parse(value).is_ok_and(|url| {
        url.password().is_some() || url.query_pairs().any(|(name, _)| names_credential(&name))
    })
}
