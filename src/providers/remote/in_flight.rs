//! The requests that wait on one session's shared stream, and whose call a message on that stream is about.
//!
//! A response and a progress notification name their request. A question and a log message do not.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::config::{AgentId, UserId};
use crate::http::boxed;
use crate::tool::{Invocation, Peer};
use crate::upstream::UpstreamError;

/// For how long past its timeout a call that got no response may still be running at the server.
const ABANDONED_TIME: Duration = Duration::from_secs(300);
/// A server may ask only while it works on a request. One that breaks that rule does so just after it has responded.
const QUIET_TIME: Duration = Duration::from_secs(10);
const MAX_ABANDONED: usize = 1_000;
const MAX_OPEN_QUESTIONS: usize = 8;

type Caller = (AgentId, Option<UserId>);

pub(super) struct InFlight {
    state: Mutex<State>,
    pub closed: CancellationToken,
}

struct State {
    requests: HashMap<u64, Request>,
    /// With the time until which each may be running.
    abandoned: VecDeque<(u64, Caller, Instant)>,
    first_caller: Option<Caller>,
    has_had_others: bool,
    last_caller: Option<Caller>,
    last_call_at: Instant,
    /// When the latest call of anyone but `last_caller` ended.
    others_call_at: Option<Instant>,
    close_reason: Option<String>,
}

struct Request {
    response: oneshot::Sender<Vec<u8>>,
    /// `None` for a request of toolgate's own.
    caller: Option<Caller>,
    peer: Option<Arc<Peer>>,
    progress_token: Option<Value>,
    timeout: Duration,
    questions: Questions,
}

/// The tasks that wait for a client's answers. They end with their call.
#[derive(Default)]
pub(super) struct Questions(Vec<AbortOnDropHandle<()>>);

impl Questions {
    fn is_open(&self) -> bool {
        self.0.iter().any(|task| !task.is_finished())
    }

    pub fn has_room(&mut self) -> bool {
        self.0.retain(|task| !task.is_finished());
        self.0.len() < MAX_OPEN_QUESTIONS
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.0
            .push(AbortOnDropHandle::new(tokio::spawn(boxed(task))));
    }
}

/// A request stays in flight until its response has come, or this is dropped.
pub(super) struct Pending<'a> {
    in_flight: &'a InFlight,
    id: u64,
    response: oneshot::Receiver<Vec<u8>>,
}

impl Pending<'_> {
    pub async fn response(&mut self) -> Result<Vec<u8>, UpstreamError> {
        let response = (&mut self.response).await;
        response.map_err(|_| UpstreamError::Broken(self.in_flight.close_reason()))
    }

    /// For a request that has ended in another way than by a response on the shared stream.
    pub fn finish(self) {
        self.in_flight.take(self.id);
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let Some(Request {
            caller: Some(caller),
            timeout,
            ..
        }) = self.in_flight.take(self.id)
        else {
            return;
        };
        let abandoned = &mut self.in_flight.state.lock().abandoned;
        if abandoned.len() == MAX_ABANDONED {
            abandoned.pop_front();
        }
        abandoned.push_back((self.id, caller, Instant::now() + timeout + ABANDONED_TIME));
    }
}

