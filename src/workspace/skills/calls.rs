//! The calls that a skill has begun and that have not ended. They run side by side.
//!
//! A skill can be suspended at only one call, so those that may be held run one at a time.

use std::collections::VecDeque;

use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::journal::{Diverged, Journal};
use super::{SkillHost, reply};
use crate::mcp::{Failure, Output};

pub struct Call {
    pub number: usize,
    pub name: String,
    /// JSON.
    pub arguments: String,
    pub wants_blocks: bool,
}

pub struct Ended {
    pub number: usize,
    pub wants_blocks: bool,
    pub outcome: Result<Output, Failure>,
}

pub struct Calls<'a> {
    host: &'a dyn SkillHost,
    waiting: Vec<Call>,
    running: FuturesUnordered<BoxFuture<'a, Ended>>,
    /// While the skill was computing.
    ended: VecDeque<Ended>,
    /// The one of `running` that may be held.
    holdable: Option<usize>,
}

impl<'a> Calls<'a> {
    pub fn new(host: &'a dyn SkillHost) -> Self {
        Self {
            host,
            waiting: Vec::new(),
            running: FuturesUnordered::new(),
            ended: VecDeque::new(),
            holdable: None,
        }
    }

    pub fn count(&self) -> usize {
        self.waiting.len() + self.running.len() + self.ended.len()
    }

    pub fn add(&mut self, call: Call) {
        self.waiting.push(call);
    }

    /// For a resumed skill. The host takes its first call for the one that was approved. It fails if the skill has not come
    /// back to the call at which it was suspended.
    pub fn start_approved(&mut self, journal: &mut Journal) -> Result<(), Diverged> {
        let Some(held) = journal.held.take() else {
            return Ok(());
        };
        let index = self.waiting.iter().position(|call| call.number == held);
        let call = self.waiting.remove(index.ok_or(Diverged)?);
        self.holdable = Some(held);
        self.run(call, journal);
        Ok(())
    }

    /// Starts those that can run now.
    pub fn start(&mut self, journal: &mut Journal) -> Result<(), Diverged> {
        self.start_approved(journal)?;
        for call in std::mem::take(&mut self.waiting) {
            if self.host.may_be_held(&call.name)
                && *self.holdable.get_or_insert(call.number) != call.number
            {
                self.waiting.push(call);
            } else {
                self.run(call, journal);
            }
        }
        Ok(())
    }

    fn run(&mut self, call: Call, journal: &mut Journal) {
        let Call {
            number,
            name,
            arguments,
            wants_blocks,
        } = call;
        journal.start_call(number);
        let outcome = match reply::parse_exactly(&arguments) {
            Ok(arguments) => self.host.call(name, arguments),
            Err(error) => std::future::ready(Err(Failure::invalid_arguments(format!(
                "the arguments are {error}"
            ))))
            .boxed(),
        };
        self.running.push(
            outcome
                .map(move |outcome| Ended {
                    number,
                    wants_blocks,
                    outcome,
                })
                .boxed(),
        );
    }

    /// Keeps the running calls going until `other` ends, so that the skill's own code cannot stall them.
    pub async fn run_during<T>(&mut self, other: impl Future<Output = T>) -> T {
        let mut other = std::pin::pin!(other);
        loop {
            tokio::select! {
                biased;
                Some(ended) = self.running.next() => self.ended.push_back(ended),
                output = &mut other => return output,
            }
        }
    }

    /// `None` if none is running.
    pub async fn next_to_end(&mut self) -> Option<Ended> {
        let ended = match self.ended.pop_front() {
            Some(ended) => ended,
            None => self.running.next().await?,
        };
        self.holdable.take_if(|number| *number == ended.number);
        Some(ended)
    }
}
