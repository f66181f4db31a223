//! The calls that change signal actions, masks and timers.

use std::rc::Rc;

use rrpage::record::TRAP_SIGNALS;
use trace_format::Addr;
use trace_format::syscalls::TimerSetting;

use crate::record::call::Call;
use crate::record::failure::{Result, refusable};
use crate::record::model::Turn;
use crate::record::signals::Signals;
use crate::record::syscalls::family::{Ending, Family, Verdict};
use crate::record::trapping::forced;
use crate::record::undo::Action;
use crate::tracee::Signal;

/// Holds the new action of a signal that the recorder's traps raise. The call may overwrite it.
#[derive(Default)]
pub struct Sigaction(Option<Action>);

impl Family for Sigaction {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        let [signal, action, ..] = call.args;
        if TRAP_SIGNALS.contains(&(signal as u32)) && action != 0 {
            self.0 = refusable(turn.read_value(Addr(action)))?.ok();
        }
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        if let Some(action) = self.0.filter(|_| result == 0) {
            turn.thread().undo.process().note_action(Signal(call.args[0] as u8), action);
        }
        Ok(())
    }
}

pub struct Sigprocmask;

impl Family for Sigprocmask {
    fn before(&mut self, turn: &mut Turn, _: &mut Call) -> Result<Verdict> {
        turn.thread().undo.signals().restore_mask(turn)?;
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, _: &Call, _: i64) -> Result<()> {
        Ok(forced::note_signal_mask(turn)?)
    }
}

pub struct Sigreturn(pub Rc<Signals>);

impl Family for Sigreturn {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        Sigprocmask.before(turn, call)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        self.0.note_handler_return(&turn.thread());
        Sigprocmask.after(turn, call, result)
    }

    fn ending(&self) -> Ending {
        Ending::AllRegisters
    }
}

pub struct SetTimer {
    setting: TimerSetting,
    signals: Rc<Signals>,
    stops: bool,
}

impl SetTimer {
    pub fn new(setting: TimerSetting, signals: Rc<Signals>) -> Self {
        Self { setting, signals, stops: false }
    }
}

impl Family for SetTimer {
    fn before(&mut self, turn: &mut Turn, call: &mut Call) -> Result<Verdict> {
        self.stops = match self.setting {
            TimerSetting::Seconds(at) => call.argument(at) as u32 == 0,
            TimerSetting::Pointer(at) if call.argument(at) != 0 => {
                // `itimerval` and `itimerspec` both end with the time left, in two words.
                matches!(
                    refusable(turn.read_value::<[u64; 4]>(Addr(call.argument(at))))?,
                    Ok([_, _, 0, 0])
                )
            }
            TimerSetting::Pointer(_) | TimerSetting::Never => true,
        };
        self.signals.note_timer_setting(&turn.thread(), self.stops);
        Ok(Verdict::Run)
    }

    fn after(&mut self, turn: &mut Turn, call: &Call, result: i64) -> Result<()> {
        if result == 0 && self.setting.is_of_posix_timer() {
            self.signals.note_posix_timer(&turn.thread(), call.args[0] as i32, self.stops)?;
        }
        Ok(())
    }
}
