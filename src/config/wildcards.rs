//! Patterns for the names of tools and files.

/// `*` stands for any run of characters.
pub(super) fn matches_wildcards(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name
        .strip_prefix(first)
        .and_then(|name| name.strip_suffix(last));
    between
        .and_then(|name| {
            middle
                .split('*')
                .try_fold(name, |name, part| Some(name.split_once(part)?.1))
        })
        .is_some()
}
