//! The admin API's routes, as a plain list. Each has its pattern, the types of its body and its response, a summary and
//! a handler.

use super::accounts::{AccountSecret, AccountView};
use super::apply::{Options, Report};
use super::cases::{Answer, Decision};
use super::content::{CsvFile, Documented, FileContent, MergePatch, ResourceConfig};
use super::credits::{LedgerPage, TopUp};
use super::decide::{RuleDecision, SampleCall};
use super::deletion::Deletion;
use super::doctor::{Check, Diagnosis};
use super::files::{DeletedFile, FilePage};
use super::import::{ImportRequest, Imported};
use super::inbox::InboxPage;
use super::keys::{CreatedKey, KeyRequest};
use super::leads::DeletedLead;
use super::oauth::{ConnectLink, Disconnected};
use super::override_preview::{OverrideDraft, OverridePreview};
use super::rekey::Rekeyed;
use super::resources::Saved;
use super::route::{
    Body, Reply, Request, RequestSpec, Route, RouteSpec, dispatch, routes, sections,
};
use super::servers::{AcceptChanges, AcceptedChanges, ChangePage};
use super::site_usage::SiteUsageView;
use super::tools::{AgentTool, ListEstimate, SitePreview, ToolResult, ToolView, TrialCall};
use super::unused_tools::UnusedTools;
use super::usage::HourlyPage;
use super::users::UserView;
use super::view::{ExportedConfig, ResourceView};
use super::{Admin, Caller};
use crate::approvals::{CaseView, Status};
use crate::config::{Agent, Config, Login};
use crate::http::{ApiError, List, Page};
use crate::replicas::runs::ReplicaView;
use crate::store::audit::AuditEntry;
use crate::store::deleted::Restorable;
use crate::store::keys::KeyInfo;
use crate::store::outbox::Delivery;
use crate::store::resources::{Collection, Kind, Resource};
use crate::usage::credits::{Balance, Correction};
use crate::usage::model_usage::StoredModelUsage;
use crate::usage::report::{LoggedCall, Totals};
use crate::usage::sessions::Session;
use crate::users::grants::GrantView;
use crate::workspace::files::LinkedFile;
use crate::workspace::leads::{Lead, MergeCounts};

