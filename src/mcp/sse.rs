//! Server-sent events, as the HTML standard defines them.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::ACCEPT;

pub const EVENT_STREAM: &str = "text/event-stream";

/// One JSON message as an event. In JSON a line break is only ever white space.
pub fn event(message: &[u8]) -> Bytes {
    let one_line = message.iter().map(|&byte| {
        if matches!(byte, b'\r' | b'\n') {
            b' '
        } else {
            byte
        }
    });
    b"event: message\ndata: "
        .iter()
        .copied()
        .chain(one_line)
        .chain(*b"\n\n")
        .collect()
}

pub fn accepts_events(headers: &HeaderMap) -> bool {
    let mut lists = headers
        .get_all(ACCEPT)
        .iter()
        .filter_map(|list| list.to_str().ok())
        .peekable();
    lists.peek().is_none() || lists.any(|list| list.contains(EVENT_STREAM) || list.contains("*/*"))
}

/// Reads a stream in whatever pieces it arrives. It holds one event at most; its caller bounds the stream.
#[derive(Default)]
pub struct EventReader {
    /// The start of a line whose end has not come.
    partial: Vec<u8>,
    data: Vec<u8>,
    is_other_type: bool,
    is_after_cr: bool,
    is_past_first_line: bool,
    id: Vec<u8>,
    /// Of the last whole event: where a broken stream can be taken up. Empty if it cannot.
    pub last_id: Vec<u8>,
    pub retry: Option<Duration>,
}

impl EventReader {
    /// The data of the next `message` event that has any, or `None` once `input` is used up.
    pub fn next(&mut self, input: &mut &[u8]) -> Option<Vec<u8>> {
        while !input.is_empty() {
            if std::mem::take(&mut self.is_after_cr) {
                *input = input.strip_prefix(b"\n").unwrap_or(input);
            }
            let Some(end) = memchr::memchr2(b'\r', b'\n', input) else {
                self.partial.extend_from_slice(std::mem::take(input));
                break;
            };
            let mut joined = std::mem::take(&mut self.partial);
            let mut line = &input[..end];
            (self.is_after_cr, *input) = (input[end] == b'\r', &input[end + 1..]);
            if !joined.is_empty() {
                joined.extend_from_slice(line);
                line = &joined;
            }
            if !std::mem::replace(&mut self.is_past_first_line, true) {
                line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
            }
            if !line.is_empty() {
                self.field(line);
            } else if let Some(data) = self.dispatch() {
                return Some(data);
            }
        }
        None
    }

    /// Forgets the unfinished event of a stream that has ended, before the one that takes it up.
    pub fn restart(&mut self) {
        let last_id = std::mem::take(&mut self.last_id);
        *self = Self {
            id: last_id.clone(),
            last_id,
            retry: self.retry,
            ..Self::default()
        };
    }

    fn field(&mut self, line: &[u8]) {
        let (name, value) =
            memchr::memchr(b':', line).map_or((line, &[][..]), |at| (&line[..at], &line[at + 1..]));
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match name {
            b"data" => {
                self.data.reserve(value.len() + 1);
                self.data.extend_from_slice(value);
                self.data.push(b'\n');
            }
            b"event" => self.is_other_type = !matches!(value, b"" | b"message"),
            // Longer than any real one, and a bound on what each event copies.
            b"id" if value.len() <= 1_024 => value.clone_into(&mut self.id),
            b"retry" => {
                let millis = std::str::from_utf8(value)
                    .ok()
                    .and_then(|digits| digits.parse().ok());
                self.retry = millis.map(Duration::from_millis).or(self.retry);
            }
            _ => {}
        }
    }

    fn dispatch(&mut self) -> Option<Vec<u8>> {
        self.last_id.clone_from(&self.id);
        let (mut data, is_other_type) = (
            std::mem::take(&mut self.data),
            std::mem::take(&mut self.is_other_type),
        );
        data.pop();
        (!is_other_type && !data.trim_ascii().is_empty()).then_some(data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_wherever_the_stream_is_cut() {
        let stream = "\u{feff}data:a\r\ndata:  b\r\n\r\n: hi\n\nid: 7\nretry: 20\ndata\n\nevent: x\ndata: no\n\nevent: message\rdata: c\r\rid: 8\ndata: cut";
        for size in 1..=stream.len() {
            let (mut reader, mut events) = (EventReader::default(), Vec::new());
            for mut piece in stream.as_bytes().chunks(size) {
                events.extend(std::iter::from_fn(|| reader.next(&mut piece)));
            }
            assert_eq!(events, [&b"a\n b"[..], b"c"]);
            assert_eq!(
                (&reader.last_id[..], reader.retry),
                (&b"7"[..], Some(Duration::from_millis(20)))
            );
        }
    }
}
