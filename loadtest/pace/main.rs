//! Sends requests drawn at random from a deck, and checks each answer against that request's own.
//!
//! `pace ADDRESS DECK SECONDS CONNECTIONS RATE`. A rate of 0 is as fast as the server answers. At any other, each request
//! has its time in a fixed schedule, and its latency counts from then even if it could not be sent: a server that
//! stalls is charged for all the requests that it held back.
//!
//! A deck is a series of cards. A card is a line `STATUS BODY_CRC32 REQUEST_LENGTH`, and then the request. Each `~` in
//! the request's first line is sent as a random letter.

use std::error::Error;
use std::io::{BufRead, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};

type Outcome<T> = Result<T, Box<dyn Error>>;

const PATIENCE: Duration = Duration::from_secs(15);
/// Requests fall due together this often. A timer for each would cost more than the request.
const TICK: Duration = Duration::from_micros(500);

struct Card<'a> {
    status: u16,
    checksum: u32,
    request: &'a [u8],
}

fn cards(mut deck: &[u8]) -> Outcome<Vec<Card<'_>>> {
    let (mut cards, mut line) = (Vec::new(), String::new());
    while deck.read_line(&mut line)? > 0 {
        let [status, checksum, len] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!("not a card: {line}").into());
        };
        let request = deck
            .split_off(..len.parse()?)
            .ok_or("the deck is cut short")?;
        cards.push(Card {
            status: status.parse()?,
            checksum: checksum.parse()?,
            request,
        });
        line.clear();
    }
    Ok(cards)
}

struct Line<'a> {
    stream: TcpStream,
    buffer: Vec<u8>,
    filled: usize,
    /// The card that is being answered, and when it was due.
    awaited: Option<(&'a Card<'a>, Instant)>,
}

impl<'a> Line<'a> {
    fn send(
        &mut self,
        card: &'a Card<'a>,
        due: Instant,
        random: &mut fastrand::Rng,
    ) -> Outcome<()> {
        let mut request = card.request.to_vec();
        let blanks = request
            .iter_mut()
            .take_while(|byte| **byte != b'\r')
            .filter(|byte| **byte == b'~');
        blanks.for_each(|byte| *byte = random.lowercase() as u8);
        self.awaited = Some((card, due));
        Ok(self.stream.write_all(&request)?)
    }

    /// Reads once, and gives the latency if that ended the answer.
    fn receive(&mut self) -> Outcome<Option<Duration>> {
        self.buffer
            .resize(self.buffer.len().max(self.filled + (64 << 10)), 0);
        match self.stream.read(&mut self.buffer[self.filled..])? {
            0 => return Err("the server closed a connection".into()),
            len => self.filled += len,
        }
        let (card, due) = self.awaited.ok_or("an answer came unasked")?;
        let mut headers = [httparse::EMPTY_HEADER; 24];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(&self.buffer[..self.filled])? else {
            return Ok(None);
        };
        let stated = head
            .headers
            .iter()
            .find(|header| header.name.eq_ignore_ascii_case("content-length"));
        let len: usize = stated
            .map_or(Ok("0"), |header| str::from_utf8(header.value))?
            .parse()?;
        let body = &self.buffer[start..self.filled];
        if body.len() < len {
            return Ok(None);
        }
        if head.code != Some(card.status) || crc32fast::hash(body) != card.checksum {
            let answer = String::from_utf8_lossy(&self.buffer[..self.filled.min(start + 400)]);
            return Err(format!("a wrong answer: {answer}").into());
        }
        (self.filled, self.awaited) = (0, None);
        Ok(Some(due.elapsed()))
    }
}

fn main() -> Outcome<()> {
    let [_, address, deck, seconds, connections, rate] = &std::env::args().collect::<Vec<_>>()[..]
    else {
        return Err("usage: pace ADDRESS DECK SECONDS CONNECTIONS RATE".into());
    };
    let (deck, span, rate) = (
        std::fs::read(deck)?,
        Duration::from_secs_f64(seconds.parse()?),
        rate.parse::<f64>()?,
    );
    let (cards, mut lines) = (cards(&deck)?, Vec::new());
    for _ in 0..connections.parse()? {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        lines.push(Line {
            stream,
            buffer: Vec::new(),
            filled: 0,
            awaited: None,
        });
    }
    // For the server to accept them.
    std::thread::sleep(Duration::from_millis(100));
    // By default, the kernel ends a wait up to 50 µs late.
    nix::sys::prctl::set_timerslack(1)?;

    let (mut random, mut latencies, mut sent, start) =
        (fastrand::Rng::with_seed(1), Vec::new(), 0, Instant::now());
    let next_due = |sent: u32| {
        let on_schedule = || TICK * (f64::from(sent) / rate / TICK.as_secs_f64()) as u32;
        let offset = if rate > 0.0 {
            on_schedule()
        } else {
            start.elapsed()
        };
        (offset < span).then(|| start + offset)
    };
    loop {
        for line in lines.iter_mut().filter(|line| line.awaited.is_none()) {
            let Some(due) = next_due(sent).filter(|due| *due <= Instant::now()) else {
                break;
            };
            line.send(&cards[random.usize(..cards.len())], due, &mut random)?;
            sent += 1;
        }
        let has_free = lines.iter().any(|line| line.awaited.is_none());
        let mut busy: Vec<_> = lines
            .iter_mut()
            .filter(|line| line.awaited.is_some())
            .collect();
        let wait = match next_due(sent) {
            None if busy.is_empty() => break,
            Some(due) if has_free => due.saturating_duration_since(Instant::now()),
            _ => PATIENCE,
        };
        let mut polled: Vec<_> = busy
            .iter()
            .map(|line| PollFd::new(line.stream.as_fd(), PollFlags::POLLIN))
            .collect();
        if ppoll(&mut polled, Some(wait.into()), None)? == 0 && wait == PATIENCE {
            return Err("requests went unanswered".into());
        }
        let ready: Vec<_> = polled
            .iter()
            .map(|line| line.any() != Some(false))
            .collect();
        for (line, _) in busy.iter_mut().zip(ready).filter(|(_, is_ready)| *is_ready) {
            latencies.extend(line.receive()?);
        }
    }

    let seconds = start.elapsed().as_secs_f64();
    latencies.sort_unstable();
    let last = latencies.len().checked_sub(1).ok_or("no request was due")?;
    let [p50, p99, max] =
        [50, 99, 100].map(|percent| latencies[last * percent / 100].as_secs_f64() * 1e3);
    println!(
        r#"{{"answers":{sent},"seconds":{seconds},"p50_ms":{p50},"p99_ms":{p99},"max_ms":{max}}}"#
    );
    Ok(())
}
