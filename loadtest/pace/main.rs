//! A load generator that sends requests chosen at random from a file, and checks each response's status and body.
//!
//! `pace ADDRESS REQUESTS SECONDS CONNECTIONS RATE`. A rate of 0 sends as fast as the server responds. At any other rate,
//! each request has a time in a fixed schedule, and its latency counts from that time even if it was sent later. This
//! avoids coordinated omission: a server's stall counts against every request that it delayed.
//!
//! `REQUESTS` is the file of requests. Each entry is a line `STATUS BODY_CRC32 REQUEST_LENGTH`, followed by the request.
//! Each `~` in the request line is sent as a random letter.

use std::error::Error;
use std::io::{BufRead, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
/// Scheduled times are rounded down to a multiple of this, because a timer for each request would cost more than the
/// request.
const TICK: Duration = Duration::from_micros(500);
const READ_LEN: usize = 64 << 10;

/// A request, and the response that is expected for it.
struct Exchange<'a> {
    request: &'a [u8],
    status: u16,
    body_crc32: u32,
}

fn parse_exchanges(mut input: &[u8]) -> Result<Vec<Exchange<'_>>> {
    let mut exchanges = Vec::new();
    let mut line = String::new();
    while input.read_line(&mut line)? > 0 {
        let [status, body_crc32, len] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!("not a request entry: {line}").into());
        };
        let request = input
            .split_off(..len.parse()?)
            .ok_or("the request file is cut short")?;
        exchanges.push(Exchange {
            request,
            status: status.parse()?,
            body_crc32: body_crc32.parse()?,
        });
        line.clear();
    }
    Ok(exchanges)
}

struct Connection<'a> {
    stream: TcpStream,
    buffer: Vec<u8>,
    filled: usize,
    /// The exchange whose response is awaited, and the time at which its request was due.
    in_flight: Option<(&'a Exchange<'a>, Instant)>,
}

impl<'a> Connection<'a> {
    fn open(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            buffer: Vec::new(),
            filled: 0,
            in_flight: None,
        })
    }

    fn is_idle(&self) -> bool {
        self.in_flight.is_none()
    }

    fn send(
        &mut self,
        exchange: &'a Exchange<'a>,
        due: Instant,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        let mut request = exchange.request.to_vec();
        for byte in request.iter_mut().take_while(|byte| **byte != b'\r') {
            if *byte == b'~' {
                *byte = random.lowercase() as u8;
            }
        }
        self.in_flight = Some((exchange, due));
        self.stream.write_all(&request)?;
        Ok(())
    }

    /// Reads once, and returns the latency if that completed the response.
    fn receive(&mut self) -> Result<Option<Duration>> {
        if self.buffer.len() < self.filled + READ_LEN {
            self.buffer.resize(self.filled + READ_LEN, 0);
        }
        match self.stream.read(&mut self.buffer[self.filled..])? {
            0 => return Err("the server closed a connection".into()),
            len => self.filled += len,
        }
        let (exchange, due) = self.in_flight.ok_or("a response came unasked")?;
        let mut headers = [httparse::EMPTY_HEADER; 24];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(body_start) = head.parse(&self.buffer[..self.filled])?
        else {
            return Ok(None);
        };
        let body = &self.buffer[body_start..self.filled];
        if body.len() < content_length(head.headers)? {
            return Ok(None);
        }
        if head.code != Some(exchange.status) || crc32fast::hash(body) != exchange.body_crc32 {
            let response =
                String::from_utf8_lossy(&self.buffer[..self.filled.min(body_start + 400)]);
            return Err(format!("a wrong response: {response}").into());
        }
        self.filled = 0;
        self.in_flight = None;
        Ok(Some(due.elapsed()))
    }
}

fn content_length(headers: &[httparse::Header<'_>]) -> Result<usize> {
    for header in headers {
        if header.name.eq_ignore_ascii_case("content-length") {
            return Ok(str::from_utf8(header.value)?.parse()?);
        }
    }
    Ok(0)
}

struct Schedule {
    start: Instant,
    duration: Duration,
    /// Requests per second, or 0 for no limit.
    rate: f64,
}

impl Schedule {
    /// Returns when the next request is due after `sent` requests, or `None` if that is past the end of the run.
    fn next_due(&self, sent: u32) -> Option<Instant> {
        let offset = if self.rate > 0.0 {
            let ticks = f64::from(sent) / self.rate / TICK.as_secs_f64();
            TICK * ticks as u32
        } else {
            self.start.elapsed()
        };
        (offset < self.duration).then(|| self.start + offset)
    }
}

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let [_, address, requests_path, seconds, connection_count, rate] = &args[..] else {
        return Err("usage: pace ADDRESS REQUESTS SECONDS CONNECTIONS RATE".into());
    };
    let requests_file = std::fs::read(requests_path)?;
    let duration = Duration::from_secs_f64(seconds.parse()?);
    let rate = rate.parse()?;
    let exchanges = parse_exchanges(&requests_file)?;
    let mut connections = Vec::new();
    for _ in 0..connection_count.parse()? {
        connections.push(Connection::open(address)?);
    }
    // Let the server accept the connections before the measurement starts.
    std::thread::sleep(Duration::from_millis(100));
    // By default, the kernel ends a wait up to 50 µs late.
    nix::sys::prctl::set_timerslack(1)?;

    let mut random = fastrand::Rng::with_seed(1);
    let mut latencies = Vec::new();
    let mut sent = 0;
    let schedule = Schedule {
        start: Instant::now(),
        duration,
        rate,
    };
    loop {
        for connection in connections
            .iter_mut()
            .filter(|connection| connection.is_idle())
        {
            let Some(due) = schedule.next_due(sent).filter(|due| *due <= Instant::now()) else {
                break;
            };
            let exchange = &exchanges[random.usize(..exchanges.len())];
            connection.send(exchange, due, &mut random)?;
            sent += 1;
        }
        let has_idle = connections.iter().any(Connection::is_idle);
        let mut busy: Vec<_> = connections
            .iter_mut()
            .filter(|connection| !connection.is_idle())
            .collect();
        let timeout = match schedule.next_due(sent) {
            None if busy.is_empty() => break,
            Some(due) if has_idle => due.saturating_duration_since(Instant::now()),
            _ => RESPONSE_TIMEOUT,
        };
        let mut poll_fds: Vec<_> = busy
            .iter()
            .map(|connection| PollFd::new(connection.stream.as_fd(), PollFlags::POLLIN))
            .collect();
        let ready_count = ppoll(&mut poll_fds, Some(timeout.into()), None)?;
        if ready_count == 0 && timeout == RESPONSE_TIMEOUT {
            return Err("requests got no response".into());
        }
        let ready: Vec<_> = poll_fds.iter().map(|fd| fd.any() != Some(false)).collect();
        for (connection, is_ready) in busy.iter_mut().zip(ready) {
            if is_ready && let Some(latency) = connection.receive()? {
                latencies.push(latency);
            }
        }
    }

    let seconds = schedule.start.elapsed().as_secs_f64();
    latencies.sort_unstable();
    let last = latencies.len().checked_sub(1).ok_or("no request was due")?;
    let [p50, p99, max] =
        [50, 99, 100].map(|percent| latencies[last * percent / 100].as_secs_f64() * 1e3);
    println!(
        r#"{{"responses":{sent},"seconds":{seconds},"p50_ms":{p50},"p99_ms":{p99},"max_ms":{max}}}"#
    );
    Ok(())
}
