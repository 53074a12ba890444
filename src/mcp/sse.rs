//! Server-sent events, as the HTML standard defines them.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::ACCEPT;

pub const EVENT_STREAM: &str = "text/event-stream";
/// Longer than any real event id. The id is copied for every event, so it needs a limit.
const MAX_ID_LEN: usize = 1_024;

/// What goes before and after a message of one line, to make it an event.
pub const EVENT_START: &str = "event: message\ndata: ";
pub const EVENT_END: &str = "\n\n";

/// JSON has line breaks only as white space, so spaces can take their place.
pub fn join_lines(message: &mut [u8]) {
    for byte in message {
        if matches!(byte, b'\r' | b'\n') {
            *byte = b' ';
        }
    }
}

pub fn event(message: &[u8]) -> Bytes {
    let mut event = [EVENT_START.as_bytes(), message].concat();
    join_lines(&mut event[EVENT_START.len()..]);
    event.extend_from_slice(EVENT_END.as_bytes());
    event.into()
}

pub fn accepts_events(headers: &HeaderMap) -> bool {
    let mut lists = headers
        .get_all(ACCEPT)
        .iter()
        .filter_map(|list| list.to_str().ok())
        .peekable();
    lists.peek().is_none() || lists.any(|list| list.contains(EVENT_STREAM) || list.contains("*/*"))
}

/// An incremental parser of an event stream. It buffers at most one event. The caller must limit the stream's size.
#[derive(Default)]
pub struct EventReader {
    /// The start of a line whose end has not arrived yet.
    partial_line: Vec<u8>,
    data: Vec<u8>,
    kind: EventKind,
    is_after_cr: bool,
    is_past_first_line: bool,
    id: Vec<u8>,
    /// The id of the last complete event, from which a broken stream can be resumed. Empty if it cannot be resumed.
    pub last_id: Vec<u8>,
    pub retry: Option<Duration>,
    /// Where an HTTP+SSE server takes messages, once it has said so.
    pub endpoint: Option<Vec<u8>>,
}

#[derive(Default, PartialEq)]
enum EventKind {
    #[default]
    Message,
    Endpoint,
    Other,
}

impl EventReader {
    /// The data of the next `message` event that is not blank, or `None` once `input` is consumed.
    pub fn next(&mut self, input: &mut &[u8]) -> Option<Vec<u8>> {
        while !input.is_empty() {
            // A CRLF is one line break, even if it is split between two chunks.
            if self.is_after_cr {
                self.is_after_cr = false;
                *input = input.strip_prefix(b"\n").unwrap_or(input);
            }
            let Some(end) = memchr::memchr2(b'\r', b'\n', input) else {
                self.partial_line.extend_from_slice(input);
                *input = &[];
                break;
            };
            let mut joined = std::mem::take(&mut self.partial_line);
            let mut line = &input[..end];
            self.is_after_cr = input[end] == b'\r';
            *input = &input[end + 1..];
            if !joined.is_empty() {
                joined.extend_from_slice(line);
                line = &joined;
            }
            if !self.is_past_first_line {
                self.is_past_first_line = true;
                line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
            }
            if !line.is_empty() {
                self.read_field(line);
            } else if let Some(data) = self.dispatch() {
                return Some(data);
            }
        }
        None
    }

    /// The size of the event that it has begun to read.
    pub fn buffered_len(&self) -> usize {
        self.partial_line.len() + self.data.len()
    }

    /// Prepares to read a resumed stream: discards any unfinished event, and keeps the last id and the retry delay.
    pub fn restart(&mut self) {
        let last_id = std::mem::take(&mut self.last_id);
        *self = Self {
            id: last_id.clone(),
            last_id,
            retry: self.retry,
            ..Self::default()
        };
    }

    fn read_field(&mut self, line: &[u8]) {
        let (name, value) = match memchr::memchr(b':', line) {
            Some(colon) => (&line[..colon], &line[colon + 1..]),
            None => (line, &[][..]),
        };
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match name {
            b"data" => {
                self.data.reserve(value.len() + 1);
                self.data.extend_from_slice(value);
                self.data.push(b'\n');
            }
            b"event" => {
                self.kind = match value {
                    b"" | b"message" => EventKind::Message,
                    b"endpoint" => EventKind::Endpoint,
                    _ => EventKind::Other,
                }
            }
            b"id" if value.len() <= MAX_ID_LEN => value.clone_into(&mut self.id),
            b"retry" => {
                let millis = std::str::from_utf8(value)
                    .ok()
                    .and_then(|digits| digits.parse().ok());
                if let Some(millis) = millis {
                    self.retry = Some(Duration::from_millis(millis));
                }
            }
            _ => {}
        }
    }

    fn dispatch(&mut self) -> Option<Vec<u8>> {
        self.last_id.clone_from(&self.id);
        let mut data = std::mem::take(&mut self.data);
        let kind = std::mem::take(&mut self.kind);
        // Removes the line break after the last `data` line.
        data.pop();
        if kind == EventKind::Endpoint {
            self.endpoint = Some(data);
            return None;
        }
        (kind == EventKind::Message && !data.trim_ascii().is_empty()).then_some(data)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_wherever_the_stream_is_cut() {
        let stream = "\u{feff}data:a\r\ndata:  b\r\n\r\n: hi\n\nid: 7\nretry: 20\ndata\n\nevent: x\ndata: no\n\nevent: message\rdata: c\r\rid: 8\ndata: cut";
        for size in 1..=stream.len() {
            let mut reader = EventReader::default();
            let mut events = Vec::new();
            for mut chunk in stream.as_bytes().chunks(size) {
                events.extend(std::iter::from_fn(|| reader.next(&mut chunk)));
            }
            assert_eq!(events, [&b"a\n b"[..], b"c"]);
            assert_eq!(
                (&reader.last_id[..], reader.retry),
                (&b"7"[..], Some(Duration::from_millis(20)))
            );
        }
    }
}
