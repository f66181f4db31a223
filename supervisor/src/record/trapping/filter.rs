//! Trapping by the recorder's seccomp filter, which a launched program has from its start.

use std::io;

use super::backend::Backend;
use crate::tracee::{Stop, Stopped};

pub struct Filter;

impl Backend for Filter {
    fn is_entry(&self, _: &Stopped, stop: Stop) -> io::Result<bool> {
        Ok(stop == Stop::Seccomp)
    }
}
