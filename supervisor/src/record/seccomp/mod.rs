//! Seccomp filters other than the recorder's.

mod inherited;
