//! A vendor's descriptions as plain text.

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

/// At most `limit` bytes, without HTML, with white space folded. Only known tags go, so `Bearer <token>` stays.
pub fn plain(html: &str, limit: usize) -> String {
    let mut rest = &html[..html.floor_char_boundary(limit * 8)];
    let mut text = String::new();
    let mut gap = None;
    while let Some(next) = rest.chars().next().filter(|_| text.len() <= limit) {
        let entity = (next == '&')
            .then(|| ENTITIES.iter().find(|(entity, _)| rest.starts_with(entity)))
            .flatten();
        let (len, meaning) = match entity {
            Some((entity, meaning)) => (entity.len(), Some(*meaning)),
            None => tag(rest).unwrap_or((next.len_utf8(), Some(next))),
        };
        rest = &rest[len..];
        match meaning {
            Some('\n') => gap = Some('\n'),
            Some(space) if space.is_whitespace() || space.is_control() => gap = gap.or(Some(' ')),
            Some(letter) => {
                text.extend(gap.take().filter(|_| !text.is_empty()));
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

/// The length of the markup that `text` starts with, and the white space that it stands for.
fn tag(text: &str) -> Option<(usize, Option<char>)> {
    let inside = text.strip_prefix('<')?;
    let through = |end: &str| text.find(end).map_or(text.len(), |at| at + end.len());
    if inside.starts_with("!--") {
        return Some((through("-->"), None));
    }
    let name = inside.trim_start_matches('/');
    let name = &name[..name.find(|letter: char| !letter.is_ascii_alphanumeric())?];
    let end = inside
        .find(['<', '>'])
        .filter(|&at| inside[at..].starts_with('>'))?
        + 2;
    let is_among = |tags: &str| tags.split(' ').any(|tag| tag.eq_ignore_ascii_case(name));
    match name {
        "script" | "style" => Some((through(&format!("</{name}>")), None)),
        "td" | "th" => Some((end, Some(' '))),
        _ if is_among(BLOCK_TAGS) => Some((end, Some('\n'))),
        _ => is_among(INLINE_TAGS).then_some((end, None)),
    }
}

#[cfg(test)]
mod tests {
    use super::plain;

    #[test]
    fn markup_goes_and_meaning_stays() {
        let html = "<p>Use <a href=\"/x\"><code>a &lt; b</code></a>,  <!-- hidden -->not a<b.</p>\r\n\r\n<P>Bearer <token>";
        assert_eq!(plain(html, 100), "Use a < b, not a<b.\nBearer <token>");
        assert_eq!(plain("x<script>alert(1)</script>éééé", 8), "xéé…");
    }
}