impl InFlight {
    pub fn new() -> Arc<Self> {
        let state = State {
            requests: HashMap::default(),
            abandoned: VecDeque::new(),
            first_caller: None,
            has_had_others: false,
            last_caller: None,
            last_call_at: Instant::now(),
            others_call_at: None,
            close_reason: None,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            closed: CancellationToken::new(),
        })
    }

    pub fn add(
        &self,
        id: u64,
        invocation: Option<&Invocation<'_>>,
    ) -> Result<Pending<'_>, UpstreamError> {
        let (sender, response) = oneshot::channel();
        let caller = invocation.map(|invocation| (invocation.agent.id, invocation.user()));
        let progress_token = invocation.and_then(|invocation| invocation.call.progress_token());
        let request = Request {
            response: sender,
            caller,
            peer: invocation.and_then(|invocation| invocation.peer.cloned()),
            progress_token: progress_token.map(|token| token.to_value()),
            timeout: invocation.and_then(long_timeout).unwrap_or_default(),
            questions: Questions::default(),
        };
        let mut state = self.state.lock();
        if let Some(reason) = &state.close_reason {
            return Err(UpstreamError::NotSent(reason.clone()));
        }
        if caller.is_some() {
            state.first_caller = state.first_caller.or(caller);
            state.has_had_others |= state.first_caller != caller;
        }
        state.requests.insert(id, request);
        Ok(Pending {
            in_flight: self,
            id,
            response,
        })
    }

    fn take(&self, id: u64) -> Option<Request> {
        let mut state = self.state.lock();
        let request = state.requests.remove(&id)?;
        if request.caller.is_some() {
            if state
                .last_caller
                .is_some_and(|last| Some(last) != request.caller)
            {
                state.others_call_at = Some(state.last_call_at);
            }
            state.last_caller = request.caller;
            state.last_call_at = Instant::now();
        }
        Some(request)
    }

    pub fn respond(&self, id: u64, response: &[u8]) {
        match self.take(id) {
            Some(request) => drop(request.response.send(response.to_vec())),
            None => self
                .state
                .lock()
                .abandoned
                .retain(|(other, ..)| *other != id),
        }
    }

    /// The client of a request, and its own token for progress.
    pub fn progress_recipient(&self, id: u64) -> Option<(Arc<Peer>, Value)> {
        let state = self.state.lock();
        let request = state.requests.get(&id)?;
        request.peer.clone().zip(request.progress_token.clone())
    }

    /// A server may log about a call long after its end, so that is certain only if nobody else has ever called.
    pub fn log_recipient(&self) -> Option<Arc<Peer>> {
        let mut state = self.state.lock();
        if state.has_had_others {
            return None;
        }
        state.only_call()?.peer.clone()
    }

    /// Runs `ask` with the client of the call that a question is about. Returns `None` if that call is not certain.
    pub fn with_asked_call<T>(
        &self,
        ask: impl FnOnce(Option<&Arc<Peer>>, &mut Questions) -> T,
    ) -> Option<T> {
        let mut state = self.state.lock();
        let may_be_anothers = state.may_be_for_other_than(state.sole_caller()?);
        let call = state.asking_call().filter(|_| !may_be_anothers)?;
        Some(ask(call.peer.as_ref(), &mut call.questions))
    }

    pub fn longest_timeout(&self) -> Duration {
        self.state
            .lock()
            .requests
            .values()
            .map(|request| request.timeout)
            .max()
            .unwrap_or_default()
    }

    /// `None` while a request is in flight, and once it is closed.
    pub fn idle_time(&self) -> Option<Duration> {
        self.state.lock().idle_time()
    }

    /// Fails every request, and takes no more. The first reason stays.
    pub fn close(&self, reason: &str) {
        let mut state = self.state.lock();
        state.close_reason.get_or_insert_with(|| reason.to_owned());
        self.closed.cancel();
        state.requests.clear();
    }

    pub fn close_if_idle_for(&self, time: Duration) {
        let mut state = self.state.lock();
        if state.idle_time().is_some_and(|idle| idle >= time) {
            state.close_reason = Some("its process was stopped".into());
            self.closed.cancel();
        }
    }

    fn close_reason(&self) -> String {
        self.state.lock().close_reason.clone().unwrap_or_default()
    }
}

/// `None` if its agent has no long calls.
fn long_timeout(invocation: &Invocation<'_>) -> Option<Duration> {
    let table = &invocation.agent.table;
    table.call_wait?;
    table.tool_for(invocation.call)?.handler.timeout()
}

impl State {
    fn only_call(&mut self) -> Option<&mut Request> {
        let mut calls = self
            .requests
            .values_mut()
            .filter(|request| request.caller.is_some());
        calls.next().filter(|_| calls.next().is_none())
    }

    /// Whether a question could be about a call that is no longer in flight, and that `caller` did not make.
    fn may_be_for_other_than(&self, caller: Caller) -> bool {
        let others_call_at = match self.last_caller {
            Some(last) if last != caller => Some(self.last_call_at),
            _ => self.others_call_at,
        };
        let may_run = |(_, other, until): &(u64, Caller, Instant)| {
            *other != caller && Instant::now() < *until
        };
        others_call_at.is_some_and(|at| at.elapsed() < QUIET_TIME)
            || self.abandoned.iter().any(may_run)
    }

    fn sole_caller(&self) -> Option<Caller> {
        let mut callers = self.requests.values().filter_map(|request| request.caller);
        callers
            .next()
            .filter(|first| callers.all(|other| other == *first))
    }

    /// Of one caller's several calls, those that wait for an answer ask nothing more. Their client may have left them.
    fn asking_call(&mut self) -> Option<&mut Request> {
        if self.only_call().is_some() {
            return self.only_call();
        }
        let mut working = self
            .requests
            .values_mut()
            .filter(|request| request.caller.is_some() && !request.questions.is_open());
        working.next().filter(|_| working.next().is_none())
    }

    fn idle_time(&self) -> Option<Duration> {
        (self.requests.is_empty() && self.close_reason.is_none())
            .then(|| self.last_call_at.elapsed())
    }
}
