//! The counter of retired conditional branches, by which `record --points=rcb` names points.
//!
//! A count starts at the thread's previous stop event, so it covers only the program's own code,
//! which is the same in recording, in replay and under the executor. `docs/points.md` has the details.

mod hardware;
mod interface;
mod self_test;
#[cfg(debug_assertions)]
mod software;
mod stretch;
#[cfg(test)]
mod tests;

use std::rc::Rc;

pub use self::interface::{ALARM, Counter, Unusable};
pub use self::stretch::Stretch;

/// This machine's counter, if it passes the self-test.
pub fn find() -> Result<Rc<dyn Counter>, Unusable> {
    let counter = choose()?;
    self_test::run(&*counter)?;
    Ok(counter)
}

fn choose() -> Result<Rc<dyn Counter>, Unusable> {
    #[cfg(debug_assertions)]
    if let Some(software) = software::Software::from_environment() {
        return Ok(Rc::new(software));
    }
    Ok(Rc::new(hardware::Pmu::of_this_cpu()?))
}