// Statics, because the handlers of a `const` are compiled again for each place that names it.
static TOP: &[Route<()>] = routes! { |admin, none, params, request, body|
    "POST apply?dry_run&prune&purge&refresh&force&reset" (Config) -> Report:
        "Apply a whole config in one transaction" =>
        admin.apply_document(request.caller, request.body, Options::from_query(request.query)?).await,
    "GET export" -> ExportedConfig:
        "Export the config, without secrets" =>
        admin.export(request.caller).await,
    "GET audit?search&limit&cursor&total" -> Page<AuditEntry>:
        "List the audit log" =>
        admin.audit(request.caller, None, request.query).await,
    "POST rekey" -> Rekeyed:
        "Encrypt all credentials with the first secret key" =>
        admin.rekey(request.caller).await,
    "POST doctor" -> Diagnosis:
        "Check the database, the file store, the sandbox, the login and the data APIs" =>
        admin.diagnose(request.caller).await,
    "GET replicas" -> List<ReplicaView>:
        "List the replicas, and what each has leased" =>
        admin.replicas(request.caller).await,
    "DELETE replicas/{name}" -> ReplicaView:
        "Release what a replica that has vanished had leased" =>
        admin.release_replica(request.caller, params.name).await,
    "GET login" -> ResourceView:
        "Read the login, and check its provider" =>
        admin.read_login(request.caller, operators_login(request.caller)?).await,
    "PUT login?dry_run&if_version" (ResourceConfig) -> Saved:
        "Set the login" =>
        admin.put(None, operators_login(request.caller)?.kind, Login::SLUG, request).await,
    "PATCH login?dry_run&if_version&depth" (MergePatch) -> Saved:
        "Change part of the login" =>
        admin.patch(None, operators_login(request.caller)?.kind, Login::SLUG, request).await,
    "DELETE login?dry_run&if_version" -> Deletion:
        "Delete the login" =>
        admin.delete(operators_login(request.caller)?, Login::SLUG, request).await,
    "GET data-apis?search&limit&cursor&total" -> Page<ResourceView>:
        "List data APIs" =>
        admin.list(request.caller, Collection::DATA_APIS, request.query).await,
    "GET data-apis/{name}?brief" -> ResourceView:
        "Read a data API" =>
        admin.read(request.caller, admin.find(Collection::DATA_APIS, params.name).await?, request.query).await,
    "PUT data-apis/{name}?dry_run&refresh&if_version&update_agents" (ResourceConfig) -> Saved:
        "Create or replace a data API" =>
        admin.put(None, data_apis(request.caller)?.kind, params.name, request).await,
    "PATCH data-apis/{name}?dry_run&refresh&if_version&depth&update_agents" (MergePatch) -> Saved:
        "Change part of a data API" =>
        admin.patch(None, data_apis(request.caller)?.kind, params.name, request).await,
    "GET data-apis/{name}/tools?schema" -> List<ToolView>:
        "List a data API's tools" =>
        admin.source_tools(&admin.find(Collection::DATA_APIS, params.name).await?, request.query),
    "DELETE data-apis/{name}?dry_run&if_version" -> Deletion:
        "Delete a data API" =>
        admin.delete(data_apis(request.caller)?, params.name, request).await,
    "POST data-apis/{name}/refresh?dry_run" -> Saved:
        "Fetch its spec again" =>
        admin.refresh(None, admin.find(data_apis(request.caller)?, params.name).await?, request).await,
    "POST data-apis/{name}/preview" (OverrideDraft) -> OverridePreview:
        "Show a tool as an override would make it" =>
        admin.preview_override(&admin.find(data_apis(request.caller)?, params.name).await?, body.read()?).await,
    "POST data-apis/{name}/connect" -> ConnectLink:
        "Make an OAuth connect link" =>
        admin.connect_link(&admin.find(data_apis(request.caller)?, params.name).await?).await,
    "DELETE data-apis/{name}/connect" -> Disconnected:
        "Drop its OAuth grant" =>
        admin.disconnect(request.caller, &admin.find(data_apis(request.caller)?, params.name).await?).await,
    "GET workspaces?search&limit&cursor&total" -> Page<ResourceView>:
        "List workspaces" =>
        admin.list(request.caller, Collection::WORKSPACES, request.query).await,
    "GET workspaces/{name}" -> ResourceView:
        "Read a workspace" =>
        admin.get(request.caller, admin.workspace(request.caller, params.name).await?).await,
    "PUT workspaces/{name}?dry_run&refresh&if_version&prune" (ResourceConfig) -> Saved:
        "Create or replace a workspace, and the children that it names" =>
        admin.put(None, Kind::Workspace, params.name, request).await,
    "PATCH workspaces/{name}?dry_run&refresh&if_version&prune&depth" (MergePatch) -> Saved:
        "Change part of a workspace" =>
        admin.patch(None, Kind::Workspace, params.name, request).await,
    "DELETE workspaces/{name}?dry_run&purge&if_version" -> Deletion:
        "Delete a workspace with all that it holds" => {
        request.caller.must_be_operator("delete a workspace")?;
        admin.delete(Collection::WORKSPACES, params.name, request).await
    },
    "POST workspaces/{name}/restore" -> ResourceView:
        "Restore a deleted workspace" => {
        request.caller.must_be_operator("restore a workspace")?;
        admin.restore(request.caller, Collection::WORKSPACES, params.name).await
    },
    "GET deleted?search&limit&cursor&total" -> Page<Restorable>:
        "List the workspaces that can be restored" => {
        request.caller.must_be_operator("list deleted workspaces")?;
        admin.list_deleted(None, request.query).await
    },
};

