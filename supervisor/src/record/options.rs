//! The options of `record` that shape a recording.

use std::rc::Rc;
use std::time::Duration;

use super::parent::Arrangement;
use super::snapshots::Policy;
use crate::counter::{self, Counter, Unusable};
use crate::cpu::{Level, Shown};
use crate::points::DirtyTracking;
use crate::trace::Settings;
use crate::trace::snapshots::Keep;
use crate::units;

/// How much of its end an attach keeps, unless it is told otherwise.
const KEPT_OF_ATTACH: u64 = 1_000_000_000;
const NEVER: Duration = Duration::from_hours(1_000_000);

#[derive(Clone, clap::Args)]
pub struct Options {
    /// Send every syscall the slow way, through ptrace
    #[arg(short, long)]
    pub(super) no_syscall_buffer: bool,
    /// Store hashes of memory at each slow syscall and each signal, for replay to check
    #[arg(long)]
    pub(super) checksum: bool,
    /// How to name the moment of a signal or a thread switch that falls between syscalls
    #[arg(long, value_name = "KIND", default_value = "state")]
    points: Points,
    #[arg(skip)]
    pub(super) counter: Option<Rc<dyn Counter>>,
    /// How to find the pages that a thread has written [default: the fastest that works]
    #[arg(long, value_name = "METHOD")]
    pub(super) dirty_pages: Option<DirtyTracking>,
    /// Show the program only this level's features, so that any CPU with them can replay it
    #[arg(long, value_name = "LEVEL", value_parser = Level::parser())]
    cpu: Option<Level>,
    /// Show the program N CPUs, however many it really runs on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) num_cores: Option<u16>,
    /// Show the program a kernel without these interfaces, so that it falls back to others
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    pub(super) hide: Vec<Interface>,
    /// Stop recording, and let the program run on, before the trace exceeds SIZE (such as 500M)
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    max_size: Option<u64>,
    /// Stop recording, and let the program run on, if the recorder holds a thread for longer than this
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub(super) max_pause: Option<Duration>,
    /// Stop recording, and let the program run on, before the trace's disk has less than SIZE free
    /// [default: 5GB, or half of what is free at the start if that is less]
    #[arg(long, value_name = "SIZE", value_parser = units::size_or_zero)]
    min_free: Option<u64>,
    /// Keep only the end of the run: at least TIME of it, and at most three times as much
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    keep_last: Option<Duration>,
    /// Keep only as much of the end of the run as fits in SIZE
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    keep_size: Option<u64>,
    /// Take a snapshot, from which replay can start, this often; 0 takes none [default: every few
    /// seconds, and less often for a large program]
    #[arg(long, value_name = "TIME", value_parser = units::interval)]
    snapshot_every: Option<Duration>,
    /// Vary the schedule to bring races out
    #[arg(long, value_name = "SEED", require_equals = true)]
    chaos: Option<Option<u64>>,
    /// Kill a run that takes longer than this, such as 90, 500ms or 2m, and count it as failed
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub(super) timeout: Option<Duration>,
    /// Stop recording, and let the program run on, after this long, such as 30s or 5m
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    pub(super) duration: Option<Duration>,
    /// Stay as the program's parent, and end only when every process that it started has ended
    #[arg(short, long)]
    wait: bool,
    #[arg(skip)]
    is_attempt: bool,
    /// The program inherits this through `exec`.
    #[arg(skip = rustix::process::child_subreaper().is_ok_and(|it| it.is_some()))]
    pub(super) starts_as_subreaper: bool,
    #[arg(skip)]
    is_attached: bool,
    /// How long the earlier runs of a hunt have taken.
    #[arg(skip)]
    pub(super) expected_length: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Points {
    /// By registers and hashes of memory, which works anywhere
    State,
    /// By the CPU's count of retired conditional branches, which needs a PMU and no hashing
    Rcb,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Interface {
    #[value(name = "io_uring", aliases = ["io-uring", "uring"])]
    IoUring,
    #[value(alias = "libaio")]
    Aio,
}

impl Options {
    /// Finds and tests the branch counter, if these options ask for it.
    pub fn find_counter(&mut self) -> Result<(), Unusable> {
        self.counter = (self.points == Points::Rcb).then(counter::find).transpose()?;
        Ok(())
    }

    /// Makes this a run of a hunt, with a seed of its own.
    pub fn vary_for_attempt(&mut self, number: u64, expected_length: Option<Duration>) {
        (self.is_attempt, self.expected_length) = (true, expected_length);
        self.chaos = self.chaos.map(|seed| seed.map(|seed| seed.wrapping_add(number)));
    }

    /// Makes these the options of an attach.
    pub fn vary_for_attach(&mut self) {
        (self.is_attached, self.starts_as_subreaper) = (true, false);
    }

    pub fn is_chaotic(&self) -> bool {
        self.chaos.is_some()
    }

    /// Makes the process that was started outlive the recording.
    pub fn stay_as_parent(&mut self) {
        self.wait |= self.arrangement() == Arrangement::StandIn;
    }

    pub(super) fn arrangement(&self) -> Arrangement {
        match self {
            Self { is_attempt: true, .. } => Arrangement::Attempt,
            Self { wait: true, .. } => Arrangement::Wait,
            // An orphaned tracer would come back as the program's child.
            _ if std::process::id() == 1 => Arrangement::Container,
            _ => Arrangement::StandIn,
        }
    }

    pub(super) fn chaos_seed(&self) -> Option<u64> {
        // A fresh one is short enough for any JSON reader.
        self.chaos.map(|seed| seed.unwrap_or_else(|| fastrand::u64(..1 << 48)))
    }

    pub(super) fn cpu(&self) -> Shown {
        Shown(self.cpu)
    }

    pub(super) fn trace_settings(&self) -> Settings {
        Settings {
            cpu: self.cpu(),
            max_size: self.max_size,
            min_free: self.min_free,
            takes_snapshots: self.snapshot_policy().is_some(),
            starts_with_snapshot: self.is_attached,
            keep: self.keep(),
        }
    }

    /// Fails for options that contradict each other.
    pub fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.keep_last.is_none() && self.keep_size.is_none()
                || self.snapshot_every != Some(Duration::ZERO),
            "--keep-last and --keep-size need snapshots; leave out --snapshot-every 0"
        );
        Ok(())
    }

    /// `None` if no snapshots are to be taken.
    pub(super) fn snapshot_policy(&self) -> Option<Policy> {
        let (interval, keep) = (self.snapshot_every, self.keep());
        // `--max-size` is for the events: snapshots that nobody has asked for must not use it up.
        let by_default = self.max_size.is_none() || keep.is_bounded();
        let is_wanted = interval.map_or(by_default, |interval| !interval.is_zero());
        // An attach cannot do without its first.
        let interval = if is_wanted { interval } else { Some(NEVER) };
        (is_wanted || self.is_attached).then_some(Policy {
            interval,
            keep,
            max_pause: self.max_pause,
        })
    }

    fn keep(&self) -> Keep {
        let has_bound = self.keep_last.is_some() || self.keep_size.or(self.max_size).is_some();
        if self.is_attached && !has_bound && self.snapshot_every != Some(Duration::ZERO) {
            return Keep { last: None, size: Some(KEPT_OF_ATTACH), is_elastic: true };
        }
        Keep { last: self.keep_last, size: self.keep_size, is_elastic: false }
    }
}
