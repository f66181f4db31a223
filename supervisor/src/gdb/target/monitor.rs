//! gdb's `monitor`, which carries Backspin's own commands.

use anyhow::Result;
use gdbstub::target::ext::monitor_cmd::{ConsoleOutput, MonitorCmd};

use crate::gdb::session::Session;

impl MonitorCmd for Session {
    fn handle_monitor_cmd(&mut self, line: &[u8], mut console: ConsoleOutput<'_>) -> Result<()> {
        console.write_raw(self.command(&String::from_utf8_lossy(line)).as_bytes());
        Ok(())
    }
}
