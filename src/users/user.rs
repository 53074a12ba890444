//! A user as a replica has them in memory, and whether they are a member.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use sqlx::postgres::PgRow;
use uuid::Uuid;

use crate::config::{Members, Role, UserId, WorkspaceId};

/// Who has signed in at a provider.
#[derive(Clone, Serialize, Deserialize)]
pub struct Person {
    /// The id of the login that names the provider.
    pub login: Uuid,
    pub subject: String,
    pub profile: Profile,
    pub signed_in_at: DateTime<Utc>,
}

impl Person {
    pub fn id_in(&self, workspace: WorkspaceId) -> UserId {
        UserId::of_member(workspace, &self.profile.issuer, &self.subject)
    }

    pub fn name(&self) -> &str {
        self.profile.address.as_deref().unwrap_or(&self.subject)
    }
}

/// What a provider said of a member when they last signed in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub issuer: String,
    /// Only one that the provider vouches for.
    pub address: Option<String>,
    pub groups: Vec<String>,
}

impl Profile {
    /// From the columns of the table `users`. `None` for an application's user.
    pub(super) fn of_row(row: &PgRow) -> sqlx::Result<Option<Self>> {
        let Some(issuer) = row.try_get("issuer")? else {
            return Ok(None);
        };
        Ok(Some(Self {
            issuer,
            address: row.try_get("address")?,
            groups: row.try_get("groups")?,
        }))
    }
}

/// One version of a workspace's `members`.
pub struct Membership {
    /// Tells it from every other version.
    serial: u64,
    pub members: Members,
}

impl Membership {
    pub fn new(members: Members) -> Self {
        let (_, serial) = Uuid::new_v4().as_u64_pair();
        Self { serial, members }
    }

    pub fn role_of(&self, profile: &Profile) -> Option<Role> {
        self.members
            .role_of(profile.address.as_deref(), &profile.groups)
    }
}

struct CheckedProfile {
    profile: Profile,
    /// The serial of the last [`Membership`] that it was found in.
    found_in: AtomicU64,
}

/// A replica has one of these for a user, however many tokens they have. Changes are made to it in place, so a call that
/// is waiting sees them too.
pub struct User {
    pub id: UserId,
    /// As it was when they were loaded.
    pub name: Box<str>,
    profile: ArcSwapOption<CheckedProfile>,
    /// They have been removed, or this replica may have missed a change. Whatever holds this must be loaded again.
    is_forgotten: AtomicBool,
    revoked_grants: Mutex<Vec<Uuid>>,
    /// By source, how often their account there has changed since they were loaded.
    account_versions: Mutex<BTreeMap<Uuid, u32>>,
}

impl User {
    pub(super) fn new(id: UserId, name: &str) -> Self {
        Self {
            id,
            name: name.into(),
            profile: ArcSwapOption::empty(),
            is_forgotten: false.into(),
            revoked_grants: Mutex::default(),
            account_versions: Mutex::default(),
        }
    }

    /// `issuer` is that of the workspace's login.
    pub fn is_member(&self, issuer: &str, membership: &Membership) -> bool {
        let current = self.profile.load();
        let Some(checked) = current
            .as_ref()
            .filter(|checked| checked.profile.issuer == issuer)
        else {
            return false;
        };
        if checked.found_in.load(Relaxed) == membership.serial {
            return true;
        }
        let is_member = membership.role_of(&checked.profile).is_some();
        if is_member {
            checked.found_in.store(membership.serial, Relaxed);
        }
        is_member
    }

    /// `None` for an application's user.
    pub fn groups(&self) -> Option<Vec<String>> {
        Some(self.profile.load().as_ref()?.profile.groups.clone())
    }

    pub fn account_version(&self, source: Uuid) -> u32 {
        self.account_versions
            .lock()
            .get(&source)
            .copied()
            .unwrap_or(0)
    }

    pub fn is_forgotten(&self) -> bool {
        self.is_forgotten.load(Relaxed)
    }

    pub(super) fn holds(&self, grant: Uuid) -> bool {
        !self.is_forgotten() && !self.revoked_grants.lock().contains(&grant)
    }

    pub(super) fn set_profile(&self, profile: Option<Profile>) {
        let checked = profile.map(|profile| CheckedProfile {
            profile,
            found_in: 0.into(),
        });
        self.profile.store(checked.map(Arc::new));
    }

    pub(super) fn mark_account_changed(&self, source: Uuid) {
        *self.account_versions.lock().entry(source).or_default() += 1;
    }

    /// Returns how many of their grants have been revoked since they were loaded.
    pub(super) fn revoke(&self, grant: Uuid) -> usize {
        let mut revoked = self.revoked_grants.lock();
        revoked.push(grant);
        revoked.len()
    }

    pub(super) fn forget(&self) {
        self.is_forgotten.store(true, Relaxed);
    }
}
