//! End-to-end tests: the real binary, on the real kernel, run by an ordinary user.

mod harness;

mod shape;