/// Under `workspaces/{ws}/`. A handler is given the workspace, which the caller is known to own by then.
static IN_WORKSPACE: &[Route<Resource>] = routes! { |admin, ws, params, request, body|
    "GET {children}?search&limit&cursor&total" -> Page<ResourceView>:
        "List them" =>
        admin.list(request.caller, params.collection(ws)?, request.query).await,
    "GET {children}/{name}?brief" -> ResourceView:
        "Read one" =>
        admin.read(request.caller, params.row(admin, ws).await?, request.query).await,
    "PUT {children}/{name}?dry_run&refresh&if_version&update_agents" (ResourceConfig) -> Saved:
        "Create or replace one" =>
        admin.put(Some(ws), params.collection(ws)?.kind, params.name, request).await,
    "PATCH {children}/{name}?dry_run&refresh&if_version&depth&update_agents" (MergePatch) -> Saved:
        "Change part of one" =>
        admin.patch(Some(ws), params.collection(ws)?.kind, params.name, request).await,
    "DELETE {children}/{name}?dry_run&purge&if_version" -> Deletion:
        "Delete one" =>
        admin.delete(params.collection(ws)?, params.name, request).await,
    "POST {restorable}/{name}/restore" -> ResourceView:
        "Restore a deleted one" =>
        admin.restore(request.caller, params.collection(ws)?, params.name).await,
    "GET deleted?search&limit&cursor&total" -> Page<Restorable>:
        "List the agents and lists of leads that can be restored" =>
        admin.list_deleted(Some(ws.id), request.query).await,
    "POST {sources}/{name}/refresh?dry_run" -> Saved:
        "Fetch its spec or its tools again" =>
        admin.refresh(Some(ws), params.row(admin, ws).await?, request).await,
    "GET {sources}/{name}/tools?schema" -> List<ToolView>:
        "List its tools" =>
        admin.source_tools(&params.row(admin, ws).await?, request.query),
    "POST {sources}/{name}/preview" (OverrideDraft) -> OverridePreview:
        "Show a tool as an override would make it" =>
        admin.preview_override(&params.row(admin, ws).await?, body.read()?).await,
    "POST {sources}/{name}/connect" -> ConnectLink:
        "Make an OAuth connect link" =>
        admin.connect_link(&params.row(admin, ws).await?).await,
    "DELETE {sources}/{name}/connect" -> Disconnected:
        "Drop its OAuth grant" =>
        admin.disconnect(request.caller, &params.row(admin, ws).await?).await,
    "GET mcp-servers/{name}/changes?search&limit&cursor&total" -> ChangePage:
        "List the changed tools that wait" =>
        admin.server_changes(&params.row(admin, ws).await?, request.query).await,
    "POST mcp-servers/{name}/accept" (AcceptChanges) -> AcceptedChanges:
        "Accept changed tools" =>
        admin.accept_changes(request.caller, &params.row(admin, ws).await?, body.read()?).await,
    "POST doctor" -> List<Check>:
        "Check the workspace's login and sources" =>
        admin.diagnose_workspace(request.caller, ws).await,
    "POST {sources}/{name}/doctor" -> Check:
        "Check it, without calling a tool" =>
        admin.diagnose_source(request.caller, ws, &params.row(admin, ws).await?).await,
    "POST import" (ImportRequest) -> Imported:
        "Add the MCP servers of a client's config file" =>
        admin.import(request.caller, ws, body.read()?).await,
    "GET tools?schema" -> List<ToolView>:
        "List the tools that agents may pick" =>
        admin.tools(ws, request.query),
    "POST tools/estimate" (Agent) -> ListEstimate:
        "Count the tools and tokens that an agent with this config would list" =>
        admin.estimate_list(ws, &request.body),
    "POST agents/{name}/remove-unused-tools?if_version" (UnusedTools) -> ResourceView:
        "Take unused tools out of an agent's config" =>
        admin.remove_unused_tools(params.row(admin, ws).await?, &request, body.read()?).await,
    "GET agents/{name}/tools?schema" -> List<AgentTool>:
        "List an agent's tools, with their use" =>
        admin.agent_tools(&params.row(admin, ws).await?, request.query).await,
    "POST agents/{name}/call" (TrialCall) -> ToolResult:
        "Call a tool as the agent" =>
        admin.try_tool(request.caller, &params.row(admin, ws).await?, body.read()?).await,
    "POST agents/{name}/decide" (SampleCall) -> RuleDecision:
        "Show what the agent's rules decide for a call, without making it" =>
        admin.decide_sample(&params.row(admin, ws).await?, body.read()?).await,
    "GET sites/{name}/preview?path" -> SitePreview:
        "Show the config that a path gets" =>
        admin.preview_site(&params.row(admin, ws).await?, request.query),
    "GET sites/{name}/usage?days" -> SiteUsageView:
        "Show the use of a site's tools" =>
        admin.site_usage(&params.row(admin, ws).await?, request.query).await,
    "GET webhooks/{name}/deliveries?search&limit&cursor&total" -> Page<Delivery>:
        "List an endpoint's deliveries" =>
        admin.deliveries(&params.row(admin, ws).await?, request.query).await,
    "GET lead-lists/{name}/leads?status&search&limit&cursor&total" -> Page<Lead>:
        "List leads" =>
        admin.leads(&params.row(admin, ws).await?, request.query).await,
    "DELETE lead-lists/{name}/leads?key" -> DeletedLead:
        "Delete a lead" =>
        admin.delete_lead(&params.row(admin, ws).await?, request).await,
    "GET lead-lists/{name}/leads.csv?status&search" -> CsvFile:
        "Export leads" =>
        admin.export_leads(request.caller, &params.row(admin, ws).await?, request.query).await,
    "POST lead-lists/{name}/leads.csv?dry_run" (CsvFile) -> MergeCounts:
        "Import leads" =>
        admin.import_leads(&params.row(admin, ws).await?, request).await,
    "GET files?prefix&search&limit&cursor&total" -> FilePage:
        "List files" =>
        admin.list_files(ws, request.query).await,
    "GET files/{path}" -> FileContent:
        "Download a file" =>
        admin.download(ws, params.name).await,
    "PUT files/{path}?if_version" (FileContent) -> LinkedFile:
        "Upload or replace a file" =>
        admin.upload(ws, params.name, request).await,
    "DELETE files/{path}?if_version" -> DeletedFile:
        "Delete a file" =>
        admin.delete_file(ws, params.name, request).await,
    "GET login" -> ResourceView:
        "Read the login, and check its provider" =>
        admin.read_login(request.caller, Collection::of(ws.id, Kind::Login)).await,
    "PUT login?dry_run&if_version" (ResourceConfig) -> Saved:
        "Set the login" =>
        admin.put(Some(ws), Collection::of(ws.id, Kind::Login).kind, Login::SLUG, request).await,
    "PATCH login?dry_run&if_version&depth" (MergePatch) -> Saved:
        "Change part of the login" =>
        admin.patch(Some(ws), Collection::of(ws.id, Kind::Login).kind, Login::SLUG, request).await,
    "DELETE login?dry_run&if_version" -> Deletion:
        "Delete the login" =>
        admin.delete(Collection::of(ws.id, Kind::Login), Login::SLUG, request).await,
    "GET users?search&limit&cursor&total" -> Page<UserView>:
        "List users" =>
        admin.list_users(ws, request.query).await,
    "GET users/{user}" -> UserView:
        "Read a user" =>
        admin.read_user(request.caller, ws, params.user).await,
    "DELETE users/{user}" -> Deletion:
        "Remove a user, with their keys, grants, accounts and memories" =>
        admin.remove_user(request.caller, ws, params.user).await,
    "GET grants?user&search&limit&cursor&total" -> Page<GrantView>:
        "List users' clients and minted tokens" =>
        admin.list_grants(request.caller, ws, request.query).await,
    "DELETE grants/{name}" -> Deletion:
        "Revoke a grant" =>
        admin.revoke_grant(request.caller, ws, params.name).await,
    "GET accounts?user&search&limit&cursor&total" -> Page<AccountView>:
        "List users' accounts at all sources" =>
        admin.list_accounts(request.caller, ws, None, request.query).await,
    "GET {sources}/{name}/accounts?search&limit&cursor&total" -> Page<AccountView>:
        "List its users' accounts" =>
        admin.list_accounts(request.caller, ws, Some(params.row(admin, ws).await?.id), request.query).await,
    "GET {sources}/{name}/accounts/{user}" -> AccountView:
        "Read a user's account" =>
        admin.read_account(request.caller, &params.row(admin, ws).await?, params.user).await,
    "PUT {sources}/{name}/accounts/{user}" (AccountSecret) -> AccountView:
        "Give a user an account" =>
        admin.put_account(request.caller, &params.row(admin, ws).await?, params.user, body.read()?).await,
    "DELETE {sources}/{name}/accounts/{user}" -> Deletion:
        "Disconnect a user's account" =>
        admin.delete_account(request.caller, &params.row(admin, ws).await?, params.user).await,
    "GET keys?agent&search&limit&cursor&total" -> Page<KeyInfo>:
        "List keys" =>
        admin.list_keys(ws, request.query).await,
    "POST keys" (KeyRequest) -> CreatedKey:
        "Add a key" =>
        admin.add_key(request.caller, ws, body.read()?).await,
    "DELETE keys/{name}" -> Deletion:
        "Revoke a key" =>
        admin.revoke_key(request.caller, ws, params.name).await,
    "GET credits" -> Balance:
        "Read the balance" =>
        admin.credits(ws).await,
    "POST credits" (TopUp) -> Balance:
        "Add credits" => {
        request.caller.must_be_operator("add credits")?;
        admin.add_credits(request.caller, ws, body.read()?).await
    },
    "POST credits/corrections?if_version" (Correction) -> Balance:
        "Take back a top-up, or a part of it" => {
        request.caller.must_be_operator("correct a top-up")?;
        admin.correct_credits(request.caller, ws, body.read()?, request.query).await
    },
    "GET credits/ledger?search&limit&cursor&total" -> LedgerPage:
        "List top-ups, corrections and hourly charges" =>
        admin.ledger(ws, request.query).await,
    "GET usage?status&session&request_id&agent&user&tool&since&until&limit&cursor&total" -> Page<LoggedCall>:
        "List calls, newest first" =>
        admin.usage(request.caller, ws, request.query).await,
    "GET usage/hourly?agent&tool&since&until&limit&cursor&total" -> HourlyPage:
        "List hourly sums" =>
        admin.hourly_usage(request.caller, ws, request.query).await,
    "GET usage/totals?by&agent&user&tool&since&until" -> List<Totals>:
        "Sum the calls" =>
        admin.usage_totals(request.caller, ws, request.query).await,
    "GET usage.csv?status&session&request_id&agent&user&tool&since&until" -> CsvFile:
        "Export calls" =>
        admin.export_usage(request.caller, ws, request.query).await,
    "GET sessions?agent&session&search&limit&cursor&total" -> Page<Session>:
        "List sessions" =>
        admin.sessions(ws, request.query).await,
    "GET compute-usage?agent&session&limit&cursor" -> Page<StoredModelUsage>:
        "List reports of model usage" =>
        admin.compute_usage(ws, request.query).await,
    "GET audit?user&search&limit&cursor&total" -> Page<AuditEntry>:
        "List the audit log" =>
        admin.audit(request.caller, Some(ws.id), request.query).await,
    "GET inbox?search&as_of&limit&cursor&total" -> InboxPage:
        "List all that waits for a person, oldest first" =>
        admin.inbox(ws, request.query).await,
    "GET {cases}?status&agent&user&search&limit&cursor&total" -> Page<CaseView>:
        "List them, newest first" =>
        admin.cases(request.caller, ws, params.case_kind()?, request.query).await,
    "GET {cases}/{name}" -> CaseView:
        "Read one" =>
        admin.case(ws, params.case_kind()?, params.name).await,
    "POST approvals/{name}/approve" (Decision, optional) -> CaseView:
        "Approve a held call" =>
        admin.decide(request.caller, ws, params.case_kind()?, params.name, Status::Approved, body.read()?.reason).await,
    "POST approvals/{name}/deny" (Decision, optional) -> CaseView:
        "Deny a held call" =>
        admin.decide(request.caller, ws, params.case_kind()?, params.name, Status::Denied, body.read()?.reason).await,
    "POST escalations/{name}/answer" (Answer) -> CaseView:
        "Answer an agent's question" =>
        admin.decide(request.caller, ws, params.case_kind()?, params.name, Status::Answered, Some(body.read()?.answer)).await,
    "POST config-requests/{name}/accept" (Decision, optional) -> CaseView:
        "Mark a request as accepted" =>
        admin.decide(request.caller, ws, params.case_kind()?, params.name, Status::Accepted, body.read()?.reason).await,
    "POST config-requests/{name}/reject" (Decision, optional) -> CaseView:
        "Reject a request" =>
        admin.decide(request.caller, ws, params.case_kind()?, params.name, Status::Rejected, body.read()?.reason).await,
    "POST proposals/{name}/accept" (Decision, optional) -> CaseView:
        "Accept a proposal, and apply it" =>
        admin.accept_proposal(request.caller, ws, params.name, body.read()?.reason).await,
    "POST proposals/{name}/reject" (Decision, optional) -> CaseView:
        "Reject a proposal" =>
        admin.decide(request.caller, ws, params.case_kind()?, params.name, Status::Rejected, body.read()?.reason).await,
};

