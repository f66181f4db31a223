//! Repeats what the program wrote to stdout and stderr.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use trace_format::{Span, Stream, digest_bytes};

use super::Replayer;
use super::error::senseless;

/// The most that the kernel transfers in one call.
const MAX_TRANSFER: u64 = 0x7fff_f000;

static STDOUT_IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

#[derive(clap::Args, Clone, Copy, Default)]
pub struct OutputOptions {
    /// Do not repeat the program's output
    #[arg(short = 'q', long = "no-redirect-output")]
    is_quiet: bool,
    /// Put `[backspin PID EVENT]` before each piece of the program's output
    #[arg(short = 'M', long = "mark-stdio")]
    pub(super) is_marked: bool,
}

impl Replayer {
    /// Checks that the program's memory holds what it sent while recording, and repeats that.
    pub(super) fn output(&mut self, stream: Stream, source: Span, digest: u32) -> Result<()> {
        let Span { start, length } = source;
        ensure!(length <= MAX_TRANSFER, senseless(format_args!("an output of {length} bytes")));
        let mut bytes = vec![0; length as usize];
        let (_, space) = self.current()?;
        let found = match space.view().task().read(start, &mut bytes) {
            Ok(()) if digest_bytes(&bytes) == digest => {
                self.repeat(stream, &bytes);
                return Ok(());
            }
            Ok(()) => format!("bytes with digest {:#010x}", digest_bytes(&bytes)),
            Err(_) => "unreadable memory".into(),
        };
        let expected = format!("{length} bytes of output at {start} with digest {digest:#010x}");
        Err(self.diverged(self.state.stops, expected, found))
    }

    pub(super) fn repeat(&self, stream: Stream, bytes: &[u8]) {
        self.repeat_from(self.thread().map_or(0, |thread| thread.last_event), stream, bytes);
    }

    /// Repeats what the current process wrote at an event.
    pub(super) fn repeat_from(&self, event: u64, stream: Stream, bytes: &[u8]) {
        if self.output_options.is_marked {
            let pid = self.thread().map_or(0, |thread| thread.process.pid);
            self.show(stream, format!("[backspin {pid} {event}]").as_bytes());
        }
        self.show(stream, bytes);
    }

    fn show(&self, stream: Stream, bytes: &[u8]) {
        if self.echo && !self.output_options.is_quiet {
            if let Some(lane) = &self.lane {
                if !lane.await_turn() {
                    return;
                }
                if stream == Stream::Stderr || *STDOUT_IS_TERMINAL {
                    lane.progress().make_way_for(bytes);
                }
            }
            // Whether anyone reads the output has no bearing on the replay.
            let _ = match stream {
                Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
                Stream::Stderr => io::stderr().write_all(bytes),
            };
        }
    }
}
