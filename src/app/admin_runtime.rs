//! The runtime for admin requests and for compiling. Its threads have a lower priority than the workers'.

use tokio::runtime::{Builder, Handle, Runtime};

use crate::http::offload::lower_thread_priority;

pub struct AdminRuntime {
    pub handle: Handle,
    /// `None` only while this is dropped.
    runtime: Option<Runtime>,
}

impl AdminRuntime {
    pub fn start() -> std::io::Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("admin")
            .thread_stack_size(8 << 20)
            .on_thread_start(lower_thread_priority)
            .enable_all()
            .build()?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }
}

impl Drop for AdminRuntime {
    /// A runtime's own drop waits for its threads, which async code may not do.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
