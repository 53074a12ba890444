//! What makes one call the repeat of another: the same caller, tool and arguments, or the same idempotency key.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use uuid::Uuid;

use super::context::CallContext;
use crate::config::Digest;
use crate::json::Json;
use crate::mcp::Call;
use crate::stored_calls::Identity;
use crate::tool::Agent;

/// Its key, its user and its session. A user's tokens count as one caller, so that a renewed one can collect.
fn caller(context: CallContext<'_>) -> Digest {
    let principal = &context.request.principal;
    let key = principal.key.map(|key| key.0).unwrap_or_default();
    Digest::of_parts([
        principal.agent.0.as_bytes(),
        &key[..],
        person(context).as_bytes(),
        context.session,
    ])
}

/// A token that has no user stands for one.
fn person(context: CallContext<'_>) -> Uuid {
    let access = context.request.principal.access.as_ref();
    access.map_or(Uuid::nil(), |access| {
        access.user_id().map_or(access.grant, |user| user.0)
    })
}

pub fn identify(context: CallContext<'_>, agent: &Agent, call: Call<'_>) -> Identity {
    let caller = caller(context);
    let mut arguments = call.arguments.to_value();
    arguments.sort_all_objects();
    let of_key = |key| Uuid::new_v5(&Uuid::nil(), &Digest::of_parts([&caller.0[..], key]).0);
    Identity {
        id: context.idempotency_key.map_or_else(Uuid::new_v4, of_key),
        workspace: agent.workspace,
        agent: agent.id,
        caller,
        digest: Digest::of_parts([
            &caller.0[..],
            call.name.as_bytes(),
            arguments.to_string().as_bytes(),
        ]),
        fingerprint: fingerprint(context, call),
        is_keyed: context.idempotency_key.is_some(),
    }
}

/// Every call of an agent that has lost any is checked with this, so it allocates nothing.
pub fn fingerprint(context: CallContext<'_>, call: Call<'_>) -> i64 {
    let key = context.request.principal.key.map(|key| key.0);
    let parts = (
        key,
        person(context),
        context.session,
        call.name,
        hash(call.arguments),
    );
    FixedState::default().hash_one(parts).cast_signed()
}

/// The order of an object's members does not count.
fn hash(value: Json<'_>) -> u64 {
    let state = FixedState::default();
    if value.is_object() {
        let members = value
            .members()
            .map(|(key, member)| state.hash_one((key, hash(member))));
        return members.fold(0, u64::wrapping_add);
    }
    if value.is_array() {
        return value
            .items()
            .fold(1, |earlier, item| state.hash_one((earlier, hash(item))));
    }
    match value.scalar_text() {
        Some(text) => state.hash_one((text, value.as_str().is_some())),
        None => state.hash_one(value.to_value()),
    }
}
