//! Makes the owners. Each is given only owners that are made before it, so none can reach back up.

use std::cell::RefCell;
use std::rc::Rc;

use trace_format::Event;

use crate::record::arena::Slots;
use crate::record::attach::Adoption;
use crate::record::audit::Audit;
use crate::record::chaos::{Chaos, ChaosTraps};
use crate::record::completions::Completions;
use crate::record::instructions::Instructions;
use crate::record::journal::Journal;
use crate::record::kill_switch::KillSwitch;
use crate::record::lifecycle::{Births, Execs, Exits, Kills};
use crate::record::memory::{AddressSpaces, NewPrograms, Objects};
use crate::record::model::{Owner, Threads};
use crate::record::options::Options;
use crate::record::outputs::{Outputs, Streams};
use crate::record::parent::Parent;
use crate::record::pauses::Pauses;
use crate::record::points::Points;
use crate::record::ptrace::Tracers;
use crate::record::rings::Rings;
use crate::record::schedule::{Groups, Scheduler};
use crate::record::seccomp::Filters;
use crate::record::signals::Signals;
use crate::record::snapshots::{Freezer, Snapshots};
use crate::record::stats::Counters;
use crate::record::stops::Stops;
use crate::record::syscalls::{Families, Routing, ShownCores, SocketTimeouts, Syscalls};
use crate::record::trapping::Trapping;
use crate::record::twins::Twins;

/// What outlasts the recorder, should that fail.
#[derive(Clone)]
pub struct Foundation {
    pub slots: Rc<Slots>,
    pub stops: Rc<Stops>,
    pub parent: Rc<Parent>,
    pub threads: Rc<Threads>,
    pub journal: Rc<Journal>,
    pub trapping: Rc<Trapping>,
    pub rings: Rc<Rings>,
    pub counters: Rc<Counters>,
    pub pauses: Rc<Pauses>,
    pub kill_switch: Rc<KillSwitch>,
}

/// Those that the recorder dispatches to. No owner ever sees this.
pub struct Owners {
    pub(super) adoption: Adoption,
    pub(super) audit: Audit,
    pub(super) points: Rc<Points>,
    pub(super) scheduler: Rc<Scheduler>,
    pub(super) chaos_traps: Rc<ChaosTraps>,
    pub(super) instructions: Rc<Instructions>,
    pub(super) signals: Rc<Signals>,
    pub(super) spaces: Rc<AddressSpaces>,
    pub(super) outputs: Rc<Outputs>,
    pub(super) tracers: Rc<Tracers>,
    pub(super) completions: Rc<Completions>,
    pub(super) births: Rc<Births>,
    pub(super) execs: Execs,
    pub(super) exits: Rc<Exits>,
    pub(super) kills: Rc<Kills>,
    pub(super) syscalls: Syscalls,
    pub(super) snapshots: Snapshots,
}