/// Every route, after its path with only `{ws}`, `{name}`, `{user}` and `{path}` left open.
pub fn all_routes() -> Vec<(String, RouteSpec)> {
    let mut all = Vec::new();
    for spec in IN_WORKSPACE.iter().map(Route::spec) {
        let first_len = spec.path.find('/').unwrap_or(spec.path.len());
        let (first, rest) = spec.path.split_at(first_len);
        for section in sections(first) {
            all.push((format!("workspaces/{{ws}}/{section}{rest}"), spec));
        }
    }
    for spec in TOP.iter().map(Route::spec) {
        all.push((spec.path.to_owned(), spec));
    }
    all
}

fn data_apis(caller: &Caller) -> Result<Collection, ApiError> {
    caller.must_be_operator("edit data APIs")?;
    Ok(Collection::DATA_APIS)
}

fn operators_login(caller: &Caller) -> Result<Collection, ApiError> {
    caller.must_be_operator("see or set the operator's login")?;
    Ok(Collection::OPERATORS_LOGIN)
}

impl Admin {
    pub(super) async fn handle(&self, request: Request<'_>) -> Result<Reply, ApiError> {
        let mut _read_permit = None;
        // An import of leads holds its connection as long as a read can.
        if request.method == http::Method::GET || request.path.ends_with("/leads.csv") {
            _read_permit = Some(self.limits.read(request.caller.workspace()).await?);
        }
        let segments: Vec<_> = request.path.trim_end_matches('/').split('/').collect();
        request.caller.authorize(request.method, &segments)?;
        match &segments[..] {
            ["workspaces", name, rest @ ..] if !matches!(rest, [] | ["restore"]) => {
                let workspace = self.workspace(request.caller, name).await?;
                dispatch(self, IN_WORKSPACE, &workspace, rest, request).await
            }
            segments => dispatch(self, TOP, &(), segments, request).await,
        }
    }
}
