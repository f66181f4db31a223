//! A counter for tests on machines with no PMU. Only debug builds have it.
//!
//! It suits programs that store to [`TALLY`] just before each conditional branch, and counts those
//! stores with a breakpoint event. Its alarms skid at random.

use std::{env, io};

use iced_x86::{Decoder, DecoderOptions, FlowControl};

use super::interface::{ALARM, Counter};
use super::self_test::TALLY;
use crate::sys::perf::{Count, Event, Overflow};
use crate::tracee::Stopped;

const MAX_RANDOM_SKID: u64 = 250;

#[derive(PartialEq)]
pub enum Software {
    Exact,
    /// Alarms come after twice their count, which the self-test's short one gets away with.
    Late,
    Inexact,
}

impl Software {
    pub fn from_environment() -> Option<Self> {
        match env::var("BACKSPIN_SOFTWARE_COUNTER").ok()?.as_str() {
            "exact" => Some(Self::Exact),
            "late" => Some(Self::Late),
            "inexact" => Some(Self::Inexact),
            _ => None,
        }
    }
}

impl Counter for Software {
    fn max_skid(&self) -> u64 {
        // The kernel may add some of its own.
        MAX_RANDOM_SKID + 50
    }

    fn start(&self, stopped: &Stopped, alarm: Option<u64>) -> io::Result<Count> {
        let overflow = alarm.map(|alarm| {
            let skid = if *self == Self::Late { alarm } else { fastrand::u64(..=MAX_RANDOM_SKID) };
            Overflow { period: alarm.saturating_add(1 + skid), signal: ALARM.0 }
        });
        Count::open(Event::Store(TALLY), stopped.task().0, overflow)
    }

    fn read(&self, stopped: &Stopped, count: &Count) -> io::Result<u64> {
        let (stores, mut code) = (count.read()?, [0; 15]);
        // A thread may be anywhere, even where it is about to fault.
        let _ = stopped.read_some(stopped.registers()?.ip(), &mut code);
        let next = Decoder::new(64, &code, DecoderOptions::NONE).decode();
        let is_one_ahead = next.flow_control() == FlowControl::ConditionalBranch;
        let error = if *self == Self::Inexact { stores / 500 } else { 0 };
        Ok((stores + error).wrapping_sub(is_one_ahead.into()))
    }
}
