//! HTTP/1.1 as a client speaks it (RFC 9112), with no I/O: a request's head, a response's head, and where its body ends.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use smallvec::SmallVec;

/// Also of one trailer.
pub const MAX_HEAD_LEN: usize = 64 << 10;
/// Also of trailers.
const MAX_HEADERS: usize = 128;
/// Of the line that has a chunk's size and its extensions.
const MAX_CHUNK_LINE_LEN: usize = 256;
/// Such as `100 Continue` and `103 Early Hints`, before one final response.
pub const MAX_INTERIM_RESPONSES: u8 = 64;
pub const TOO_MANY_INTERIM: Malformed = "it sent too many interim (1xx) responses";

/// What is wrong with a message. The connection cannot be used again.
pub type Malformed = &'static str;

/// `host` is used unless `headers` names one. The body's length is ours to state, whatever they say.
pub fn write_head(
    out: &mut BytesMut,
    (method, target, host): (&Method, &str, &str),
    headers: &HeaderMap,
    body_len: usize,
) -> Result<(), Malformed> {
    let target = target.split_once('#').map_or(target, |(sent, _)| sent);
    if target
        .bytes()
        .fold(false, |found, byte| found | (byte <= b' ') | (byte == 0x7f))
    {
        return Err("the URL holds a space or a control character");
    }
    let mut write = |parts: &[&[u8]]| parts.iter().for_each(|part| out.extend_from_slice(part));
    let root: &[u8] = if target.starts_with('/') { b" " } else { b" /" };
    let host = headers
        .get(HOST)
        .map_or(host.as_bytes(), HeaderValue::as_bytes);
    write(&[
        method.as_str().as_bytes(),
        root,
        target.as_bytes(),
        b" HTTP/1.1\r\nhost: ",
        host,
        b"\r\n",
    ]);
    let mut states_length = body_len > 0;
    for (name, value) in headers {
        match *name {
            CONTENT_LENGTH => states_length = true,
            HOST | TRANSFER_ENCODING => {}
            _ => write(&[name.as_ref(), b": ", value.as_bytes(), b"\r\n"]),
        }
    }
    if states_length {
        write(&[
            b"content-length: ",
            itoa::Buffer::new().format(body_len).as_bytes(),
            b"\r\n",
        ]);
    }
    write(&[b"\r\n"]);
    Ok(())
}

#[derive(Debug, PartialEq)]
pub struct Head {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub framing: Framing,
    /// Another request may follow the body.
    pub is_persistent: bool,
    /// The idle time after which the server closes the connection, if it says so in `Keep-Alive`.
    pub idle_timeout: Option<Duration>,
}

/// Takes the response to a request of that method off the front of `buffer`, and any interim responses before it. `None`
/// until its head is all there. `spare` lends its memory to the headers. `interim_count` counts the interim responses.
pub fn read_head(
    buffer: &mut BytesMut,
    method: &Method,
    spare: &mut HeaderMap,
    interim_count: &mut u8,
) -> Result<Option<Head>, Malformed> {
    loop {
        let mut slots = [const { std::mem::MaybeUninit::uninit() }; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut []);
        let within = &buffer[..buffer.len().min(MAX_HEAD_LEN)];
        let len = match httparse::ParserConfig::default().parse_response_with_uninit_headers(
            &mut parsed,
            within,
            &mut slots,
        ) {
            Ok(httparse::Status::Complete(len)) => len,
            Ok(httparse::Status::Partial) if within.len() < MAX_HEAD_LEN => return Ok(None),
            Ok(_) | Err(httparse::Error::TooManyHeaders) => {
                return Err("the answer's headers are too large");
            }
            Err(_) => return Err("the answer is not HTTP"),
        };
        let status = parsed.code.and_then(|code| StatusCode::from_u16(code).ok());
        let status = status
            .filter(|status| *status != 101)
            .ok_or("the answer has no usable status")?;
        if status.is_informational() {
            if *interim_count == MAX_INTERIM_RESPONSES {
                return Err(TOO_MANY_INTERIM);
            }
            *interim_count += 1;
            buffer.advance(len);
            continue;
        }
        let is_http10 = parsed.version == Some(0);
        let mut fields = SmallVec::<[_; 24]>::new();
        let mut idle_timeout = None;
        let mut asks_to_close = false;
        let mut asks_to_stay_open = false;
        for field in parsed.headers.iter() {
            // These two are about this connection alone, so they are not passed on.
            if field.name.eq_ignore_ascii_case("keep-alive") {
                idle_timeout = keep_alive_timeout(field.value);
                continue;
            }
            if field.name.eq_ignore_ascii_case("connection") {
                for option in items_of(field.value) {
                    asks_to_close |= option.eq_ignore_ascii_case(b"close");
                    asks_to_stay_open |= option.eq_ignore_ascii_case(b"keep-alive");
                }
                continue;
            }
            let name = HeaderName::from_bytes(field.name.as_bytes())
                .map_err(|_| "a header's name is too long")?;
            let start = if field.value.is_empty() {
                0
            } else {
                field.value.as_ptr().addr() - within.as_ptr().addr()
            };
            fields.push((name, start..start + field.value.len()));
        }
        let text = buffer.split_to(len).freeze();
        let mut headers = std::mem::take(spare);
        headers.clear();
        for (name, value) in fields.drain(..) {
            headers.append(
                name,
                HeaderValue::from_maybe_shared(text.slice(value))
                    .map_err(|_| "a header is not text")?,
            );
        }
        let has_body = method != Method::HEAD && !matches!(status.as_u16(), 204 | 304);
        let (framing, is_certain) = if has_body {
            Framing::of(&headers, is_http10)?
        } else {
            (Framing::Length(0), true)
        };
        let is_persistent = is_certain && !asks_to_close && (!is_http10 || asks_to_stay_open);
        return Ok(Some(Head {
            status,
            headers,
            framing,
            is_persistent,
            idle_timeout,
        }));
    }
}

