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

pub fn identify(context: CallContext<'_>, agent: &Agent, call: Call<'_>) -> Identity {
    let caller = context.request.principal.caller_in(context.session);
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
        context.request.principal.person(),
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
