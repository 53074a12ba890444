//! The `toolgate` binary.

use std::ffi::c_long;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc keeps freed memory for four times this delay before it returns it to the system. With
/// its default of a second, many large config writes raise peak memory by about a tenth.
const PURGE_DELAY_MS: c_long = 100;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
    toolgate::run()
}