/// Reads a value such as `timeout=5, max=100`.
fn keep_alive_timeout(value: &[u8]) -> Option<Duration> {
    str::from_utf8(value)
        .ok()?
        .split([',', ';'])
        .find_map(|parameter| {
            let (name, seconds) = parameter.split_once('=')?;
            let seconds: u32 = seconds.trim().trim_matches('"').parse().ok()?;
            let is_timeout = name.trim().eq_ignore_ascii_case("timeout");
            is_timeout.then(|| Duration::from_secs(seconds.into()))
        })
}

fn list_items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lists = headers.get_all(name).into_iter();
    lists.flat_map(|list| items_of(list.as_bytes()))
}

fn items_of(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

fn number(digits: &[u8], radix: u32) -> Option<u64> {
    let add = |sum: u64, digit: &u8| {
        sum.checked_mul(radix.into())?
            .checked_add(char::from(*digit).to_digit(radix)?.into())
    };
    digits
        .iter()
        .try_fold(0, add)
        .filter(|_| !digits.is_empty())
}

/// What comes next of a body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// That many bytes, and then the end.
    Length(u64),
    ChunkSize,
    /// That many bytes, and then a line break.
    Chunk(u64),
    /// Trailers, of which that many have been read.
    Trailers(usize),
    UntilClose,
}

impl Framing {
    /// Also returns whether the response's end is beyond doubt. If it is not, what follows could pass for the next response.
    fn of(headers: &HeaderMap, is_http10: bool) -> Result<(Self, bool), Malformed> {
        let mut lengths = list_items(headers, CONTENT_LENGTH).map(|length| number(length, 10));
        match (
            list_items(headers, TRANSFER_ENCODING).last(),
            lengths.next(),
        ) {
            (Some(_), _) if is_http10 => Err("an answer in HTTP/1.0 has a Transfer-Encoding"),
            (Some(last), length) if last.eq_ignore_ascii_case(b"chunked") => {
                Ok((Self::ChunkSize, length.is_none()))
            }
            (Some(_), _) | (None, None) => Ok((Self::UntilClose, false)),
            (None, Some(Some(length))) if lengths.all(|other| other == Some(length)) => {
                Ok((Self::Length(length), true))
            }
            (None, Some(_)) => Err("the answer's Content-Length is not one number"),
        }
    }

    pub fn is_over(self) -> bool {
        self == Self::Length(0)
    }