impl Owners {
    pub fn new(options: &Options, streams: Streams, base: &Foundation) -> Self {
        let (slots, stops, threads) =
            (|| base.slots.clone(), || base.stops.clone(), || base.threads.clone());
        let (journal, trapping, counters) =
            (|| base.journal.clone(), || base.trapping.clone(), || base.counters.clone());
        let chaos = options.chaos_seed().map(|seed| {
            journal().append(&Event::Chaos { seed });
            // By default a sleep may last 50 µs too long, which is more than most fuses.
            let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1));
            Rc::new(RefCell::new(Chaos::new(seed, options.expected_length, threads())))
        });

        let twins = Rc::new(Twins::new(threads(), counters(), options.starts_as_subreaper));
        let points = Rc::new(Points::new(options, journal(), twins.clone(), counters()));
        let groups = Rc::new(Groups::new(threads(), journal()));
        let chaos_traps = Rc::new(ChaosTraps::new(chaos.clone()));
        let scheduler = Rc::new(Scheduler::new(
            threads(),
            journal(),
            groups.clone(),
            points.clone(),
            (chaos, chaos_traps.clone()),
        ));
        let instructions = Rc::new(Instructions::new(
            options.cpu(),
            threads(),
            journal(),
            groups.clone(),
            counters(),
        ));
        let signals = Rc::new(Signals::new(threads(), stops(), journal(), points.clone()));
        let outputs = Rc::new(Outputs::new(streams, slots(), threads(), journal()));
        let objects = Objects::new(slots(), threads(), journal());
        let spaces = AddressSpaces::new(
            threads(),
            journal(),
            groups.clone(),
            instructions.clone(),
            chaos_traps.clone(),
            objects,
        );
        let spaces = Rc::new(spaces);
        let completions = Rc::new(Completions::new(
            base.rings.clone(),
            threads(),
            journal(),
            points.clone(),
            spaces.clone(),
            outputs.clone(),
        ));
        let filters =
            Rc::new(Filters::new(threads(), twins.clone(), signals.clone(), spaces.clone()));

        let tracers = Rc::new(Tracers::new(
            threads(),
            journal(),
            scheduler.clone(),
            signals.clone(),
            spaces.clone(),
        ));
        let kills = Rc::new(Kills::new(threads(), points.clone(), spaces.clone()));

        let all: Vec<Rc<dyn Owner>> = vec![
            base.kill_switch.clone(),
            kills.clone(),
            twins.clone(),
            points.clone(),
            groups.clone(),
            scheduler.clone(),
            signals.clone(),
            spaces.clone(),
            completions.clone(),
            filters.clone(),
            tracers.clone(),
        ];
        let exits =
            Rc::new(Exits::new(threads(), journal(), spaces.clone(), counters(), all.clone()));
        let births = Rc::new(Births::new(
            threads(),
            stops(),
            journal(),
            trapping(),
            spaces.clone(),
            exits.clone(),
            all,
        ));
        let programs = Rc::new(NewPrograms::new(journal(), spaces.clone()));
        let adoption = Adoption::new(
            threads(),
            stops(),
            journal(),
            trapping(),
            scheduler.clone(),
            outputs.clone(),
            spaces.clone(),
            programs.clone(),
            filters.clone(),
            exits.clone(),
            twins.clone(),
            base.kill_switch.clone(),
        );
        let execs = Execs::new(
            threads(),
            journal(),
            trapping(),
            groups,
            instructions.clone(),
            programs,
            exits.clone(),
        );

        let cores = options.num_cores.and_then(|count| {
            let warn = |error: &_| {
                journal().warn(format!("cannot show the program {count} CPUs: {error}"))
            };
            ShownCores::new(count.into()).inspect_err(warn).ok()
        });
        let families = Families::new(
            threads(),
            journal(),
            twins.clone(),
            points.clone(),
            scheduler.clone(),
            signals.clone(),
            spaces.clone(),
            outputs.clone(),
            filters.clone(),
            births.clone(),
            exits.clone(),
            tracers.clone(),
            completions.clone(),
            cores,
            options.hide.clone(),
        );
        let syscalls = Syscalls::new(
            families,
            Routing::new(spaces.clone(), counters()),
            SocketTimeouts::new(threads()),
            journal(),
            points.clone(),
            scheduler.clone(),
            signals.clone(),
            filters,
            tracers.clone(),
            outputs.clone(),
            counters(),
        );
        let freezer = Freezer::new(
            threads(),
            twins,
            points.clone(),
            chaos_traps.clone(),
            signals.clone(),
            spaces.clone(),
        );
        let snapshots = Snapshots::new(
            options.snapshot_policy(),
            threads(),
            stops(),
            journal(),
            signals.clone(),
            counters(),
            base.pauses.clone(),
            freezer,
        );
        Self {
            adoption,
            audit: Audit::new(slots(), threads()),
            points,
            scheduler,
            chaos_traps,
            instructions,
            signals,
            spaces,
            outputs,
            tracers,
            completions,
            births,
            execs,
            exits,
            kills,
            syscalls,
            snapshots,
        }
    }
}
