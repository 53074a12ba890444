//! The levels of a server's log messages.

const NAMES: [&str; 8] = [
    "debug",
    "info",
    "notice",
    "warning",
    "error",
    "critical",
    "alert",
    "emergency",
];

/// The default is the lowest.
#[derive(Debug, Default, Clone, Copy, PartialEq, PartialOrd)]
pub struct LogLevel(u8);

impl LogLevel {
    pub fn named(name: &str) -> Option<Self> {
        let index = NAMES.iter().position(|known| *known == name)?;
        Some(Self(index as u8))
    }

    pub fn name(self) -> &'static str {
        NAMES[usize::from(self.0)]
    }
}
