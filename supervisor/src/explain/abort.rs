//! Finds the test that made a program abort or panic.

use anyhow::Result;
use iced_x86::FlowControl;

use super::code::{Activation, Space};
use super::navigator::{Breakpoint, DEEPEST_STACK, Navigator};
use super::place::{Cell, Place};
use super::writers::call_before;
use crate::debugger::Gpr;

/// How far before an abort a test is looked for, not counting what is inside calls.
const MOST_STEPS: usize = 300;

/// A program has already decided to stop when it calls one of these.
const STOPPERS: [&str; 11] = [
    "abort",
    "raise",
    "malloc_printerr",
    "__libc_message",
    "__assert_fail",
    "__stack_chk_fail",
    "__stack_chk_fail_local",
    "__chk_fail",
    "__cxa_throw",
    "runtime.throw",
    "runtime.fatal",
];
const STOPPER_PREFIXES: [&str; 12] = [
    "std::__throw_",
    "std::__glibcxx_assert_fail",
    "std::process::abort",
    "std::panicking::begin_panic",
    "core::panicking::",
    "core::option::unwrap_failed",
    "core::option::expect_failed",
    "core::result::unwrap_failed",
    "core::cell::panic_already",
    "runtime.gopanic",
    "runtime.goPanic",
    "runtime.panic",
];

fn is_stopper(name: &str) -> bool {
    STOPPERS.contains(&name)
        || STOPPER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || name.starts_with("core::") && name.contains("_fail")
}

/// Goes back to the last conditional jump before the decision to stop, and returns the flags that it
/// tests. With `is_at_trap`, the thread's next instruction is itself such a decision.
pub fn go_to_last_test(nav: &mut Navigator, is_at_trap: bool) -> Result<Option<Place>> {
    let space = nav.space();
    let stack = nav.stack(&space, DEEPEST_STACK)?;
    let frames: Vec<_> = stack.iter().filter_map(|it| nav.code.frames(&space, *it).pop()).collect();
    match frames.iter().rposition(|frame| frame.function.as_deref().is_some_and(is_stopper)) {
        Some(mut depth) => {
            // libstdc++ throws from the cold parts of its functions, which have no names.
            if frames[depth].function.as_deref() == Some("__cxa_throw") {
                depth += frames[depth + 1..]
                    .iter()
                    .take_while(|it| it.runtime && it.function.is_none())
                    .count();
            }
            // A library's function with no name may be only another part of the aborting.
            let is_known =
                frames.get(depth + 1).is_some_and(|it| it.function.is_some() || !it.runtime);
            if !is_known || !go_to_call(nav, &space, &stack[depth..])? {
                return Ok(None);
            }
        }
        None if is_at_trap => {}
        None => return Ok(None),
    }
    step_back_to_test(nav)
}

/// Goes back to the last conditional jump that is not inside a finished call, and returns its flags.
pub fn step_back_to_test(nav: &mut Navigator) -> Result<Option<Place>> {
    let space = nav.space();
    for _ in 0..MOST_STEPS {
        let Some(instruction) = nav.step_back()?.then(|| nav.instruction()).transpose()?.flatten()
        else {
            break;
        };
        if instruction.is_jcc_short_or_near() {
            return Ok(Some(Place::new(Cell::Flags(instruction.rflags_read()), 1)));
        }
        if instruction.flow_control() == FlowControl::Return
            && !go_to_call(nav, &space, &nav.stack(&space, 2)?)?
        {
            break;
        }
    }
    Ok(None)
}

/// Goes back to the instruction that called the innermost of these functions.
fn go_to_call(nav: &mut Navigator, space: &Space, stack: &[Activation]) -> Result<bool> {
    let [Activation { frame: Some(frame), .. }, caller, ..] = *stack else { return Ok(false) };
    let Some(call) = call_before(nav, space, caller.ip) else { return Ok(false) };
    // Go moves a stack as it grows, so there the frame may have had another address.
    let is_go = space.image_at(call).is_some_and(|image| image.module.is_go);
    nav.run_back(&[if is_go {
        Breakpoint::at(call)
    } else {
        Breakpoint::when_equal(call, Gpr::Rsp, frame)
    }])
}