    /// Takes the next piece of the body off the front of `buffer`. `None` if it is over, or needs more bytes.
    pub fn next(&mut self, buffer: &mut BytesMut) -> Result<Option<Bytes>, Malformed> {
        loop {
            match self {
                Self::Length(0) => return Ok(None),
                _ if buffer.is_empty() => return Ok(None),
                Self::UntilClose => return Ok(Some(buffer.split().freeze())),
                Self::Length(left) | Self::Chunk(left @ 1..) => {
                    let len = (*left).min(buffer.len() as u64);
                    *left -= len;
                    return Ok(Some(buffer.split_to(len as usize).freeze()));
                }
                Self::ChunkSize | Self::Chunk(0) | Self::Trailers(..=MAX_HEADERS) => {}
                Self::Trailers(_) => return Err("it sent too many trailers"),
            }
            let max_len = match self {
                Self::Trailers(_) => MAX_HEAD_LEN,
                _ => MAX_CHUNK_LINE_LEN,
            };
            let Some(end) = memchr::memchr(b'\n', &buffer[..buffer.len().min(max_len)]) else {
                if buffer.len() < max_len {
                    return Ok(None);
                }
                return Err("a chunk's framing is too long");
            };
            *self = buffer[..end]
                .strip_suffix(b"\r")
                .and_then(|line| self.after(line))
                .ok_or("a chunk is malformed")?;
            buffer.advance(end + 1);
        }
    }

    fn after(self, line: &[u8]) -> Option<Self> {
        match self {
            Self::ChunkSize => match number(
                line.split(|byte| *byte == b';').next()?.trim_ascii_end(),
                16,
            )? {
                0 => Some(Self::Trailers(0)),
                size => Some(Self::Chunk(size)),
            },
            Self::Trailers(_) if line.is_empty() => Some(Self::Length(0)),
            Self::Trailers(count) => Some(Self::Trailers(count + 1)),
            _ => line.is_empty().then_some(Self::ChunkSize),
        }
    }
}

/// The head and the body of the response that `stream` holds, read in pieces of `step` bytes, and how many bytes it took.
#[cfg(any(test, feature = "harness"))]
pub fn read_in_steps(
    stream: &[u8],
    step: usize,
) -> Result<Option<(Head, Vec<u8>, usize)>, Malformed> {
    let mut buffer = BytesMut::new();
    let mut head = None;
    let mut body = Vec::new();
    let mut fed = 0;
    let mut interim_count = 0;
    for piece in stream.chunks(step) {
        buffer.extend_from_slice(piece);
        fed += piece.len();
        if head.is_none() {
            head = read_head(
                &mut buffer,
                &Method::GET,
                &mut HeaderMap::new(),
                &mut interim_count,
            )?;
        }
        while let Some(data) = head
            .as_mut()
            .map_or(Ok(None), |head| head.framing.next(&mut buffer))?
        {
            body.extend_from_slice(&data);
        }
    }
    let head = head.filter(|head| head.framing.is_over() || head.framing == Framing::UntilClose);
    Ok(head.map(|head| (head, body, fed - buffer.len())))
}

#[cfg(test)]
mod tests {
    use http::header::CONNECTION;

    use super::*;

    /// `|` is a line break.
    fn read(response: &str) -> Result<Option<(String, bool)>, Malformed> {
        let stream = format!("HTTP/1.{response}").replace('|', "\r\n");
        let read = read_in_steps(stream.as_bytes(), stream.len());
        assert_eq!(read, read_in_steps(stream.as_bytes(), 1), "{response}");
        Ok(read?.map(|(head, body, _)| (String::from_utf8(body).unwrap(), head.is_persistent)))
    }

    #[test]
    fn a_body_ends_where_its_head_says() {
        for (response, body, is_persistent) in [
            ("1 200 OK|Content-Length: 2|X:||hi there", "hi", true),
            (
                "1 200|content-length: 2, 2|content-length: 2||hi",
                "hi",
                true,
            ),
            (
                "1 103 Early Hints|Link: a||HTTP/1.1 200 OK|Content-Length: 2||hi",
                "hi",
                true,
            ),
            (
                "1 200 OK|Transfer-Encoding: Chunked||1;a=b|h|0A |i there !!|0|T: 1||x",
                "hi there !!",
                true,
            ),
            (
                "1 200 OK|Transfer-Encoding: chunked|Content-Length: 1||2|hi|0||",
                "hi",
                false,
            ),
            (
                "1 200 OK|Connection: x, Close|Content-Length: 2||hi",
                "hi",
                false,
            ),
            ("1 200 OK||hi", "hi", false),
            ("0 200 OK|Content-Length: 2||hi", "hi", false),
            (
                "0 200 OK|Content-Length: 2|Connection: keep-alive||hi",
                "hi",
                true,
            ),
            ("1 204 No Content|Content-Length: 2||", "", true),
            ("1 304 Not Modified|Transfer-Encoding: chunked||", "", true),
        ] {
            assert_eq!(
                read(response),
                Ok(Some((body.into(), is_persistent))),
                "{response}"
            );
        }
        for cut in [
            "1 200 OK|",
            "1 200 OK|Content-Length: 3||hi",
            "1 200 OK|Transfer-Encoding: chunked||2|hi|0|",
        ] {
            assert_eq!(read(cut), Ok(None), "{cut}");
        }
    }

