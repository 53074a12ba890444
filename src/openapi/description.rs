//! Converts a vendor's HTML descriptions to plain text.

use crate::json::truncate;

const BLOCK_TAGS: &str =
    "blockquote br dd details div dl dt h1 h2 h3 h4 h5 h6 hr li ol p pre summary table tr ul";
const INLINE_TAGS: &str =
    "a abbr b code em font i img kbd small span strong sub sup tbody td th thead tt u";
const ENTITIES: [(&str, char); 8] = [
    ("&amp;", '&'),
    ("&lt;", '<'),
    ("&gt;", '>'),
    ("&quot;", '"'),
    ("&#39;", '\''),
    ("&#x27;", '\''),
    ("&apos;", '\''),
    ("&nbsp;", ' '),
];

/// Strips HTML, folds white space and truncates to `limit` bytes. Only known tags are removed, so `Bearer <token>`
/// stays.
pub fn to_plain_text(html: &str, limit: usize) -> String {
    let mut rest = &html[..html.floor_char_boundary(limit * 8)];
    let mut text = String::new();
    // White space is written only when more text follows it.
    let mut pending_space = None;
    while text.len() <= limit
        && let Some(next) = rest.chars().next()
    {
        let markup = entity(rest).or_else(|| tag(rest));
        let (len, character) = markup.unwrap_or((next.len_utf8(), Some(next)));
        rest = &rest[len..];
        match character {
            Some('\n') => pending_space = Some('\n'),
            Some(space) if space.is_whitespace() || space.is_control() => {
                pending_space = pending_space.or(Some(' '))
            }
            Some(letter) => {
                if !text.is_empty()
                    && let Some(space) = pending_space
                {
                    text.push(space);
                }
                pending_space = None;
                text.push(letter);
            }
            None => {}
        }
    }
    if text.len() > limit {
        truncate(&text, limit).into_owned()
    } else {
        text
    }
}

/// The length of the entity that `text` starts with, and the character that it stands for.
fn entity(text: &str) -> Option<(usize, Option<char>)> {
    if !text.starts_with('&') {
        return None;
    }
    let (entity, character) = ENTITIES
        .iter()
        .find(|(entity, _)| text.starts_with(entity))?;
    Some((entity.len(), Some(*character)))
}

/// The length of the markup that `text` starts with, and the white space that it stands for.
fn tag(text: &str) -> Option<(usize, Option<char>)> {
    let inside = text.strip_prefix('<')?;
    let len_through = |end: &str| text.find(end).map_or(text.len(), |at| at + end.len());
    if inside.starts_with("!--") {
        return Some((len_through("-->"), None));
    }
    let name = inside.trim_start_matches('/');
    let name = &name[..name.find(|letter: char| !letter.is_ascii_alphanumeric())?];
    let bracket = inside.find(['<', '>'])?;
    if !inside[bracket..].starts_with('>') {
        return None;
    }
    let tag_len = bracket + "<>".len();
    let is_one_of = |tags: &str| tags.split(' ').any(|tag| tag.eq_ignore_ascii_case(name));
    match name {
        "script" | "style" => Some((len_through(&format!("</{name}>")), None)),
        "td" | "th" => Some((tag_len, Some(' '))),
        _ if is_one_of(BLOCK_TAGS) => Some((tag_len, Some('\n'))),
        _ => is_one_of(INLINE_TAGS).then_some((tag_len, None)),
    }
}

#[cfg(test)]
mod tests {
    use super::to_plain_text;

    #[test]
    fn markup_is_removed_and_text_is_kept() {
        let html = "<p>Use <a href=\"/x\"><code>a &lt; b</code></a>,  <!-- hidden -->not a<b.</p>\r\n\r\n<P>Bearer <token>";
        assert_eq!(
            to_plain_text(html, 100),
            "Use a < b, not a<b.\nBearer <token>"
        );
        assert_eq!(to_plain_text("x<script>alert(1)</script>éééé", 8), "xéé…");
    }
}
