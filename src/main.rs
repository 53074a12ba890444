//! The `toolgate` binary.

use std::ffi::c_long;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc returns freed memory to the system after four times this. At its default of a second,
/// what a run of large config writes has freed adds about a tenth to the peak.
const PURGE_DELAY_MS: c_long = 100;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
    toolgate::run()
}