    #[test]
    fn a_response_that_could_be_read_in_two_ways_is_refused() {
        let lengths = [
            "",
            "+2",
            "-2",
            "2 2",
            "0x2",
            "2, 3",
            "2|Content-Length: 3",
            "18446744073709551616",
        ];
        let chunks = [
            "|",
            "+2|hi|",
            " 2|hi|",
            "2\nhi|",
            "2|hi!|",
            "10000000000000000|",
        ];
        let others = [
            "1 101 Switching||",
            "1 200 OK|A : b||",
            "0 200 OK|Transfer-Encoding: chunked||0||",
            "2 200 OK||",
        ];
        let lengths = lengths.map(|length| format!("1 200 OK|Content-Length: {length}||hi"));
        let chunks = chunks.map(|chunk| format!("1 200 OK|Transfer-Encoding: chunked||{chunk}0||"));
        for response in lengths
            .into_iter()
            .chain(chunks)
            .chain(others.map(Into::into))
        {
            assert!(read(&response).is_err(), "{response}");
        }
        for start in [
            "HTTP/1.1 200 OK\r\nA: ",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;",
        ] {
            assert!(
                read_in_steps(
                    (start.to_owned() + &"a".repeat(MAX_HEAD_LEN)).as_bytes(),
                    1 << 16
                )
                .is_err()
            );
        }
    }

    #[test]
    fn interim_responses_trailers_and_chunk_extensions_are_limited() {
        let interim = |count| "1 100 Continue||HTTP/1.".repeat(count) + "1 204 No Content||";
        let chunked = |rest: String| format!("1 200 OK|Transfer-Encoding: chunked||{rest}|");
        let trailers = |count| chunked(format!("0|{}", "T: 1|".repeat(count)));
        let extension = |len| chunked(format!("0;{}|", "e".repeat(len)));
        for (within, past) in [
            (interim(64), interim(65)),
            (trailers(128), trailers(129)),
            (extension(252), extension(253)),
        ] {
            assert_eq!(read(&within), Ok(Some((String::new(), true))));
            assert!(read(&past).is_err());
        }
    }

    #[test]
    fn keep_alive_is_read_as_servers_spell_it() {
        for value in ["timeout=5", "max=100, Timeout = 5", "timeout=\"5\"; max=1"] {
            assert_eq!(
                keep_alive_timeout(value.as_bytes()),
                Some(Duration::from_secs(5))
            );
        }
        for value in ["", "max=5", "timeout=soon", "timeout=99999999999999999999"] {
            assert_eq!(keep_alive_timeout(value.as_bytes()), None);
        }
    }

    #[test]
    fn nothing_in_a_request_can_move_its_end() {
        let head = |target, body_len| {
            let headers = [
                (CONTENT_LENGTH, "9"),
                (TRANSFER_ENCODING, "chunked"),
                (CONNECTION, "x"),
            ];
            let headers = HeaderMap::from_iter(
                headers.map(|(name, value)| (name, HeaderValue::from_static(value))),
            );
            let mut out = BytesMut::new();
            write_head(
                &mut out,
                (&Method::PUT, target, "a.example"),
                &headers,
                body_len,
            )
            .map(|()| out)
        };
        let expected =
            "PUT /?a HTTP/1.1\r\nhost: a.example\r\nconnection: x\r\ncontent-length: 2\r\n\r\n";
        assert_eq!(head("?a#b", 2).unwrap(), expected);
        assert!(head("/a b", 0).is_err() && head("/a\r\nx:y", 0).is_err());
    }
}
