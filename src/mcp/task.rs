//! MCP Tasks: the modern extension, and those of revision 2025-11-25. The two differ on the wire.

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};
use uuid::Uuid;

use super::ProtocolGeneration;
use crate::json::Json;

pub const TASKS_EXTENSION: &str = "io.modelcontextprotocol/tasks";
const POLL_INTERVAL_MS: u32 = 1_000;

/// What a call says about becoming a task.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TaskUse {
    /// A modern client leaves the choice to the server.
    Allowed,
    /// A legacy client can read no other response.
    Demanded,
}

#[derive(Debug, Clone, Copy)]
pub struct TaskRequest<'a> {
    pub task_id: &'a str,
    pub method: TaskMethod<'a>,
    pub generation: ProtocolGeneration,
}

#[derive(Debug, Clone, Copy)]
pub enum TaskMethod<'a> {
    Get,
    Cancel,
    /// Only modern. It has the answers to the task's questions.
    Update(Json<'a>),
    /// Only legacy. It waits for the task's end.
    Result,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TaskStatus {
    Working,
    AwaitingApproval,
    InputRequired,
    Completed,
    Failed,
    Cancelled,
}

pub struct Task {
    pub id: Uuid,
    pub status: TaskStatus,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
    pub expires_at: DateTime<Utc>,
}

impl Task {
    pub fn to_json(&self, generation: ProtocolGeneration) -> Value {
        let status = match self.status {
            TaskStatus::Working | TaskStatus::AwaitingApproval => "working",
            TaskStatus::InputRequired => "input_required",
            TaskStatus::Completed => "completed",
            TaskStatus::Failed => "failed",
            TaskStatus::Cancelled => "cancelled",
        };
        let (ttl, poll_interval) = match generation {
            ProtocolGeneration::Modern => ("ttlMs", "pollIntervalMs"),
            ProtocolGeneration::Legacy => ("ttl", "pollInterval"),
        };
        let text = |time: DateTime<Utc>| time.to_rfc3339_opts(SecondsFormat::Millis, true);
        let mut task = json!({
            "taskId": self.id,
            "status": status,
            "createdAt": text(self.created_at),
            "lastUpdatedAt": text(self.updated_at),
            ttl: (self.expires_at - self.created_at).num_milliseconds(),
            poll_interval: POLL_INTERVAL_MS,
        });
        if self.status == TaskStatus::AwaitingApproval {
            task["statusMessage"] = json!("A person must approve this call, and has been asked.");
        }
        if generation == ProtocolGeneration::Modern {
            task["resultType"] = json!("complete");
        }
        task
    }

    /// The result of the call that has become this task.
    pub fn to_created(&self, generation: ProtocolGeneration) -> Value {
        let mut task = self.to_json(generation);
        match generation {
            ProtocolGeneration::Legacy => json!({ "task": task }),
            ProtocolGeneration::Modern => {
                task["resultType"] = json!("task");
                task
            }
        }
    }
}
